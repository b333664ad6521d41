#include "backends/cuda/families.h"
#include "core/error.h"

namespace nybble::cuda {

Launch find_launch(std::string_view kernel) {
  for (const auto& family :
       {matmul_launches(), decode_launches(), prefill_launches(), dense_attention_launches(),
        head_linear_launches(), recurrent_step_launches(), recurrent_chunked_launches(),
        elementwise_launches(), general_launches(), norm_launches(), rowwise_launches(),
        sample_launches(), logits_launches(), collective_launches(), latent_launches()}) {
    for (const auto& [name, launch] : family) {
      if (name == kernel) return launch;
    }
  }
  fail("the CUDA plug-in has no kernel named {}: it comes from another build of nybble", kernel);
}

}  // namespace nybble::cuda
