#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/team.h"

namespace nybble::cpu {

// The parameters of a kernel that makes each row of its output on its own.
template <class Op, class Extra = std::monostate>
struct RowKernel {
  Cores cores;
  int64_t rows;
  int64_t columns;
  DType dtype;
  Op op;
  Extra extra;

  static Plan plan(const Problem& problem, const InstructionSet& set, Extra extra = {},
                   Plan plan = {}) {
    const Operand& y = problem.outputs[0];
    plan.microseconds = estimate_microseconds(problem, set);
    plan.set_parameters(RowKernel{cores_of(problem, set), y.rows(), y.columns(), y.dtype,
                                  problem.node.as<Op>(), extra});
    return plan;
  }

  // Calls body(row, the index of its first element).
  template <class Body>
  void for_each_row(const Body& body) const {
    cpu::for_each_row(cores.threads, rows, columns, [&](int64_t row) { body(row, row * columns); });
  }
};

inline constexpr const InstructionSet& kBaseline = kInstructionSets.back();

}  // namespace nybble::cpu
