// The op on tensor cores, kChunkRows rows at a time, in three launches:
//
//   prepare  all chunks at once: the convolution, and all that does not depend on the state
//   scan     a warp keeps the state of 16 values in its accumulators, and walks the chunks
//   finish   the gate and the norm, in place

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/octet.cuh"
#include "backends/cuda/recurrent/arguments.cuh"
#include "backends/cuda/recurrent/square.cuh"

namespace nybble::cuda {
namespace recurrent {
namespace {

constexpr int kPrepareThreads = 2 * kKeys;
constexpr int kScanThreads = kSliceValues / kSide * kWarpThreads;
constexpr int kStages = 4;
constexpr int kFinishThreads = 256;
constexpr int kNormLanes = 16;

struct Chunks {
  GroupChunk* groups;
  HeadChunk* heads;
  Tile<kSliceValues>* slices;
};

// Of the chunk's rows with each other.
struct Products {
  using Matrix = float[kChunkRows][kChunkRows];
  Matrix query_key;
  Matrix key_key;
  Matrix query_query;
};

// Convolves one channel over the chunk that starts `taken` rows into the sequence.
NYBBLE_DEVICE void convolve(const Arguments& a, const Sequence& sequence, int taken, int index,
                            float (&column)[kChunkRows]) {
  Channel channel(a, index);
  const int rows = sequence.rows - taken;
  const uint16_t* x = channel.input(a, sequence.first_row + taken);
  uint16_t inputs[kChunkRows];
#pragma unroll
  for (int i = 0; i < kChunkRows; ++i) inputs[i] = x[min(i, rows - 1) * int64_t{a.width}];
  if (taken == 0) {
    channel.start(a, sequence);
  } else {
    channel.seek(a, sequence.first_row + taken);
  }
#pragma unroll
  for (int i = 0; i < kChunkRows; ++i) column[i] = i < rows ? channel.take(inputs[i]) : 0;
  // Only the first chunk reads the old history, so it is the one to replace it.
  if (taken == 0) {
    if (rows > kChunkRows) channel.seek(a, sequence.first_row + rows);
    channel.keep(a, sequence);
  }
}

NYBBLE_DEVICE Square multiply_rows(const Tile<kKeys>& left, const Tile<kKeys>& right,
                                   Square sums = {}) {
#pragma unroll 2
  for (int first = 0; first < kKeys; first += kSide) {
    sums.add_product(rows_by_channels(left, first), rows_by_channels(right, first));
  }
  return sums;
}

// A warp for each matrix. Early in a sequence, a result is a multiple of a single q . k, and the
// norm magnifies its error as much as it has cancelled. So that product also takes the `rests`
// that rounding to bf16 has left.
NYBBLE_DEVICE void multiply_chunk(const GroupChunk& tiles, const GroupChunk& rests,
                                  Products& products) {
  const auto keep = [](Square sums, Products::Matrix& matrix) {
    sums.for_each([&](float sum, int row, int column) { matrix[row][column] = sum; });
  };
  if (warp_index() == 0) {
    const Square small =
        multiply_rows(rests.queries, tiles.keys, multiply_rows(tiles.queries, rests.keys));
    keep(multiply_rows(tiles.queries, tiles.keys, small), products.query_key);
  }
  if (warp_index() == 1) keep(multiply_rows(tiles.keys, tiles.keys), products.key_key);
  if (warp_index() == 2) keep(multiply_rows(tiles.queries, tiles.queries), products.query_query);
}

// Half a warp works out one head, with a lane for each row j. `to` is null for a spare half.
NYBBLE_DEVICE void relate_rows(const RecurrentOp& op, const Products& products, HeadStep step,
                               HeadChunk* to) {
  const int j = threadIdx.x % kChunkRows;
  const auto of_row = [](float x, int row) { return __shfl_sync(kAllLanes, x, row, kChunkRows); };
  float log_decay = step.log_decay;  // From the chunk's start through row j.
#pragma unroll
  for (int distance = 1; distance < kChunkRows; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log_decay, distance, kChunkRows);
    if (j >= distance) log_decay += earlier;
  }
  const float query_scale = query_factor(op, products.query_query[j][j]);
  const float key_scale = key_factor(op, products.key_key[j][j]);

