// The whole op in one launch, for decoding: each state is read once into registers, meets its
// sequence's rows one by one, and is written once.
//
// A cluster takes one group of heads, because those share their keys and, in Mamba-2, their norm.
// It works through every gridDim.y-th sequence, while the next one's state is on its way to the L2
// cache. The first state is read while the kernel before this one still runs. Thread i of a block
// looks after element i of the query and key, and value i.

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent/arguments.cuh"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace recurrent {
namespace {

constexpr int kTeamLanes = 8;  // Hold the states of a few values between them.
constexpr int kQuads = kKeys / kTeamLanes / 4;
constexpr int kLineFloats = 32;

struct Shared {
  float4 queries_and_keys[2][kKeys / 4];
  float3 tokens[kWideValues];  // The value, the decay and the strength.
  float results[kWideValues];
  // Of the whole group. Rows alternate between the two, as a block may be one row ahead of another.
  float squares[2][kMostClusterBlocks * kWideValues];
  float norm_factors[kWideValues];
};

NYBBLE_DEVICE float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

NYBBLE_DEVICE float team_sum(float x) { return reduce_lanes(x, kTeamLanes, Sum{}); }

// A thread's part of its block's states [values, key_size].
template <int kValues>
class States {
  static constexpr int kTeamValues = kValues * kTeamLanes / kStepThreads;

 public:
  NYBBLE_DEVICE void load(const float* from, int values, int key_size) {
    for_each_quad(values, key_size, [&](float4& quad, int offset) {
      quad = *reinterpret_cast<const float4*>(from + offset);
    });
  }

  NYBBLE_DEVICE void store(float* to, int values, int key_size) {
    for_each_quad(values, key_size, [&](float4& quad, int offset) {
      *reinterpret_cast<float4*>(to + offset) = quad;
    });
  }

  // From the shared query, key and tokens to the shared results.
  NYBBLE_DEVICE void advance(const RecurrentOp& op, Shared& shared) {
    const auto query = [&](int j) { return shared.queries_and_keys[0][quad_index(j)]; };
    const auto key = [&](int j) { return shared.queries_and_keys[1][quad_index(j)]; };
    float query_squares = 0;
    float key_squares = 0;
    float recalled[kTeamValues] = {};
    if (op.is_delta()) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        query_squares += dot(query(j), query(j));
        key_squares += dot(key(j), key(j));
#pragma unroll
        for (int i = 0; i < kTeamValues; ++i) recalled[i] += dot(quads_[i][j], key(j));
      }
      query_squares = team_sum(query_squares);
      key_squares = team_sum(key_squares);
#pragma unroll
      for (float& sum : recalled) sum = team_sum(sum);
    }
    const float key_scale = key_factor(op, key_squares);
    const float query_scale = query_factor(op, query_squares);
#pragma unroll
    for (int i = 0; i < kTeamValues; ++i) {
      __syncwarp();  // Makes the compiler read the query and key again, and not hold 32 registers.
      const auto [value, decay, strength] = shared.tokens[value_index(i)];
      const float change = strength * key_scale * (value - decay * key_scale * recalled[i]);
      float result = 0;
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        float4& s = quads_[i][j];
        const float4 k = key(j);
        s = {decay * s.x + change * k.x, decay * s.y + change * k.y, decay * s.z + change * k.z,
             decay * s.w + change * k.w};
        result += dot(s, query(j));
      }
      result = team_sum(result) * query_scale;
      if (threadIdx.x % kTeamLanes == 0) shared.results[value_index(i)] = result;
    }
  }

 private:
  static NYBBLE_DEVICE int value_index(int i) { return threadIdx.x / kTeamLanes * kTeamValues + i; }
  static NYBBLE_DEVICE int quad_index(int j) { return j * kTeamLanes + threadIdx.x % kTeamLanes; }

  template <class Visit>
  NYBBLE_DEVICE void for_each_quad(int values, int key_size, Visit visit) {
    values = opaque(values);
    key_size = opaque(key_size);
#pragma unroll
    for (int i = 0; i < kTeamValues; ++i) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        if (value_index(i) < values && 4 * quad_index(j) < key_size) {
          visit(quads_[i][j], value_index(i) * key_size + 4 * quad_index(j));
        }
      }
    }
  }

  float4 quads_[kTeamValues][kQuads] = {};
};

// For each run of norm_size that holds some of the values [first, first + count) of the group.
NYBBLE_DEVICE void find_norm_factors(const RecurrentOp& op, const float* squares, int first,
                                     int count, float* factors) {
  const int size = op.norm_size();
  const int first_run = first / size;
  for (int run = first_run + warp_index(); run * size < first + count;
       run += kStepThreads / kWarpThreads) {
    float sum = 0;
#pragma unroll 4
    for (int i = lane_index(); i < size; i += kWarpThreads) sum += squares[run * size + i];
    sum = reduce_lanes(sum, kWarpThreads, Sum{});
    if (lane_index() == 0) factors[run - first_run] = norm_factor(op, sum);
  }
}

