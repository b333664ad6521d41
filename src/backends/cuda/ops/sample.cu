// Sampling without a sort. A cluster of blocks shares a row, and each warp owns a run of tokens.
// Probabilities are summed as integers, so the order of the additions cannot change the token.

#include <cfloat>

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/octet.cuh"
#include "backends/cuda/warp.cuh"
#include "graph/ops/sample.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = SampleSizes::kThreads / kWarpThreads;
constexpr int kSlots = 256;  // The bins of a histogram, or the warps of a cluster.
constexpr int kBinBits = 8;
constexpr int kLaneSlots = kSlots / kWarpThreads;
constexpr int kWarpStep = kWarpThreads * kOctet;
constexpr int kOctetsInFlight = 3;
static_assert(kSlots == kWarps * SampleSizes::kMostBlocks && kSlots == 1 << kBinBits);

// The likeliest token's mass is 2^kMassBits, so one that is kMassNats below it has none.
constexpr float kMassBits = 31;
constexpr float kMassNats = 22.2F;

using Total = unsigned long long;

struct Shared {
  Total best[kSlots];
  float lowest[kSlots];
  Total totals[kSlots];
  uint32_t histogram_low[kSlots];  // Shared memory adds 32 bits at a time natively.
  uint32_t histogram_high[kSlots];
  Total histograms[2][SampleSizes::kMostBlocks][kSlots];  // Alternate, to save a barrier.
  Total masses[kSlots];
};

// Orders by logit, then by earliness.
NYBBLE_DEVICE Total rank_of(float logit, int token) {
  const uint32_t bits = bits_of(logit + 0.0F);  // The sum turns -0 into +0.
  return Total{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(token);
}
NYBBLE_DEVICE float logit_of(Total rank) {
  const auto bits = static_cast<uint32_t>(rank >> 32);
  return float_from_bits(bits >> 31 != 0 ? bits & 0x7FFFFFFF : ~bits);
}
NYBBLE_DEVICE int token_of(Total rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

struct Smallest {
  NYBBLE_DEVICE float operator()(float a, float b) const { return fminf(a, b); }
};

// A token's depth is its distance below the largest logit in 32-bit fixed point. Every filter is a
// limit on the depth, which a histogram finds eight bits at a time.
struct Distribution {
  float largest;
  float depth_per_logit;
  float bits_per_logit;
  uint32_t limit;

  NYBBLE_DEVICE Distribution(const SampleSettings& settings, float largest, float lowest)
      : largest(largest) {
    const float span = fminf(kMassNats * settings.temperature, largest - lowest);
    const float reach = settings.min_p > 0 ? -logf(settings.min_p) * settings.temperature : span;
    depth_per_logit = fminf(0x1.fep31F / span, FLT_MAX);
    bits_per_logit = fminf(1.44269504F / settings.temperature, FLT_MAX);
    limit = __float2uint_rz(fminf(span, reach) * depth_per_logit);
  }

  NYBBLE_DEVICE uint32_t depth(float logit) const {
    return __float2uint_rz((largest - logit) * depth_per_logit);  // Saturates.
  }
  NYBBLE_DEVICE uint32_t mass(float logit) const {
    const float bits = fmaf(logit - largest, bits_per_logit, kMassBits);
    return depth(logit) <= limit ? __float2uint_rn(fast_exp2(bits)) : 0;
  }
};

// Eight values a lane, in order, and their running sum. The whole warp shares the results.
class RunningSum {
 public:
  struct Crossing {
    int index;
    Total before;
  };

  template <class Value>
  NYBBLE_DEVICE explicit RunningSum(Value value_at) {
    Total own = 0;
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) own += values_[i] = value_at(i);
    Total through = own;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const Total earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    before_ = through - own;
    total = __shfl_sync(kAllLanes, through, kWarpThreads - 1);
  }

  // The first value at which the sum reaches `wanted`, which is from 1 to the total.
  NYBBLE_DEVICE Crossing reach(Total wanted) const {
    Crossing own{lane_index() * kLaneSlots - 1, 0};
    Total running = before_;
#pragma unroll
    for (const Total value : values_) {
      if (running < wanted) own = {own.index + 1, running};
      running += value;
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, running >= wanted)) - 1;
    return {__shfl_sync(kAllLanes, own.index, lane), __shfl_sync(kAllLanes, own.before, lane)};
  }

  Total total;

 private:
  Total values_[kLaneSlots];
  Total before_;
};