  float mix[kChunkRows];
  float solve[kChunkRows];
  float reach = 0;  // What is left at row i of the key that row j wrote.
#pragma unroll
  for (int i = 0; i < kChunkRows; ++i) {
    const float since = of_row(log_decay, i) - log_decay;
    reach = i < j ? 0 : __expf(since) * key_scale;
    mix[i] = reach * of_row(query_scale, i) * products.query_key[i][j];
    // Forward substitution, for column j of the inverse of a triangular matrix.
    float sum = i == j ? 1 : 0;
    if (op.is_delta()) {
      const float overlap = reach * of_row(key_scale, i) * products.key_key[i][j];
#pragma unroll
      for (int m = 0; m < i; ++m) sum -= of_row(overlap, m) * solve[m];
    }
    solve[i] = of_row(step.strength, i) * sum;
  }
  if (to == nullptr) return;
  const float decay = __expf(log_decay);
  store_column(to->solve, j, solve);
  store_column(to->mix, j, mix);
  to->recall[j] = decay * key_scale;
  to->read[j] = decay * query_scale;
  to->keep[j] = reach;
  if (j == kChunkRows - 1) to->decay = decay;
}

// The sequence that has this chunk, or -1.
NYBBLE_DEVICE int find_owner(const Arguments& a, int chunk) {
  __shared__ int owner;
  if (threadIdx.x == 0) owner = -1;
  __syncthreads();
  for (int index = threadIdx.x; index < a.sequences; index += kPrepareThreads) {
    const int2 span = a.spans[index];
    const int before = chunk - Sizes::first_chunk(index, span.x);
    if (before >= 0 && before * kChunkRows < span.y) owner = index;
  }
  __syncthreads();
  return owner;
}

// A block takes one group of heads in one chunk. The scan is not let in early: its few blocks
// would crowd onto the first multiprocessors to become free.
__global__ __launch_bounds__(kPrepareThreads, 3) void prepare_kernel(const Arguments a,
                                                                     const Chunks chunks) {
  __shared__ GroupChunk tiles;
  __shared__ GroupChunk rests;
  __shared__ Products products;
  wait_for_previous_kernel();
  const RecurrentOp& op = a.op;
  const int thread = threadIdx.x;
  const int chunk = blockIdx.x;
  const int group = blockIdx.y;
  const int owner = find_owner(a, chunk);
  if (owner < 0) return;
  const Sequence sequence = a.sequence(owner);
  const int taken = (chunk - Sizes::first_chunk(owner, sequence.first_row)) * kChunkRows;
  const int first_head = group * op.group_heads();
  const int64_t first_record = int64_t{chunk} * op.heads + first_head;

  float column[kChunkRows];
  convolve(a, sequence, taken, a.query_or_key_channel(group, thread), column);
  GroupChunk& kept = chunks.groups[int64_t{chunk} * op.groups + group];
  store_column(thread < kKeys ? tiles.queries : tiles.keys, thread % kKeys, column);
  store_column(thread < kKeys ? kept.queries : kept.keys, thread % kKeys, column);
#pragma unroll
  for (float& x : column) x -= low_bf16(pack_bf16(x, 0));
  store_column(thread < kKeys ? rests.queries : rests.keys, thread % kKeys, column);

  const int padded_size = a.slices() * kSliceValues;
#pragma unroll 1
  for (int i = thread; i < op.group_heads() * padded_size; i += kPrepareThreads) {
    const int value = (first_head + i / padded_size) * op.value_size + i % padded_size;
    convolve(a, sequence, taken, i % padded_size < op.value_size ? op.first_value() + value : -1,
             column);
    store_column(chunks.slices[first_record * a.slices() + i / kSliceValues], i % kSliceValues,
                 column);
  }

  __syncthreads();
  multiply_chunk(tiles, rests, products);
  __syncthreads();

  const int row = taken + thread % kChunkRows;
  for (int pair = 2 * warp_index(); pair < op.group_heads(); pair += kPrepareThreads / kChunkRows) {
    const int head = pair + lane_index() / kChunkRows;
    const bool exists = head < op.group_heads();
    HeadStep step;  // Rows past the end change nothing.
    if (exists && row < sequence.rows) {
      step = HeadRates(a, first_head + head).at(a, sequence.first_row + row);
    }
    relate_rows(op, products, step, exists ? chunks.heads + first_record + head : nullptr);
  }
}

struct Stage {
  GroupChunk group;
  HeadChunk head;
  Tile<kSliceValues> slice;
};

template <class T>
NYBBLE_DEVICE void start_copy(T& to, const T& from) {
#pragma unroll
  for (int first = 0; first < sizeof(T); first += 16 * kScanThreads) {
    const int offset = first + 16 * threadIdx.x;
    if (offset < sizeof(T)) {
      copy_async_16(shared_address(&to) + offset, reinterpret_cast<const char*>(&from) + offset);
    }
  }
}

// Takes a warp's state [value, key] through one chunk, and gives its results [value, row].
NYBBLE_DEVICE Square advance(Square (&state)[kKeys / kSide], const Stage& stage, bool delta,
                             float skip) {
  const HeadChunk& head = stage.head;
  Square results{};
  Square recalled{};
#pragma unroll
  for (int i = 0; i < kKeys / kSide; ++i) {
    const Rounded rounded = state[i].round();
    results.add_product(rounded, rows_by_channels(stage.group.queries, i * kSide));
    if (delta) recalled.add_product(rounded, rows_by_channels(stage.group.keys, i * kSide));
  }

  Square values = Square::widen(channels_by_rows(stage.slice, warp_index() * kSide));
  results.zip(values, [&](float& y, float v, int row) { y = head.read[row] * y + skip * v; });
  values.zip(recalled, [&](float& v, float old, int row) { v -= head.recall[row] * old; });
  Square changes{};
  changes.add_product(values.round(), rows_by_channels(head.solve, 0));
  results.add_product(changes.round(), rows_by_channels(head.mix, 0));

  changes.for_each([&](float& change, int /*value*/, int row) { change *= head.keep[row]; });
  const Rounded kept = changes.round();
  const float decay = head.decay;
#pragma unroll
  for (int i = 0; i < kKeys / kSide; ++i) {
    state[i].for_each([&](float& element, int /*value*/, int /*key*/) { element *= decay; });
    state[i].add_product(kept, channels_by_rows(stage.group.keys, i * kSide));
  }
  return results;
}

template <bool kDelta>
__global__ __launch_bounds__(kScanThreads) void scan_kernel(const Arguments a,
                                                            const Chunks chunks) {
  __shared__ Stage stages[kStages];
  let_next_kernel_start();
  const RecurrentOp& op = a.op;
  const int head = blockIdx.x / a.slices();
  const int first_of_head = blockIdx.x % a.slices() * kSliceValues + warp_index() * kSide;
  const int first_value = head * op.value_size + first_of_head;
  const int values = op.value_size - first_of_head;
  const float skip = kDelta ? 0 : a.skip[head];
  wait_for_previous_kernel();
  const Sequence sequence = a.sequence(blockIdx.y);
  if (sequence.rows == 0) return;

  const int count = ceil_div(sequence.rows, kChunkRows);
  const int first_chunk = Sizes::first_chunk(blockIdx.y, sequence.first_row);
  const int group = head / op.group_heads();
  const auto fetch = [&](int index) {
    if (index < count) {
      const int64_t chunk = first_chunk + index;
      Stage& stage = stages[index % kStages];
      start_copy(stage.group, chunks.groups[chunk * op.groups + group]);
      start_copy(stage.head, chunks.heads[chunk * op.heads + head]);
      start_copy(stage.slice, chunks.slices[chunk * gridDim.x + blockIdx.x]);
    }
    commit_async_copies();
  };
  for (int index = 0; index < kStages - 1; ++index) fetch(index);

  Square state[kKeys / kSide] = {};
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKeys / kSide; ++i) {
      state[i].for_each_pair([&](float2& pair, int value, int column) {
        const int key = i * kSide + column;
        if (value < values && key < op.key_size) {
          visit(pair, int64_t{first_value} * op.key_size + (value * op.key_size + key));
        }
      });
    }
  };
  if (sequence.from != nullptr) {
    for_each_pair([&](float2& pair, int64_t offset) {
      pair = *reinterpret_cast<const float2*>(sequence.from + offset);
    });
  }

