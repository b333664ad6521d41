#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "graph/ops/quantize.h"

namespace nybble::models {

// One rounding for the inputs of several matrices, such as a layer's experts. Its scale is the
// largest of theirs, so nothing is clipped that any of them was calibrated for.
class SharedRounding {
 public:
  // Throws if the matrix declares another format than the earlier ones.
  void add(const std::string& matrix, const std::optional<InputQuantization>& declared);
  // For an input that is multiplied after it is rounded, not before as it was when calibrated.
  void note_later_factor();
  // Warns if it stands in for what was declared.
  std::optional<QuantizeOp> settle() const;

 private:
  std::string first_matrix_;
  std::optional<InputQuantization> shared_;
};

}  // namespace nybble::models
