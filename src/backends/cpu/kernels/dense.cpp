// The ops that multiply activations by activations.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/team.h"
#include "graph/ops/dense_attention.h"
#include "graph/ops/matmul.h"

namespace nybble::cpu {
namespace {

using Op = DenseAttentionOp;

constexpr int64_t kTaskRows = 24;
constexpr int64_t kStepKeys = 320;  // A task's scores stay in the first-level cache.

// The stride of a product's right operand: with room to read past a row's end, and an odd number of
// cache lines, so that its rows fall in all the cache's sets.
int64_t padded_stride(int64_t columns) { return ((ceil_div(columns, 16) + 1) | 1) * 16; }

struct Matmul {
  Cores cores;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Scratch<float> transposed;  // [batch][depth][padded columns]
};

struct Attention {
  Cores cores;
  Op op;
  int64_t batch;
  int64_t rows;
  int64_t keys;
  std::array<int64_t, 3> widths;
  std::array<int64_t, 3> mask_strides;  // Of a batch, a head and a row.
  int64_t table_stride;                 // Of a batch.
  int64_t bounds;
  Scratch<float> staged_queries;  // [batch][head][row][size], rotated and scaled.
  Scratch<float> staged_keys;     // [batch][head][size][padded keys], rotated.
  Scratch<float> staged_values;   // [batch][head][key][padded size]

