// Does for a C++ program what importing the package does for Python. The kernels register themselves.
#include <torch/csrc/stable/library.h>

#include "../cpu/runtime/isa.h"
#include "../points_kernels/include/points_kernels.h"

namespace {

using torch::stable::detail::StableLibrary;

// setup.py copies these from points_kernels/ops, which is the one place where they are written.
constexpr const char* kSchemas[] = {
#include "../build/schemas.inc"
};

struct Definitions {
  Definitions() {
    for (const char* schema : kSchemas) {
      library.def(schema);
    }
  }

  StableLibrary library{StableLibrary::Kind::FRAGMENT, "points_kernels", nullptr, __FILE__, __LINE__};
};

}  // namespace

void points_kernels::define_ops() {
  pk::active_isa_name();  // throws if the cap on the instruction set is misspelt
  static const Definitions definitions;
}
