#pragma once

// Ways to describe lazy weights. None of them reads data.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/weight.h"

namespace nybble {

// A whole stored matrix or stack, as it is stored. If it is stored as floats and `quantize` is
// given, it takes that format as it is read, with searched scales.
Weight stored_weight(const WeightSource& source, const MatrixRef& matrix,
                     std::optional<Format> quantize = {});

// Rows first_row, first_row + row_step, ... of each matrix of a stored weight.
Weight select_rows(const Weight& stored, int64_t first_row, int64_t rows, int64_t row_step = 1);

// Of a stored matrix whose rows form `heads` equal runs, some rows of each run: as a stack, and as
// one matrix.
Weight select_head_rows(const Weight& stored, int64_t heads, int64_t first_row, int64_t rows);
Weight flatten_stack(Weight stack);

// Some neighbours along an axis.
struct Run {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  // The elements of these things, if each has `size` and the first thing starts at `offset`.
  Run scaled(int64_t size, int64_t offset = 0) const {
    return {offset + first * size, count * size};
  }
};

using Runs = std::vector<Run>;  // In rising order.

int64_t length(const Runs& runs);

// Parts of any weight, stored or not. Rows and columns are those of each matrix.
Weight select_matrices(Weight stack, Run matrices);
Weight select_row_runs(Weight weight, const Runs& rows);
Weight select_columns(Weight weight, Run columns);
// Of unquantized values in any arrangement: the same runs of each `period` values, or of them all.
Weight select_values(Weight weight, const Runs& runs, int64_t period = 0);

// Weights of one shape as one stack. If their encodings differ, it is widened, with a warning.
Weight stack_weights(std::string name, std::span<const Weight> parts);

// The rows of matrices of one encoding and width, one after another.
Weight join_rows(std::span<const Weight* const> parts);

// The values of unquantized one-row weights, one after another.
Weight join_vectors(std::span<const Weight* const> parts);

// Gives two weights one encoding: if theirs differ, both are widened, with a warning.
void unify_encodings(Weight& a, Weight& b);

// "mlp.gate.weight" and "mlp.up.weight" give "mlp.gate+up.weight".
std::string joint_name(std::string_view a, std::string_view b);

}  // namespace nybble