  int64_t key_stride() const { return padded_stride(keys); }
  int64_t value_stride() const { return round_up(op.head_size, 16); }
};

// Writes a head of one row, rotated if it is a query or a key, with `step` between its elements.
void stage_head(const Attention& kernel, const LaunchArgs& args, Op::Input position, int64_t batch,
                int64_t row, int64_t column, float* y, int64_t step) {
  const Op& op = kernel.op;
  const int64_t rows = position == Op::kQueries ? kernel.rows : kernel.keys;
  const float* x = input(args, position) + (batch * rows + row) * kernel.widths[position] + column;
  const float scale = position == Op::kQueries ? op.scale : 1;
  if (position == Op::kValues || args.inputs[Op::kCos] == nullptr || row < op.unrotated) {
    for (int64_t i = 0; i < op.head_size; ++i) y[i * step] = x[i] * scale;
    return;
  }
  const int64_t table = batch * kernel.table_stride + (row - op.unrotated) * op.head_size;
  const float* cos = input(args, Op::kCos) + table;
  const float* sin = input(args, Op::kSin) + table;
  for (int64_t pair = 0; pair < op.head_size / 2; ++pair) {
    const int64_t a = op.pairs ? 2 * pair : pair;
    const int64_t b = op.pairs ? a + 1 : a + op.head_size / 2;
    y[a * step] = (x[a] * cos[a] - x[b] * sin[a]) * scale;
    y[b * step] = (x[b] * cos[b] + x[a] * sin[b]) * scale;
  }
}

void stage(const Attention& kernel, const LaunchArgs& args, int64_t batch, int64_t head) {
  const Op& op = kernel.op;
  const int64_t size = op.head_size;
  float* queries = kernel.staged_queries.in(args) + (batch * op.heads + head) * kernel.rows * size;
  for (int64_t row = 0; row < kernel.rows; ++row) {
    stage_head(kernel, args, Op::kQueries, batch, row, op.query_column + head * size,
               queries + row * size, 1);
  }
  if (head >= op.kv_heads) return;
  const int64_t index = batch * op.kv_heads + head;
  float* keys = kernel.staged_keys.in(args) + index * size * kernel.key_stride();
  float* values = kernel.staged_values.in(args) + index * kernel.keys * kernel.value_stride();
  // The padding is multiplied too, and would be slow if it held subnormal numbers.
  std::fill_n(keys, size * kernel.key_stride(), 0.0F);
  std::fill_n(values, kernel.keys * kernel.value_stride(), 0.0F);
  for (int64_t key = 0; key < kernel.keys; ++key) {
    stage_head(kernel, args, Op::kKeys, batch, key, op.key_column + head * size, keys + key,
               kernel.key_stride());
    stage_head(kernel, args, Op::kValues, batch, key, op.value_column + head * size,
               values + key * kernel.value_stride(), 1);
  }
}

// Some queries of one head, and the keys that they may see.
struct Block {
  int64_t batch;
  int64_t head;
  int64_t first_row;
  int64_t rows;
  int64_t first_key;
  int64_t end_key;
};

void attend(const Attention& kernel, const LaunchArgs& args, const Block& block) {
  const Op& op = kernel.op;
  const Routines& routines = *kernel.cores.routines;
  const int64_t size = op.head_size;
  const int64_t width = op.heads * size;
  const int64_t kv_head = block.batch * op.kv_heads + block.head / (op.heads / op.kv_heads);
  const float* queries =
      kernel.staged_queries.in(args) +
      ((block.batch * op.heads + block.head) * kernel.rows + block.first_row) * size;
  const float* keys = kernel.staged_keys.in(args) + kv_head * size * kernel.key_stride();
  const float* values =
      kernel.staged_values.in(args) + kv_head * kernel.keys * kernel.value_stride();
  float* y =
      output(args) + (block.batch * kernel.rows + block.first_row) * width + block.head * size;

  alignas(64) std::array<float, kTaskRows * kStepKeys> scores;
  std::array<float, kTaskRows> totals{};
  std::array<float, kTaskRows> largest{};
  largest.fill(std::numeric_limits<float>::lowest());  // Finite, for rows that see nothing yet.
  const auto rescale = [&](int64_t row, float factor) {
    for (float& sum : std::span(y + row * width, size)) sum *= factor;
  };
  for (int64_t row = 0; row < block.rows; ++row) std::fill_n(y + row * width, size, 0.0F);

  const int64_t end =
      op.causal ? std::min(block.end_key, block.first_row + block.rows) : block.end_key;
  for (int64_t first = block.first_key; first < end; first += kStepKeys) {
    const int64_t count = std::min(kStepKeys, end - first);
    routines.multiply_dense({queries, size, keys + first, kernel.key_stride(), scores.data(),
                             kStepKeys, block.rows, count, size});
    for (int64_t row = 0; row < block.rows; ++row) {
      float* x = &scores[row * kStepKeys];
      const int64_t place = block.first_row + row;
      if (const float* mask = input(args, Op::kMask)) {
        const auto [of_batch, of_head, of_row] = kernel.mask_strides;
        mask += block.batch * of_batch + block.head * of_head + place * of_row + first;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) x[i] += mask[i];
      }
      if (op.causal)
        std::fill(x + std::clamp<int64_t>(place + 1 - first, 0, count), x + count, -INFINITY);
      if (const float found = routines.largest(x, count); found > largest[row]) {
        const float decay = std::exp(largest[row] - found);
        rescale(row, decay);
        totals[row] *= decay;
        largest[row] = found;
      }
      totals[row] += routines.exponentiate_and_sum(x, largest[row], count, x);
    }
    routines.multiply_dense({scores.data(), kStepKeys, values + first * kernel.value_stride(),
                             kernel.value_stride(), y, width, block.rows, size, count, true});
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    if (totals[row] != 0) rescale(row, 1 / totals[row]);
  }
}

}  // namespace

