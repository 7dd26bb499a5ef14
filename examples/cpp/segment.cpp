// Runs the model that package.py wrote on a KITTI sweep, and writes each point's float32 logits.
#include <ATen/ops/from_file.h>
#include <points_kernels.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

constexpr int64_t kColumns = 4;  // x, y, z and intensity, as float32

at::Tensor read_sweep(const std::string& path) {
  const int64_t bytes = std::filesystem::file_size(path);
  TORCH_CHECK(bytes > 0 && bytes % (kColumns * sizeof(float)) == 0, path, " is not rows of four float32");
  return at::from_file(path, /*shared=*/false, bytes / sizeof(float), at::kFloat).view({-1, kColumns});
}

void write_logits(const std::string& path, const at::Tensor& logits) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(logits.const_data_ptr()), logits.nbytes());
  file.close();
  TORCH_CHECK(file, "could not write ", path);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: segment MODEL.pt2 SWEEP.bin LOGITS.bin\n";
    return 2;
  }
  try {
    points_kernels::define_ops();
    torch::inductor::AOTIModelPackageLoader model(arguments[1]);
    const at::Tensor logits = model.run({read_sweep(arguments[2])})[0].contiguous();
    write_logits(arguments[3], logits);
    std::cout << logits.size(0) << " points, " << logits.size(1) << " classes\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
