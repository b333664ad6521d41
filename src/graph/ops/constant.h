#pragma once

#include <cstdint>
#include <vector>

namespace nybble {

// A weight as an f32 value. It is a view of the weight in the dense layout: no kernel runs.
struct ConstantOp {
  static constexpr const char* kName = "constant";
  enum WeightSlot : uint8_t { kValues };

  std::vector<int64_t> shape;

  void visit(auto&& field) { field("shape", shape); }
};

}  // namespace nybble
