"""Compiles cuda/ and the emulator into one library."""

import os

from support.native_build import SANITIZERS, build_library, driver

HERE = "test/emulator"

FLAGS = ["-O2", "-DPK_EMULATED", f"-I{HERE}/include", "-Icuda", "-Wno-unknown-pragmas"]
FLAGS += ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
ACCESS_HOOKS = ["-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0"]
WRAPPED = (
    "__assert_fail",
    "torch_get_const_data_ptr",
    "torch_get_mutable_data_ptr",
    "aoti_torch_get_data_ptr",
)


def build(sanitized=None):
    """Under test/sanitize.py, the compiler's sanitizers take the place of the emulator's memory checks."""
    sanitized = "SANITIZED" in os.environ if sanitized is None else sanitized
    # With the runtime first, the linker keeps its unchecked copies of the standard library.
    runtime_flags = [*FLAGS, f"-DSIMT_SANITIZED={int(sanitized)}"]
    units = dict.fromkeys(driver.files(f"{HERE}/runtime/*.cpp"), runtime_flags)
    kernels = driver.files(f"{HERE}/*.cu") + driver.cuda_files()
    kernel_flags = ["-x", "c++", *FLAGS, *(SANITIZERS if sanitized else ACCESS_HOOKS)]
    units |= dict.fromkeys(kernels, kernel_flags)
    link_flags = ["-ldl", "-Wl,--no-undefined", *(f"-Wl,--wrap={name}" for name in WRAPPED)]
    if sanitized:
        return build_library("sanitized-emulator", units, link_flags + SANITIZERS)
    return build_library("emulator", units, link_flags)


if __name__ == "__main__":
    print(build())
