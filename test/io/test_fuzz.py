"""Mutated files give points or a one-line ValueError, in bounded time and memory.

For a longer run: PYTHONPATH=.:test python test/io/test_fuzz.py FOLDER COUNT SEED. The input that failed stays
in FOLDER.
"""

import faulthandler
import os
import random
import re
import resource
import struct
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

from points_kernels.io import read_points, write_points
from support.toolkit import package

SPARE_MEMORY = 512 << 20
SECONDS_AN_INPUT = 20
NUMBERS = [b"0", b"1", b"-1", b"255", b"65536", b"4294967295", b"9" * 30, b"1e999", b"nan", b"0.5"]
TOKENS = [
    *NUMBERS,
    *(bytes([byte]) for byte in b'\0\n\r\t ,;|"#%(['),
    b"//",
    b"x",
    b"_",
    b"list ",
    b"\xff\xfe",
]
TEXTS = [
    'Site 7\nname,X (m),Y (m),Z (m),i\nm,m,m,m,m\noak,1.5,-2.25,3,7\n"a, b",4,NA,6.75,8 # end\n',
    "2\n1.5 -2.25 3 9 9 9\n4 5.5 6.75 1700000000123456789 8 8\n",
    "# id east north\n0;1;2\n1,5;-2,25;3\n;;\n#2;5,5;6,75\n",
    "//X\tY\tZ\n612345.12\t5432109.87\t1.0000000000000001e-01\n",
]
PLY = (
    "ply\nformat {} 1.0\nelement vertex 2\nproperty float x\nproperty float y\nproperty float z\n"
    "property list uchar int views\nelement face 1\nproperty list int int vertex_indices\nend_header\n"
)
PCD = "FIELDS x y z _ h rgb\nSIZE 4 4 4 1 2 4\nTYPE F F F U I U\nCOUNT 1 1 1 0 2 1\nWIDTH 1\nPOINTS 1\nDATA "


def samples(folder):
    rng = np.random.default_rng(0)
    xyz, fields = rng.uniform(-9, 9, (30, 3)), {"label": np.arange(30), "red": np.arange(30, dtype="u1")}
    for suffix in (".ply", ".pcd", ".las", ".laz", ".npy", ".csv"):
        write_points(folder / f"sample{suffix}", xyz, fields)
        yield suffix, (folder / f"sample{suffix}").read_bytes()
    laspy = package("laspy")
    laspy.convert(laspy.read(folder / "sample.las"), point_format_id=3).write(folder / "sample.laz")
    yield ".laz", (folder / "sample.laz").read_bytes()
    yield ".bin", np.column_stack([xyz, rng.random(30)]).astype("<f4").tobytes()
    yield from ((".txt", text.encode()) for text in TEXTS)
    yield ".txt", TEXTS[0].encode("utf-16")
    yield ".ply", (PLY.format("ascii") + "1 2 3 0\n4 5 6 1 7\n3 0 1 0\n").encode()
    rows = struct.pack(">3fB3fBi4i", 1, 2, 3, 0, 4, 5, 6, 1, 7, 3, 0, 1, 0)
    yield ".ply", PLY.format("binary_big_endian").encode() + rows
    yield ".pcd", (PCD + "ascii\n1 2 3 4 5 6\n").encode()
    yield ".pcd", (PCD + "binary_compressed\n").encode() + struct.pack("<IIB3f2hI", 21, 20, 19, *range(6))


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, kind = rng.randrange(len(content) + 1), rng.randrange(8)
        if kind == 0:
            del content[at : at + rng.choice([1, 4, 40, len(content)])]
        elif kind == 1:
            content[at:at] = rng.choice(TOKENS) * rng.choice([1, 1, 1, 3, 3000])
        elif kind == 2:
            content[at:at] = content[rng.randrange(at + 1) : at][:200]
        elif kind == 3 and (numbers := list(re.finditer(rb"\d+", bytes(content)))):
            content[slice(*rng.choice(numbers).span())] = rng.choice(NUMBERS)
        elif kind == 4:
            content[at : at + 4] = struct.pack("<I", rng.choice([0, 1, 2**31 - 1, 2**31, 2**32 - 1]))
        else:
            content[at : at + 1] = rng.randbytes(1)
    return bytes(content)


def cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))


def check(path, columns):
    """Whether the file was read."""
    try:
        xyz, fields = read_points(path, columns=columns)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ") and len(str(error).splitlines()) == 1
        assert not isinstance(error.__cause__, MemoryError | IndexError | KeyError | AttributeError)
        return False
    assert len(xyz) > 0 and xyz.shape[1:] == (3,)
    assert all(len(values) == len(xyz) for values in fields.values())
    return True


def fuzz(folder, count, seed):
    seeds, rng = list(samples(folder)), random.Random(seed)
    warnings.simplefilter("ignore")  # Python's own, on what numpy evaluates in a header
    cap_memory()
    read, slowest = 0, 0.0
    for _ in range(count):
        suffix, content = rng.choice(seeds)
        path = folder / f"input{suffix}"
        path.write_bytes(mutate(content, rng))
        columns = rng.choice([None, None, ["x", "y", "z"], ["_", "x", "y", "z", "i"]])
        faulthandler.dump_traceback_later(SECONDS_AN_INPUT, exit=True)
        start = time.perf_counter()
        read += check(path, columns if suffix in (".bin", ".txt", ".csv") else None)
        slowest = max(slowest, time.perf_counter() - start)
    faulthandler.cancel_dump_traceback_later()
    print(f"{read} read, {count - read} refused, slowest {slowest:.2f} s")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_mutated_files(tmp_path):
    package("plyfile"), package("pypcd4"), package("laspy"), package("lazrs")
    result = subprocess.run(
        [sys.executable, __file__, tmp_path, "3000", "0"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    read, refused = map(int, re.findall(r"\d+", result.stdout)[:2])
    assert min(read, refused) > 300


if __name__ == "__main__":
    fuzz(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