template <int kValues>
__global__ __launch_bounds__(kStepThreads,
                             kStepBlocksPerProcessor) void step_kernel(const Arguments a) {
  // Ahead of the norm, where latency counts and there are registers to spare.
  constexpr bool kStoresEarly = kValues == kNarrowValues;
  __shared__ Shared shared;
  const RecurrentOp& op = a.op;
  const int thread = threadIdx.x;
  const int group = blockIdx.x / a.cluster_blocks;
  const int first_in_group = blockIdx.x % a.cluster_blocks * a.block_values();
  const int values = min(a.block_values(), a.group_values() - first_in_group);
  const int first_value = group * a.group_values() + first_in_group;
  const int64_t first_state = int64_t{first_value} * op.key_size;
  const bool has_value = thread < values;
  const int value = first_value + (has_value ? thread : 0);
  const int run = (first_in_group + thread) / op.norm_size() - first_in_group / op.norm_size();

  Channel key_channel(a, a.query_or_key_channel(group, thread));
  Channel value_channel(a, has_value ? op.first_value() + value : -1);
  const HeadRates rates(a, value / op.value_size);
  const float skip = op.is_delta() ? 0 : a.skip[value / op.value_size];
  const float gain = a.gain[value % op.gain_size()];
  const auto prefetch = [&](int index) {
    const Sequence sequence = a.sequence(index);
    if (sequence.rows == 0 || sequence.from == nullptr) return;
#pragma unroll
    for (int first = 0; first < kValues * kKeys; first += kStepThreads * kLineFloats) {
      const int offset = first + thread * kLineFloats;
      if (offset < values * op.key_size) prefetch_to_l2(sequence.from + first_state + offset);
    }
    if (lane_index() < kHistoryRows) {
      key_channel.prefetch_history(a, sequence, lane_index());
      value_channel.prefetch_history(a, sequence, lane_index());
    }
  };
  synchronize_cluster();  // A block's shared memory may be written only once it runs.

  int parity = 0;
  for (int index = blockIdx.y; index < a.sequences; index += gridDim.y) {
    const Sequence sequence = a.sequence(index);
    if (index + gridDim.y < a.sequences) prefetch(index + gridDim.y);
    if (sequence.rows == 0) continue;
    States<kValues> states;
    if (sequence.from != nullptr) states.load(sequence.from + first_state, values, op.key_size);
    key_channel.start(a, sequence);
    value_channel.start(a, sequence);
    // Memory serves in order of arrival, so the next kernel's weights should queue behind the
    // state.
    let_next_kernel_start();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int row = sequence.first_row, left = sequence.rows; left > 0; ++row, --left) {
      const uint16_t key_input = *key_channel.input(a, row);
      const uint16_t value_input = *value_channel.input(a, row);
      const uint16_t z = a.row_of_x(row)[value];
      const HeadStep step = rates.at(a, row);
      const float v = value_channel.take(value_input);
      reinterpret_cast<float*>(shared.queries_and_keys)[thread] = key_channel.take(key_input);
      if (thread < kValues) shared.tokens[thread] = {v, expf(step.log_decay), step.strength};
      __syncthreads();
      states.advance(op, shared);
      __syncthreads();

      const Gated gated(op, has_value ? shared.results[thread] + skip * v : 0, decode_bf16(z));
      float* squares = shared.squares[parity ^= 1];
#pragma unroll 1
      for (int block = 0; block < a.cluster_blocks && has_value; ++block) {
        *in_cluster_block(squares + first_in_group + thread, block) = gated.square;
      }
      arrive_in_cluster();
      if (kStoresEarly && left == 1) states.store(sequence.to + first_state, values, op.key_size);
      wait_for_cluster();
      find_norm_factors(op, squares, first_in_group, values, shared.norm_factors);
      __syncthreads();
      if (has_value) {
        a.output[int64_t{row} * op.values() + value] =
            encode_bf16(gated.value * shared.norm_factors[run] * gain);
      }
    }
    if (!kStoresEarly) states.store(sequence.to + first_state, values, op.key_size);
    value_channel.keep(a, sequence);
    // Every block of the cluster read this history before the first row's barrier.
    if (first_in_group == 0) key_channel.keep(a, sequence);
  }

  wait_for_previous_kernel();
  for (int row = blockIdx.y; row < a.rows && has_value; row += gridDim.y) {
    if (a.row_sequences[row] < 0) a.output[int64_t{row} * op.values() + value] = 0;
  }
}

void launch_step(const Plan& plan, const LaunchArgs& args) {
  const Arguments a(plan, args);
  launch(a.block_values() <= kNarrowValues ? step_kernel<kNarrowValues> : step_kernel<kWideValues>,
         {.grid = dim3(a.op.groups * a.cluster_blocks, a.sequences_at_once),
          .threads = kStepThreads,
          .cluster_blocks = a.cluster_blocks},
         args.stream, a);
}

}  // namespace
}  // namespace recurrent

std::vector<NamedLaunch> recurrent_step_launches() {
  return {{"cuda.recurrent.step", recurrent::launch_step}};
}

}  // namespace nybble::cuda
