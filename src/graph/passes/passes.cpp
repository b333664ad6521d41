#include "graph/passes/passes.h"

#include "graph/passes/latent_attention.h"

namespace nybble {

void simplify_general_ops(Graph& graph) {
  remove_dead_code(graph);
  const auto tidy = [&] {
    merge_copies(graph);
    share_equal_nodes(graph);
  };
  tidy();
  recognise_activations_and_norms(graph);
  for (const auto rewrite :
       {split_joint_gates, recognise_attention, recognise_rotation, sink_copies_below_linears}) {
    rewrite(graph);
    tidy();
  }
  share_attention_operands(graph);
  recognise_residuals(graph);
}

void run_passes(Graph& graph, DType compute_dtype) {
  remove_dead_code(graph);
  for (const auto fuse : {fold_attention_prologue, fuse_latent_attention, fuse_attention_output,
                          fuse_concat_of_linears, fuse_linear_activation, fuse_residual_norm}) {
    fuse(graph);
    remove_dead_code(graph);
  }
  assign_precision(graph, compute_dtype);
  mark_rounded_inputs(graph);
}

}  // namespace nybble
