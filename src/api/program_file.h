#pragma once

// A program as one safetensors file. docs/program-file.md defines the format.

#include <memory>
#include <string>

#include "graph/graph.h"
#include "nybble/options.h"

namespace nybble {

// A graph as a ProgramBuilder made it, before any pass.
struct StoredProgram {
  Graph graph;
  std::shared_ptr<const WeightSource> weights;
  ActivationMode activations = ActivationMode::automatic;
  std::string notes;
};

void write_program(const std::string& path, const StoredProgram& program, int threads);
StoredProgram read_program(const std::string& path);

}  // namespace nybble
