#pragma once

// Rewrites that keep a graph's meaning and its inputs and outputs. Each takes time in proportion to
// the graph's size. A fusion leaves the nodes that it has bypassed to remove_dead_code.

#include <functional>
#include <span>

#include "graph/graph.h"

namespace nybble {

// For graphs from the public builder, which spell things out with general ops.

// Equal nodes on the same inputs become one, unless they have weights.
void share_equal_nodes(Graph& graph);

// A copy of a copy becomes one copy, or a reshape if the two cancel.
void merge_copies(Graph& graph);

// A linear between two copies moves ahead of both, so that they can merge.
void sink_copies_below_linears(Graph& graph);

// Elementwise functions of a linear become an activation, and means and roots become a norm.
void recognise_activations_and_norms(Graph& graph);

// A linear whose two halves are a gate and its up projection becomes a gated linear.
void split_joint_gates(Graph& graph);

// A softmax between two matmuls becomes dense attention, and factors of its operands its scale.
void recognise_attention(Graph& graph);

// A rotary embedding of both queries and keys moves into dense attention.
void recognise_rotation(Graph& graph);

// Dense attention reads one joint projection, in place.
void share_attention_operands(Graph& graph);

// Sums and products of activations become binary ops, which norms can take in.
void recognise_residuals(Graph& graph);

// All of the above. The result suits any device.
void simplify_general_ops(Graph& graph);

// For every graph.

// The norms and rotations of queries and keys, ahead of the concat that feeds attention, become
// attention's prologue.
void fold_attention_prologue(Graph& graph);

// A quantize of attention's output becomes part of attention, whatever its variant.
void fuse_attention_output(Graph& graph);

// A concat of linears on one input becomes one linear.
void fuse_concat_of_linears(Graph& graph);
bool can_join_linears(const Graph& graph, std::span<const Node* const> linears);  // Null: no.

// An activation of a linear, or of a gate and an up projection, becomes the linear's epilogue.
void fuse_linear_activation(Graph& graph);

// An addition and the norm of its sum become one norm with a residual, and with its layer scale.
void fuse_residual_norm(Graph& graph);

// Drops the nodes that no output depends on, then the weights that no node uses.
void remove_dead_code(Graph& graph);

// Tells linear layers and experts how their input has been rounded, if it has.
void mark_rounded_inputs(Graph& graph);

// Inserts casts so that each op gets the types that its InputKinds ask for.
void assign_precision(Graph& graph, DType compute_dtype);

// The passes for every graph, in order.
void run_passes(Graph& graph, DType compute_dtype);

// After those: a quantize moves into the node that feeds it, or into the norm that it feeds, and
// static FP8 reaches linears as codes. Each happens only where a kernel can run the result.
using CanRun = std::function<bool(const Node& node)>;
void fuse_rounding(Graph& graph, const CanRun& can_run);

}  // namespace nybble
