// The library's header comes only with half a gigabyte of toolkit, so the few names that are needed
// are declared here. Their values are part of its binary interface.

#include "backends/cuda/matmul/cublaslt.h"

#include <dlfcn.h>
#include <library_types.h>

#include <map>
#include <memory>
#include <mutex>

#include "backends/cuda/launch.cuh"
#include "core/error.h"

namespace nybble::cuda {
namespace {

enum : int32_t {
  kCompute32F = 68,
  kTransposed = 1,
  kTransposeA = 3,
  kScalesOfA = 17,
  kScalesOfB = 18,
  kScaleModeOfA = 31,
  kScaleModeOfB = 32,
  kE4M3Per16 = 1,
  kE8M0Per32 = 2,
};

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  static void* const library = dlopen(kCublasLtFile, RTLD_NOW | RTLD_NOLOAD);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  require(function != nullptr, "cuBLASLt is not loaded, or has no {}", name);
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  require(status == 0, "{} failed with status {}", name, status);
}

// What `create` makes of the arguments, until `destroy` is called on it.
template <class... Arguments>
std::shared_ptr<void> make(const char* create, const char* destroy, Arguments... arguments) {
  void* object = nullptr;
  call(create, &object, arguments...);
  return {object, [destroy](void* made) { call(destroy, made); }};
}

// Never destroyed: by the time that statics are, the driver may be gone.
void* handle_of_current_gpu() {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  const std::lock_guard lock(mutex);
  if (handles[device] == nullptr) call("cublasLtCreate", &handles[device]);
  return handles[device];
}

}  // namespace

// The library counts in columns, so to it the weights are a transposed A, and x is B.
void multiply_with_cublaslt(const ScaledProduct& product, void* scratch, Stream stream) {
  const bool fp4 = product.format == Format::nvfp4;
  const auto operation =
      make("cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", kCompute32F, CUDA_R_32F);
  const auto set = [&](int32_t attribute, auto value) {
    call("cublasLtMatmulDescSetAttribute", operation.get(), attribute, &value, sizeof value);
  };
  set(kTransposeA, kTransposed);
  set(kScaleModeOfA, fp4 ? kE4M3Per16 : kE8M0Per32);
  set(kScaleModeOfB, fp4 ? kE4M3Per16 : kE8M0Per32);
  set(kScalesOfA, product.weights.scales);
  set(kScalesOfB, product.x.scales);

  const auto layout = [](cudaDataType type, int64_t rows, int64_t columns) {
    return make("cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy", type, rows, columns,
                rows);
  };
  const cudaDataType type = fp4 ? CUDA_R_4F_E2M1 : CUDA_R_8F_E4M3;
  const auto a = layout(type, product.columns, product.weights.rows);
  const auto b = layout(type, product.columns, product.x.rows);
  const auto d = layout(CUDA_R_16BF, product.weights.rows, product.x.rows);
  const float alpha = 1;
  const float beta = 0;
  const void* any_algorithm = nullptr;
  call("cublasLtMatmul", handle_of_current_gpu(), operation.get(), &alpha, product.weights.codes,
       a.get(), product.x.codes, b.get(), &beta, product.out, d.get(), product.out, d.get(),
       any_algorithm, scratch, kCublasLtScratchBytes, stream);
}

}  // namespace nybble::cuda
