// The kernels of points-kernels, for a C++ program with no Python. See docs/deployment.md.
#pragma once

namespace points_kernels {

// Declares the ops to torch's dispatcher. Call it before loading a model that uses them; further calls do
// nothing. A process that imports the Python package has them already, and must not call it.
[[gnu::visibility("default")]] void define_ops();

}  // namespace points_kernels
