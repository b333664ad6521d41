// The whole op in one launch, for decoding: each state is read once into registers, meets its
// sequence's rows one by one, and is written once.
//
// A cluster takes one group of heads of one sequence, because those share their keys and, in
// Mamba-2, their norm. Thread i of a block looks after element i of the query and key, and value i.

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent/arguments.cuh"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda {
namespace recurrent {
namespace {

constexpr int kTeamLanes = 8;  // Hold the states of kTeamValues values between them.
constexpr int kTeamValues = kTeamLanes / kThreadsPerValue;
constexpr int kQuads = kKeys / kTeamLanes / 4;
constexpr int kLineFloats = 32;

// What a thread knows of its value.
struct Value {
  Channel channel;
  HeadRates rates;
  float skip;
  float gain;
};

struct Shared {
  // Each thread's own, for which the states leave no registers.
  Channel key_channels[2 * kKeys];
  Value values[kMostBlockValues];

  float4 queries_and_keys[2][kKeys / 4];
  float3 tokens[kMostBlockValues];  // The value, the decay and the strength.
  float results[kMostBlockValues];
  // Of the whole group. Rows alternate between the two, as a block may be one row ahead of another.
  float squares[2][kMostClusterBlocks * kMostBlockValues];
  float norm_factors[kMostBlockValues];
};

NYBBLE_DEVICE float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

NYBBLE_DEVICE float team_sum(float x) { return reduce_lanes(x, kTeamLanes, Sum{}); }

// A thread's part of its block's states [values, key_size].
class States {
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
       run += blockDim.x / kWarpThreads) {
    float sum = 0;
    for (int i = lane_index(); i < size; i += kWarpThreads) sum += squares[run * size + i];
    sum = reduce_lanes(sum, kWarpThreads, Sum{});
    if (lane_index() == 0) factors[run - first_run] = norm_factor(op, sum);
  }
}

// Three blocks of 256 threads fit a multiprocessor, which keeps enough reads in flight.
__global__ __maxnreg__(80) void step_kernel(const Arguments a) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const RecurrentOp& op = a.op;
  const int thread = threadIdx.x;
  const int group = blockIdx.x / a.cluster_blocks;
  const int first_in_group = blockIdx.x % a.cluster_blocks * a.block_values();
  const int values = min(a.block_values(), a.group_values() - first_in_group);
  const int first_value = group * a.group_values() + first_in_group;
  const int64_t first_state = int64_t{first_value} * op.key_size;
  const bool has_value = thread < values;
  const int value = first_value + (has_value ? thread : 0);

  const bool has_key = thread < 2 * kKeys;
  const int key_index = a.query_or_key_channel(group, thread);
  const int value_index = op.first_value() + value;
  if (has_key) shared.key_channels[thread] = Channel(a, key_index);
  if (has_value) {
    const int head = value / op.value_size;
    shared.values[thread] = {Channel(a, value_index), HeadRates(a, head),
                             op.is_delta() ? 0 : a.skip[head], a.gain[value % op.gain_size()]};
  }
  // The slot's number may still be stale here, which costs only a useless hint.
  if (const float* from = a.sequence(blockIdx.y).from) {
    if (thread * kLineFloats < values * op.key_size) {
      prefetch_to_l2(from + first_state + thread * kLineFloats);
    }
    if (lane_index() < kHistoryRows) {
      prefetch_to_l2(from + a.history_offset(lane_index(), key_index));
      prefetch_to_l2(from + a.history_offset(lane_index(), value_index));
    }
  }
  synchronize_cluster();  // A block's shared memory may be written only once it runs.
  wait_for_previous_kernel();

  const Sequence sequence = a.sequence(blockIdx.y);
  States states;
  if (sequence.rows > 0 && sequence.from != nullptr) {
    states.load(sequence.from + first_state, values, op.key_size);
  }
#pragma unroll 1
  for (int taken = 0; taken < sequence.rows; ++taken) {
    const int row = sequence.first_row + taken;
    // All of the row's reads are started before any is waited for.
    Channel key_channel = has_key ? shared.key_channels[thread] : Channel(a, -1);
    Value own = shared.values[has_value ? thread : 0];
    key_channel.seek(a, sequence, taken);
    own.channel.seek(a, sequence, taken);
    const float key_input = key_channel.input(a, row);
    const float value_input = own.channel.input(a, row);
    const float z = a.x_at(row, value);
    const HeadStep step = own.rates.at(a, row);
    const float v = has_value ? own.channel.take(value_input) : 0;
    if (has_key) {
      reinterpret_cast<float*>(shared.queries_and_keys)[thread] = key_channel.take(key_input);
      shared.key_channels[thread] = key_channel;
    }
    if (thread < kMostBlockValues) shared.tokens[thread] = {v, expf(step.log_decay), step.strength};
    __syncthreads();
    if (has_value) shared.values[thread].channel = own.channel;
    states.advance(op, shared);
    __syncthreads();

    const auto y = [&] {
      return shared.results[thread] + shared.values[thread].skip * shared.tokens[thread].x;
    };
    const Gated gated(op, has_value ? y() : 0, z);
    float* squares = shared.squares[row % 2];
#pragma unroll 1
    for (int block = 0; block < a.cluster_blocks && has_value; ++block) {
      *in_cluster_block(squares + first_in_group + thread, block) = gated.square;
    }
    synchronize_cluster();
    find_norm_factors(op, squares, first_in_group, values, shared.norm_factors);
    __syncthreads();
    if (has_value) {
      const int run = (first_in_group + thread) / op.norm_size() - first_in_group / op.norm_size();
      a.output[int64_t{row} * op.values() + value] =
          encode_bf16(gated.value * shared.norm_factors[run] * shared.values[thread].gain);
    }
  }
  if (sequence.rows > 0) {
    states.store(sequence.to + first_state, values, op.key_size);
    if (has_value) shared.values[thread].channel.keep(a, sequence);
    // Every block of the cluster read this history before the last row's barrier.
    if (has_key && first_in_group == 0) shared.key_channels[thread].keep(a, sequence);
  }

  for (int row = blockIdx.y; row < a.rows && has_value; row += a.sequences) {
    if (a.row_sequences[row] < 0) a.output[int64_t{row} * op.values() + value] = 0;
  }
}

void launch_step(const Plan& plan, const LaunchArgs& args) {
  const Arguments a(plan, args);
  launch(step_kernel,
         {.grid = dim3(a.op.groups * a.cluster_blocks, a.sequences),
          .threads = round_up(a.block_values(), kFewestBlockValues) * kThreadsPerValue,
          .cluster_blocks = a.cluster_blocks},
         args.stream, a);
}

}  // namespace
}  // namespace recurrent

std::vector<NamedLaunch> recurrent_step_launches() {
  return {{"cuda.recurrent.step", recurrent::launch_step}};
}

}  // namespace nybble::cuda
