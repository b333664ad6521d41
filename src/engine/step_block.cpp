#include "engine/step_block.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/numeric.h"

namespace nybble::engine {
namespace {

constexpr int64_t kInputAlignment = 16;
constexpr int64_t kMinTablePages = 4;

int64_t next_power_of_two(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

// 1, 2, 3, 4, 6, 8, 12, 16, 24...
int64_t padded_batch(int64_t sequences) {
  const int64_t power = next_power_of_two(sequences);
  return sequences <= power / 4 * 3 ? power / 4 * 3 : power;
}

}  // namespace

bool is_decode(const Step& step) {
  return std::ranges::all_of(
      step, [](const Span& span) { return span.ids.size() == 1 && span.logit_rows == 1; });
}

StepShape shape_of(const Step& step, const Capacity& capacity, bool pad_decode) {
  const StepShape largest = largest_shape(capacity);
  StepShape shape{.sequences = std::ssize(step), .earlier_tokens = largest.earlier_tokens};
  int64_t pages = kMinTablePages;
  for (const Span& span : step) {
    shape.tokens += std::ssize(span.ids);
    shape.logit_rows += span.logit_rows;
    pages = std::max(pages, ceil_div(span.end_position(), kPageTokens));
  }
  shape.table_pages = std::min(next_power_of_two(pages), largest.table_pages);
  shape.window_table_pages = std::min(shape.table_pages, largest.window_table_pages);
  if (pad_decode && is_decode(step)) {
    shape.sequences = std::min(padded_batch(shape.sequences), largest.sequences);
    shape.tokens = shape.logit_rows = shape.sequences;
  }
  return shape;
}

StepShape largest_shape(const Capacity& capacity) {
  const int64_t table_pages = ceil_div(capacity.context, kPageTokens);
  return {.tokens = capacity.step_tokens,
          .sequences = capacity.sequences,
          .table_pages = table_pages,
          .window_table_pages = capacity.window > 0 ? table_pages : 0,
          .logit_rows = capacity.logit_rows,
          .earlier_tokens = capacity.logit_rows};
}

StepBlock::StepBlock(const StepShape& shape) : shape_(shape) {
  std::array<int64_t, kInputs> words{};
  words[StepGraph::kIds] = shape.tokens;
  words[StepGraph::kPositions] = shape.tokens;
  words[StepGraph::kRowSequences] = shape.tokens;
  words[StepGraph::kSpans] = 2 * shape.sequences;
  words[StepGraph::kPageTable] = shape.sequences * shape.table_pages;
  words[StepGraph::kWindowPageTable] = shape.sequences * shape.window_table_pages;
  words[StepGraph::kStateSlots] = 2 * shape.sequences;
  words[StepGraph::kLogitRows] = shape.logit_rows;
  words[StepGraph::kSettings] = shape.logit_rows * int64_t{sizeof(SampleSettings)} / 4;
  for (int i = 0; i < kInputs; ++i) {
    offsets_.at(i + 1) = offsets_.at(i) + round_up(4 * words.at(i), kInputAlignment);
  }
}

void StepBlock::write(const Step& step, std::byte* block) const {
  const auto array = [&](int input) { return reinterpret_cast<int32_t*>(block + offset(input)); };
  auto* settings = reinterpret_cast<SampleSettings*>(block + offset(StepGraph::kSettings));
  int32_t* spans = array(StepGraph::kSpans);

  // What the spans leave of this is padding: rows of no sequence, sampled greedily from zeros.
  std::memset(block, 0, bytes());
  std::fill_n(array(StepGraph::kRowSequences), shape_.tokens, -1);
  std::fill_n(array(StepGraph::kLogitRows), shape_.logit_rows, -1);
  std::fill_n(settings, shape_.logit_rows, SampleSettings{});

  int32_t row = 0;
  int64_t logit_row = 0;
  for (int64_t sequence = 0; sequence < shape_.sequences; ++sequence) {
    spans[2 * sequence] = row;
    if (sequence >= std::ssize(step)) continue;
    const Span& span = step[sequence];
    const auto count = static_cast<int32_t>(span.ids.size());
    spans[2 * sequence + 1] = count;
    std::ranges::copy(span.ids, array(StepGraph::kIds) + row);
    int32_t* positions = array(StepGraph::kPositions) + row;
    std::iota(positions, positions + count, span.first_position);
    std::fill_n(array(StepGraph::kRowSequences) + row, count, sequence);
    std::copy_n(span.pages.begin(), ceil_div(span.end_position(), kPageTokens),
                array(StepGraph::kPageTable) + sequence * shape_.table_pages);
    // A kernel may prefetch through an entry that it will not use.
    std::ranges::replace_copy(
        span.window_pages,
        array(StepGraph::kWindowPageTable) + sequence * shape_.window_table_pages, kNoUnit, 0);
    array(StepGraph::kStateSlots)[2 * sequence] = span.read_slot;
    array(StepGraph::kStateSlots)[2 * sequence + 1] = span.write_slot;
    row += count;

    int32_t* logit_rows = array(StepGraph::kLogitRows) + logit_row;
    std::iota(logit_rows, logit_rows + span.logit_rows, row - span.logit_rows);
    logit_row += span.logit_rows;
    if (span.answers) settings[logit_row - 1] = span.settings;
  }
}

}  // namespace nybble::engine
