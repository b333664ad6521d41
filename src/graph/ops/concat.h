#pragma once

namespace nybble {

// Joins any number of inputs along the last axis.
struct ConcatOp {
  static constexpr const char* kName = "concat";

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
