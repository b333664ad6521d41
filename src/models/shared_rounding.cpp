#include "models/shared_rounding.h"

#include <algorithm>
#include <string_view>

#include "core/error.h"
#include "core/log.h"

namespace nybble::models {
namespace {

std::string_view format_name(const std::optional<InputQuantization>& input) {
  return input ? to_string(input->format) : "16 bits";
}

}  // namespace

void SharedRounding::add(const std::string& matrix,
                         const std::optional<InputQuantization>& declared) {
  if (first_matrix_.empty()) {
    first_matrix_ = matrix;
    shared_ = declared;
  }
  require(format_name(declared) == format_name(shared_),
          "activations: {} takes its input in {}, but {} in {}; use auto or full", matrix,
          format_name(declared), first_matrix_, format_name(shared_));
  if (!declared || !shared_) return;
  shared_->amax = std::max(shared_->amax, declared->amax);
  if (shared_->substitution.empty()) shared_->substitution = declared->substitution;
}

void SharedRounding::note_later_factor() {
  // A scale that is a share of the token's largest value commutes with the factor.
  if (!shared_ || (shared_->amax == 0 && encoding_of(shared_->format).scale != ScaleType::e8m0)) {
    return;
  }
  shared_->substitution = text(
      "{}: rounding its input before the router's weight is applied, with each token's own scales",
      first_matrix_);
}

std::optional<QuantizeOp> SharedRounding::settle() const {
  if (!shared_) return {};
  if (shared_->substitution.empty()) return QuantizeOp{shared_->format, shared_->amax};
  warn(shared_->substitution);
  return QuantizeOp{shared_->format};
}

}  // namespace nybble::models
