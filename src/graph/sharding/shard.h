#pragma once

#include "graph/graph.h"

namespace nybble {

struct Shard {
  int rank = 0;
  int ranks = 1;
  bool expert_parallel = false;
};

// Makes the graph of a decoder, before any fusion, into one rank's share of it. The inputs and
// outputs stay whole, every rank has the same collectives in the same order, and no share is larger
// than rank 0's.
//
//   a linear that reads heads or an activation   takes some columns, and gives a partial sum;
//                                                all that feeds it computes only those columns
//   a mixture of experts                         takes a slice of each expert, or some whole ones
//   an embedding, a linear that is an output     take a run of the vocabulary
//
// Throws, with the sizes that would work, if there are too many ranks.
void shard_graph(Graph& graph, const Shard& shard);

}  // namespace nybble