  for (int index = 0; index < count; ++index) {
    wait_for_async_copies<kStages - 2>();
    __syncthreads();  // Also frees the stage of the chunk before.
    fetch(index + kStages - 1);
    const Square results = advance(state, stages[index % kStages], kDelta, skip);
    const int taken = index * kChunkRows;
    uint16_t* output = a.output + int64_t{sequence.first_row + taken} * op.values() + first_value;
    results.round().transpose().for_each_pair([&](uint32_t pair, int row, int value) {
      if (taken + row < sequence.rows && value < values) {
        *reinterpret_cast<uint32_t*>(output + row * op.values() + value) = pair;
      }
    });
  }
  for_each_pair([&](float2& pair, int64_t offset) {
    *reinterpret_cast<float2*>(sequence.to + offset) = pair;
  });
}

// kNormLanes lanes take one run of norm_size values of a row.
__global__ __launch_bounds__(kFinishThreads) void finish_kernel(const Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const RecurrentOp& op = a.op;
  const int runs = op.values() / op.norm_size();
  const int64_t row = grid_thread() / kNormLanes / runs;
  const int first = grid_thread() / kNormLanes % runs * op.norm_size();
  const int size = row < a.rows ? op.norm_size() : 0;
  const bool padding = size == 0 || a.row_sequences[row] < 0;
  const auto for_each_octet = [&](auto visit) {
    for (int i = threadIdx.x % kNormLanes * kOctet; i < size; i += kNormLanes * kOctet) {
      const int left = padding ? 0 : size - i;
      const RawOctet y = load_octet(a.output, DType::bf16, row * op.values() + first + i, left);
      const RawOctet z = load_octet(a.x, DType::bf16, row * a.width + first + i, left);
      visit(i, y.widen(), z.widen());
    }
  };

  float squares = 0;
  for_each_octet([&](int /*index*/, const Octet& y, const Octet& z) {
#pragma unroll
    for (int j = 0; j < kOctet; ++j) squares += Gated(op, y.at[j], z.at[j]).square;
  });
  squares = reduce_lanes(squares, kNormLanes, Sum{});
  const float factor = padding ? 0 : norm_factor(op, squares);
  for_each_octet([&](int i, const Octet& y, const Octet& z) {
    Octet result = load_octet(a.gain, DType::f32, first % op.gain_size() + i, size - i).widen();
#pragma unroll
    for (int j = 0; j < kOctet; ++j) result.at[j] *= Gated(op, y.at[j], z.at[j]).value * factor;
    store_octet(a.output, DType::bf16, row * op.values() + first + i, size - i, result);
  });
}