Plan plan_dense_attention(const Problem& problem, const InstructionSet& set) {
  const auto op = problem.node.as<Op>();
  const std::vector<Operand>& in = problem.inputs;
  Attention kernel{.cores = cores_of(problem, set),
                   .op = op,
                   .batch = in[Op::kQueries].shape[0],
                   .rows = in[Op::kQueries].shape[1],
                   .keys = in[Op::kKeys].shape[1],
                   .widths = {in[0].columns(), in[1].columns(), in[2].columns()},
                   .bounds = in[Op::kBounds].present ? in[Op::kBounds].count() : 0};
  if (const Operand& mask = in[Op::kMask]; mask.present) {
    int64_t inner = kernel.keys;
    for (int axis = 2; axis >= 0; inner *= mask.shape[axis--]) {
      kernel.mask_strides[axis] = mask.shape[axis] == 1 ? 0 : inner;
    }
  }
  if (const Operand& cos = in[Op::kCos]; cos.present && cos.shape[0] > 1) {
    kernel.table_stride = cos.shape[1] * op.head_size;
  }
  Plan plan{.microseconds = estimate_microseconds(problem, set, 4.0 * kernel.keys)};
  const int64_t kv_heads = kernel.batch * op.kv_heads;
  kernel.staged_queries = reserve<float>(plan, problem.outputs[0].count());
  kernel.staged_keys = reserve<float>(plan, kv_heads * op.head_size * kernel.key_stride());
  kernel.staged_values = reserve<float>(plan, kv_heads * kernel.keys * kernel.value_stride());
  plan.set_parameters(kernel);
  return plan;
}

void launch_dense_attention(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Attention>();
  const int64_t heads = kernel.op.heads;
  parallel_for(kernel.cores.threads, kernel.batch * heads,
               [&](int64_t task) { stage(kernel, args, task / heads, task % heads); });
  const int64_t tiles = ceil_div(kernel.rows, kTaskRows);
  const std::span bounds(input<int32_t>(args, Op::kBounds), kernel.bounds);
  parallel_for(kernel.cores.threads, kernel.batch * heads * tiles, [&](int64_t task) {
    const int64_t end = std::min((task % tiles + 1) * kTaskRows, kernel.rows);
    for (int64_t row = task % tiles * kTaskRows; row < end;) {
      Block block{task / tiles / heads, task / tiles % heads, row, end - row, 0, kernel.keys};
      for (const int64_t bound : bounds) {
        if (bound <= row) block.first_key = std::max(block.first_key, bound);
        if (bound > row) block.end_key = std::min(block.end_key, bound);
      }
      if (!bounds.empty()) block.rows = std::min(end, block.end_key) - row;
      attend(kernel, args, block);
      row += block.rows;
    }
  });
}

Plan plan_matmul(const Problem& problem, const InstructionSet& set) {
  const Shape& y = problem.outputs[0].shape;
  const int64_t batch = element_count({y.begin(), y.end() - 2});
  const int64_t depth = problem.inputs[MatmulOp::kA].columns();
  Plan plan{.microseconds = estimate_microseconds(problem, set, 1 + 2.0 * depth)};
  plan.set_parameters(Matmul{cores_of(problem, set), batch, y[y.size() - 2], y.back(), depth,
                             reserve<float>(plan, batch * depth * padded_stride(y.back()))});
  return plan;
}

void launch_matmul(const Plan& plan, const LaunchArgs& args) {
  const auto [cores, batch, rows, columns, depth, transposed] = plan.parameters<Matmul>();
  const int64_t stride = padded_stride(columns);
  for_each_row(cores.threads, batch * depth, columns, [&](int64_t row) {
    const float* b = input(args, MatmulOp::kB) + row / depth * columns * depth + row % depth;
    float* to = transposed.in(args) + row * stride;
    for (int64_t i = 0; i < stride; ++i) to[i] = i < columns ? b[i * depth] : 0;
  });
  const int64_t tiles = ceil_div(rows, kTaskRows);
  parallel_for(cores.threads, batch * tiles, [&](int64_t task) {
    const int64_t first = task % tiles * kTaskRows;
    const int64_t row = task / tiles * rows + first;
    cores.routines->multiply_dense({input(args, MatmulOp::kA) + row * depth, depth,
                                    transposed.in(args) + task / tiles * depth * stride, stride,
                                    output(args) + row * columns, columns,
                                    std::min(kTaskRows, rows - first), columns, depth});
  });
}

}  // namespace nybble::cpu
