#include <vector>

#include "backends/cuda/cuda.h"
#include "backends/cuda/families.h"

namespace nybble::cuda {

std::span<const KernelEntry> kernels() {
  static const std::vector<KernelEntry> entries = [] {
    std::vector<KernelEntry> all;
    for (const auto& family :
         {matmul_kernels(), attention_kernels(), recurrent_kernels(), general_kernels(),
          small_op_kernels(), collective_kernels(), latent_kernels()}) {
      all.insert(all.end(), family.begin(), family.end());
    }
    return all;
  }();
  return entries;
}

}  // namespace nybble::cuda