// All threads of the cluster call each method together.
class Row {
 public:
  NYBBLE_DEVICE Row(const SampleSizes& sizes, const float* logits, Shared& shared)
      : shared_(shared),
        logits_(logits),
        blocks_(sizes.cluster_blocks),
        block_(blockIdx.x % blocks_),
        slot_(block_ * kWarps + warp_index()),
        row_index_(int64_t{blockIdx.x / blocks_} * sizes.vocabulary),
        begin_(slot_ * sizes.warp_tokens),
        end_(min(begin_ + sizes.warp_tokens, sizes.vocabulary)) {}

  NYBBLE_DEVICE void synchronize() const { blocks_ == 1 ? __syncthreads() : synchronize_cluster(); }

  // The rank of the first of the largest logits, with NaN as +infinity, and the lowest finite one.
  NYBBLE_DEVICE void find_extremes(Total& best, float& lowest) const {
    float largest = -INFINITY;
    int first = 0;
    lowest = INFINITY;
    for_each_logit([&](int token, float logit) {
      logit = fminf(logit, INFINITY);
      if (logit > largest) largest = logit, first = token;
      if (logit > -INFINITY) lowest = fminf(lowest, logit);
    });
    publish(shared_.best, reduce_lanes(rank_of(largest, first), kWarpThreads, Largest{}));
    publish(shared_.lowest, reduce_lanes(lowest, kWarpThreads, Smallest{}));
    synchronize();
    best = reduce_slots(shared_.best, Largest{});
    lowest = reduce_slots(shared_.lowest, Smallest{});
  }

  // The smallest depth down to which the tokens weigh wanted(all that they weigh now).
  template <class Weigh, class Wanted>
  NYBBLE_DEVICE uint32_t find_limit(const Distribution& tokens, Weigh weigh, Wanted wanted_of) {
    uint32_t first = 0;
    uint32_t last = tokens.limit;
    Total wanted = 0;
    for (int shift = 32 - kBinBits; shift >= 0; shift -= kBinBits) {
      const RunningSum bins = histogram([&](float logit, auto&& add) {
        const uint32_t depth = tokens.depth(logit);
        if (depth >= first && depth <= last) add((depth >> shift) % kSlots, weigh(logit));
      });
      if (wanted == 0) wanted = max(wanted_of(bins.total), Total{1});
      if (wanted >= bins.total) break;
      const auto crossing = bins.reach(wanted);
      first += static_cast<uint32_t>(crossing.index) << shift;
      last = min(last, first + ((1U << shift) - 1));
      wanted -= crossing.before;
    }
    return last;
  }

  // One warp finds the token and writes it.
  NYBBLE_DEVICE void draw(const Distribution& tokens, float share, int32_t* result) const {
    Total mass = 0;
    for_each_logit([&](int /*token*/, float logit) { mass += tokens.mass(logit); });
    publish(shared_.masses, reduce_lanes(mass, kWarpThreads, Sum{}));
    synchronize();
    const RunningSum warps([&](int i) {
      const int slot = lane_index() * kLaneSlots + i;
      return slot < blocks_ * kWarps ? shared_.masses[slot] : 0;
    });
    Total wanted = min(__double2ull_rz(share * static_cast<double>(warps.total)) + 1, warps.total);
    const auto owner = warps.reach(wanted);
    if (owner.index != slot_) return;

    wanted -= owner.before;
    for (int first = begin_; first < end_; first += kWarpStep) {
      const int token = first + lane_index() * kOctet;
      const Octet logits = load(token).widen();
      const RunningSum masses(
          [&](int i) { return token + i < end_ ? tokens.mass(logits.at[i]) : 0; });
      if (wanted <= masses.total) {
        *result = first + masses.reach(wanted).index;
        return;
      }
      wanted -= masses.total;
    }
  }

 private:
  NYBBLE_DEVICE RawOctet load(int token) const {
    return load_octet(logits_, DType::f32, row_index_ + token, end_ - token);
  }

  // A thread meets its tokens in order.
  template <class Visit>
  NYBBLE_DEVICE void for_each_logit(Visit visit) const {
    for (int first = begin_ + lane_index() * kOctet; first < end_;
         first += kOctetsInFlight * kWarpStep) {
      RawOctet octets[kOctetsInFlight];
#pragma unroll
      for (int step = 0; step < kOctetsInFlight; ++step) {
        octets[step] = load(first + step * kWarpStep);
      }
#pragma unroll
      for (int step = 0; step < kOctetsInFlight; ++step) {
        const int token = first + step * kWarpStep;
        const Octet logits = octets[step].widen();
#pragma unroll
        for (int i = 0; i < kOctet; ++i)
          visit(token + i, token + i < end_ ? logits.at[i] : -INFINITY);
      }
    }
  }

