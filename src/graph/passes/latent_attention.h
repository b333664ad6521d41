#pragma once

#include "graph/graph.h"

namespace nybble {

// After fold_attention_prologue: the projections of latent attention are joined into two products,
// and all between them and attention becomes one LatentHeadsOp. A rank's share of such a layer is
// so small that launches, not bytes, set its time.
void fuse_latent_attention(Graph& graph);

}  // namespace nybble
