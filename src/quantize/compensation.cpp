#include "quantize/compensation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/parallel.h"
#include "formats/row_encoder.h"
#include "formats/scale_search.h"

namespace nybble::quantizer {
namespace {

// Raising the diagonal by this share keeps the matrix positive definite in f32.
constexpr float kDamping = 0.01F;
// Few tokens show correlations that are not there, so the share grows with columns per token.
constexpr float kShrinkage = 0.5F;
// For formats with a scale per row, where blocks only batch the work.
constexpr int64_t kUngroupedBlock = 32;

}  // namespace

void InputStatistics::add(const Matrix& x, bool with_gram, int threads) {
  tokens += x.rows();
  const float largest = x.amax();
  raise_maxima({&largest, 1}, 1, &amax);
  if (!with_gram) return;
  if (gram.rows() == 0) gram = Matrix(x.columns(), x.columns());
  add_gram(x, gram, threads);
}

// The columns with the largest inputs go first, while many others can still make up for them. A
// group stays together, so that its scale can be chosen for the weights as they are by then.
void Compensator::choose_order(const std::vector<float>& energies) {
  const auto columns = std::ssize(energies);
  const int64_t group = rule_.group == 0 ? columns : rule_.group;
  std::vector<float> peaks(ceil_div(columns, group));
  raise_maxima(energies, group, peaks.data());
  order_.resize(columns);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int64_t i) {
    return std::tuple(peaks[i / group], i / group, energies[i], i);
  });
  const int64_t most = rule_.group == 0 ? kUngroupedBlock : group;
  for (int64_t i = 0; i < columns; ++i) {
    const int64_t own = order_[i] / group;
    if (i == 0 || blocks_.back().group != own || blocks_.back().size == most)
      blocks_.push_back({own, i, 0});
    ++blocks_.back().size;
  }
  std::ranges::reverse(blocks_);
}

Compensator::Compensator(const ScaleRule& rule, InputStatistics input, int threads)
    : rule_(rule), factor_(std::move(input.gram)) {
  const int64_t size = factor_.rows();
  std::vector<float> energies(size);
  for (int64_t i = 0; i < size; ++i) energies[i] = factor_[i][i];
  choose_order(energies);

  // The median, since a few channels may be thousands of times larger than the rest.
  std::vector<float> sorted = energies;
  std::ranges::sort(sorted);
  const float unit = 1 / positive_or_one(std::max(sorted[size / 2], 1e-12F * sorted.back()));
  const float share =
      kDamping + kShrinkage * static_cast<float>(size) / static_cast<float>(input.tokens);
  // The matrix can take gigabytes, so it is reordered in place, by way of its unused triangle.
  parallel_for(size, threads, [&](int64_t i) {
    for (int64_t j = 0; j < i; ++j) {
      const auto [low, high] = std::minmax(order_[i], order_[j]);
      factor_[i][j] = factor_[low][high] * unit;
    }
  });
  parallel_for(ceil_div(size, kStripColumns), threads, [&](int64_t strip) {
    const int64_t first = strip * kStripColumns;
    for (int64_t j = first; j < size; ++j) {
      const int64_t end = std::min(first + kStripColumns, j);
      for (int64_t i = first; i < end; ++i) factor_[i][j] = factor_[j][i];
    }
  });
  for (int64_t i = 0; i < size; ++i) {
    factor_[i][i] = energies[order_[i]] * unit * (1 + share) + kDamping;
  }
  factor_cholesky(factor_, threads);

  parallel_for(std::ssize(blocks_), threads, [&](int64_t index) {
    const int64_t end = blocks_[index].first + blocks_[index].size;
    for (int64_t i = end - 1; i >= blocks_[index].first; --i) {
      float* row = factor_[i];
      for (int64_t k = i + 1; k < end; ++k) {
        const float weight = row[k];
        const float* solved = factor_[k];
        for (int64_t j = end; j < size; ++j) row[j] -= weight * solved[j];
      }
      const float inverse = 1 / row[i];
      for (int64_t j = end; j < size; ++j) row[j] *= inverse;
    }
  });
}

// `columns` has the block's columns as rows. `maxima` has one place for each of the band's rows.
void Compensator::round_block(const Block& block, float global_scale, Matrix& columns,
                              float* maxima) const {
  const float tile_amax = describe(rule_.format).scope == ScaleScope::tile ? columns.amax() : 0;
  std::array<Lanes, kLargestBlock> values;
  std::array<Lanes, kLargestBlock> rounded;
  const Blocks blocks{std::span(values).first(block.size), global_scale,
                      factor_[block.first] + block.first, factor_.stride()};
  for (int64_t row = 0; row < columns.columns(); row += kLanes) {
    Lanes chosen;
    chosen.fill(tile_amax);
    for (int64_t i = 0; i < block.size; ++i) {
      std::copy_n(columns[i] + row, kLanes, values[i].begin());
      for (int lane = 0; lane < kLanes; ++lane)
        chosen[lane] = std::max(chosen[lane], std::abs(values[i][lane]));
    }
    if (rule_.group == 0) std::copy_n(maxima + row, kLanes, chosen.begin());
    if (rule_.searches()) search_maxima(rule_, blocks, chosen);
    round_blocks(rule_, blocks, chosen, rounded.data());
    std::ranges::copy(chosen, maxima + row);
    for (int64_t i = 0; i < block.size; ++i) std::ranges::copy(rounded[i], columns[i] + row);
  }
}

Rows Compensator::encode(const Matrix& band, float tensor_amax) const {
  const int64_t rows = band.rows();
  const int64_t size = band.columns();
  const float global_scale = rule_.global_scale(tensor_amax);
  Rows result = Rows::empty(rule_.encoding(), rows, size);
  Matrix maxima(std::max<int64_t>(result.groups(), 1), rows);
  if (rule_.group == 0) {
    std::fill_n(maxima[0], rows, tensor_amax);
    for (int64_t row = 0; row < rows; ++row) raise_maxima(band.row(row), size, maxima[0] + row);
  }

  Matrix weights = band.transposed();  // Each column is replaced once it is rounded.
  Matrix errors(size, rows);
  for (const Block& block : blocks_) {
    const int64_t end = block.first + block.size;
    Matrix columns(block.size, rows);
    for (int64_t i = 0; i < block.size; ++i)
      std::copy_n(weights[order_[block.first + i]], rows, columns[i]);
    add_product({factor_[block.first] + end, factor_.stride(), 1, errors[end], errors.stride(),
                 columns[0], columns.stride(), block.size, rows, size - end});
    round_block(block, global_scale, columns, maxima[block.group]);
    for (int64_t i = 0; i < block.size; ++i) {
      float* original = weights[order_[block.first + i]];
      std::transform(original, original + rows, columns[i], errors[block.first + i], std::minus{});
      std::copy_n(columns[i], rows, original);
    }
  }

  weights = weights.transposed();
  maxima = maxima.transposed();
  RowEncoder encoder(rule_, size);
  for (int64_t row = 0; row < rows; ++row) {
    encoder.encode_at(weights.row(row), maxima.row(row), global_scale, result, row);
  }
  return result;
}

}  // namespace nybble::quantizer