  template <class T>
  NYBBLE_DEVICE T& in_block(T& own, int block) const {
    return blocks_ == 1 ? own : *in_cluster_block(&own, block);
  }

  // Gives every block this warp's value.
  template <class T>
  NYBBLE_DEVICE void publish(T (&slots)[kSlots], T value) const {
    if (lane_index() < blocks_) in_block(slots[slot_], lane_index()) = value;
  }

  template <class T, class Combine>
  NYBBLE_DEVICE T reduce_slots(const T (&slots)[kSlots], Combine combine) const {
    T x = slots[lane_index()];
    for (int block = 1; block < blocks_; ++block)
      x = combine(x, slots[block * kWarps + lane_index()]);
    return reduce_lanes(x, kWarpThreads, combine);
  }

  // Over the whole row. `count` is given each logit, and a function that adds to a bin.
  template <class Count>
  NYBBLE_DEVICE RunningSum histogram(Count count) {
    const int own_bin = threadIdx.x % kSlots;
    if (threadIdx.x < kSlots) shared_.histogram_low[own_bin] = shared_.histogram_high[own_bin] = 0;
    __syncthreads();
    for_each_logit([&](int /*token*/, float logit) {
      count(logit, [&](uint32_t bin, uint32_t weight) {
        const bool carries = atomicAdd(&shared_.histogram_low[bin], weight) > ~weight;
        if (carries) atomicAdd(&shared_.histogram_high[bin], 1U);
      });
    });
    __syncthreads();

    auto& of_block = shared_.histograms[histograms_++ % 2];
    for (int block = threadIdx.x / kSlots; block < blocks_;
         block += SampleSizes::kThreads / kSlots) {
      in_block(of_block[block_][own_bin], block) =
          Total{shared_.histogram_high[own_bin]} << 32 | shared_.histogram_low[own_bin];
    }
    synchronize();
    if (threadIdx.x < kSlots) {
      Total total = 0;
      for (int block = 0; block < blocks_; ++block) total += of_block[block][own_bin];
      // Transposed, so that lanes read their runs of bins without bank conflicts.
      shared_.totals[own_bin % kLaneSlots * kWarpThreads + own_bin / kLaneSlots] = total;
    }
    __syncthreads();
    return RunningSum([&](int i) { return shared_.totals[i * kWarpThreads + lane_index()]; });
  }

  Shared& shared_;
  const float* logits_;
  int blocks_;
  int block_;
  int slot_;  // This warp's place in the cluster.
  int64_t row_index_;
  int begin_;
  int end_;
  int histograms_ = 0;
};

__global__ __launch_bounds__(SampleSizes::kThreads) void sample_kernel(
    SampleSizes sizes, const float* logits, const SampleSettings* all_settings, int32_t* results) {
  __shared__ Shared shared;
  let_next_kernel_start();
  Row row(sizes, logits, shared);
  row.synchronize();  // A block must have started before another writes to it.
  wait_for_previous_kernel();
  const SampleSettings settings = all_settings[blockIdx.x / sizes.cluster_blocks];
  int32_t* result = results + blockIdx.x / sizes.cluster_blocks;

  Total best = 0;
  float lowest = 0;
  row.find_extremes(best, lowest);
  const bool is_valid = isfinite(logit_of(best));
  if (!is_valid || !(settings.temperature > 0)) {
    if (threadIdx.x == 0) *result = is_valid ? token_of(best) : -1;
    return;
  }

  Distribution tokens(settings, logit_of(best), lowest);
  if (settings.top_k >= 1 && settings.top_k < sizes.vocabulary) {
    tokens.limit = row.find_limit(
        tokens, [](float /*logit*/) { return 1U; },
        [&](Total /*count*/) { return static_cast<Total>(settings.top_k); });
  }
  if (settings.top_p < 1) {
    tokens.limit = row.find_limit(
        tokens, [&](float logit) { return tokens.mass(logit); },
        [&](Total mass) { return __double2ull_ru(settings.top_p * static_cast<double>(mass)); });
  }
  row.draw(tokens, settings.draw, result);
}

void launch_sample(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<SampleSizes>();
  launch(sample_kernel,
         {.grid = sizes.rows * sizes.cluster_blocks,
          .threads = SampleSizes::kThreads,
          .cluster_blocks = sizes.cluster_blocks},
         args.stream, sizes, static_cast<const float*>(args.inputs[SampleOp::kLogits]),
         static_cast<const SampleSettings*>(args.inputs[SampleOp::kSettings]),
         static_cast<int32_t*>(args.outputs[0]));
}

}  // namespace

std::vector<NamedLaunch> sample_launches() { return {{"cuda.sample", launch_sample}}; }

}  // namespace nybble::cuda
