// The Python module. Loading it registers the kernels with torch's dispatcher.
#undef TORCH_TARGET_VERSION  // torch's copy of pybind11 hides behind this macro; nothing here touches torch
#include <pybind11/pybind11.h>

#include "isa.h"
#include "os.h"

namespace py = pybind11;

namespace pk {
const char* cuda_architectures();  // setup.py writes this
}

PYBIND11_MODULE(_C, module) {
  const std::string isa = pk::active_isa_name();  // a misspelt cap fails the import
  if (pk::runs_fallback_kernels()) {
    py::module_::import("warnings")
        .attr("warn")(
            "points-kernels was built for another processor, so it runs its slow portable kernels on this "
            "one. Install it again here, or with POINTS_KERNELS_BUILD_ISA=all");
  }
  module.def("build_info", [isa] {
    py::dict info;
    info["cpu_isa"] = isa;
    info["compiler"] = __VERSION__;
    info["cuda_architectures"] = py::str(pk::cuda_architectures()).attr("split")();
    return info;
  });
  module.def("prefer_huge_pages", [](uintptr_t address, int64_t bytes) {
    pk::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}