void launch_chunked(const Plan& plan, const LaunchArgs& args) {
  const Arguments a(plan, args);
  auto* workspace = static_cast<std::byte*>(args.workspace);
  const Chunks chunks{
      reinterpret_cast<GroupChunk*>(workspace),
      reinterpret_cast<HeadChunk*>(workspace + a.group_bytes()),
      reinterpret_cast<Tile<kSliceValues>*>(workspace + a.group_bytes() + a.head_bytes())};
  if (a.sequences > 0) {
    launch(prepare_kernel, {.grid = dim3(a.chunks(), a.op.groups), .threads = kPrepareThreads},
           args.stream, a, chunks);
    launch(a.op.is_delta() ? scan_kernel<true> : scan_kernel<false>,
           {.grid = dim3(a.op.heads * a.slices(), a.sequences), .threads = kScanThreads},
           args.stream, a, chunks);
  }
  const int64_t runs = int64_t{a.rows} * a.op.values() / a.op.norm_size();
  launch(finish_kernel,
         {.grid = dim3(ceil_div(runs * kNormLanes, kFinishThreads)), .threads = kFinishThreads},
         args.stream, a);
}

}  // namespace
}  // namespace recurrent

std::vector<NamedLaunch> recurrent_chunked_launches() {
  return {{"cuda.recurrent.chunked", recurrent::launch_chunked}};
}

}  // namespace nybble::cuda
