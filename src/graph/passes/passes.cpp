#include "graph/passes/passes.h"

namespace nybble {

void run_passes(Graph& graph, DType compute_dtype) {
  remove_dead_code(graph);
  for (const auto fuse : {fold_attention_prologue, fuse_attention_output, fuse_concat_of_linears,
                          fuse_linear_activation, fuse_residual_norm}) {
    fuse(graph);
    remove_dead_code(graph);
  }
  assign_precision(graph, compute_dtype);
}

}  // namespace nybble
