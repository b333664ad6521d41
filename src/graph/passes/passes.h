#pragma once

// Rewrites that keep a graph's meaning and its inputs and outputs. Each takes time in proportion to
// the graph's size. A fusion leaves the nodes that it has bypassed to remove_dead_code.

#include "graph/graph.h"

namespace nybble {

// The norms and rotations of queries and keys, ahead of the concat that feeds attention, become
// attention's prologue.
void fold_attention_prologue(Graph& graph);

// A quantize of attention's output becomes part of attention, whatever its variant.
void fuse_attention_output(Graph& graph);

// A concat of linears on one input becomes one linear.
void fuse_concat_of_linears(Graph& graph);

// An activation of a linear, or of a gate and an up projection, becomes the linear's epilogue.
void fuse_linear_activation(Graph& graph);

// An addition and the norm of its sum become one norm with a residual.
void fuse_residual_norm(Graph& graph);

// Drops the nodes that no output depends on, then the weights that no node uses.
void remove_dead_code(Graph& graph);

// Inserts casts so that each op gets the types that its InputKinds ask for.
void assign_precision(Graph& graph, DType compute_dtype);

// All of the above, in order.
void run_passes(Graph& graph, DType compute_dtype);

}  // namespace nybble
