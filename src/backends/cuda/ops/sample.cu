// Sampling without a sort. A cluster of blocks shares a row, and each warp owns a run of tokens.
// Probabilities are summed as integers, so the order of the additions cannot change the token.

#include <bit>
#include <cfloat>
#include <climits>
#include <type_traits>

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
// The widest range of logits that depths tell apart, so that they stay as fine as an f32 logit.
constexpr float kWidestSpan = 4096;

using Total = unsigned long long;

// The first of the largest among some logits.
struct alignas(8) Best {
  float logit = -INFINITY;
  int token = 0;

  // Tokens come in order. NaN counts as +infinity.
  NYBBLE_DEVICE void consider(Best later) {
    later.logit = fminf(later.logit, INFINITY);
    if (later.logit > logit) *this = later;
  }

  NYBBLE_DEVICE Best in_warp() const {
    const float largest = reduce_lanes(logit, kWarpThreads, Largest{});
    return {largest, __reduce_min_sync(kAllLanes, logit == largest ? token : INT_MAX)};
  }
};

// A token's depth is its distance below the largest logit in 32-bit fixed point. Every filter is a
// limit on the depth, which a histogram finds eight bits at a time.
struct Distribution {
  float largest;
  float depth_per_logit;
  float bits_per_logit;
  uint32_t limit;

  NYBBLE_DEVICE Distribution(const SampleSettings& settings, float largest) : largest(largest) {
    const float span = kMassNats * settings.temperature;
    const float reach = settings.min_p > 0 ? -logf(settings.min_p) * settings.temperature : span;
    depth_per_logit = fminf(0x1.fep31F / fminf(span, kWidestSpan), FLT_MAX);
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
    bool exact;  // The value brings the sum to what is wanted, and no further.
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
    Crossing own{};
    Total running = before_;
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (running < wanted)
        own = {lane_index() * kLaneSlots + i, running, running + values_[i] == wanted};
      running += values_[i];
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, running >= wanted)) - 1;
    return {__shfl_sync(kAllLanes, own.index, lane), __shfl_sync(kAllLanes, own.before, lane),
            __shfl_sync(kAllLanes, own.exact, lane) != 0};
  }

  Total total;

 private:
  Total values_[kLaneSlots];
  Total before_;
};

// Where a limit lies: between two depths, once the tokens from the first on weigh `wanted`.
struct Bracket {
  uint32_t first;
  uint32_t last;
  Total wanted;
};

// The warp whose run holds the drawn token, and the mass in that run up to it.
struct Owner {
  int slot;
  Total wanted;
};

struct Shared {
  uint2 best[kSlots];
  uint32_t histogram_low[kSlots];  // Shared memory adds 32 bits at a time natively.
  uint32_t histogram_high[kSlots];
  Total histograms[2][SampleSizes::kMostBlocks][kSlots];  // Alternate, to save a barrier.
  Total bins[kSlots];
  Total masses[kSlots];
  alignas(16) std::byte decision[16];
};

// All threads of the cluster call each public method together.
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

  NYBBLE_DEVICE Best find_best() {
    Best own;
    for_each_octet([&](int token, const Octet& logits) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) own.consider({logits.at[i], token + i});
    });
    own_largest_ = own.logit;
    publish(shared_.best, std::bit_cast<uint2>(own.in_warp()));
    return decide([&] {
      Best best;
      for (int slot = lane_index(); slot < blocks_ * kWarps; slot += kWarpThreads) {
        best.consider(std::bit_cast<Best>(shared_.best[slot]));
      }
      return best.in_warp();
    });
  }

  // A depth down to which just enough tokens lie to weigh wanted_of(all that they weigh now).
  template <class Weigh, class Wanted>
  NYBBLE_DEVICE uint32_t find_limit(const Distribution& tokens, Weigh weigh, Wanted wanted_of) {
    Bracket bracket{0, tokens.limit, 0};
#pragma unroll 1
    for (int shift = 32 - kBinBits; bracket.first < bracket.last; shift -= kBinBits) {
      fill_histogram(tokens, bracket, shift, weigh);
      bracket = decide([&]() -> Bracket {
        const RunningSum bins([&](int i) { return shared_.bins[lane_index() * kLaneSlots + i]; });
        const Total wanted = bracket.wanted > 0 ? bracket.wanted : max(wanted_of(bins.total), 1ULL);
        if (wanted >= bins.total) return {bracket.last, bracket.last};
        const auto bin = bins.reach(wanted);
        const uint32_t first = bracket.first + (static_cast<uint32_t>(bin.index) << shift);
        const uint32_t last = min(bracket.last, first + ((1U << shift) - 1));
        return {bin.exact ? last : first, last, wanted - bin.before};
      });
    }
    return bracket.last;
  }

  // One warp finds the token and writes it.
  NYBBLE_DEVICE void draw(const Distribution& tokens, float share, int32_t* result) const {
    Total mass = 0;
    for_each_logit_down_to(tokens, tokens.limit, [&](float logit) { mass += tokens.mass(logit); });
    publish(shared_.masses, reduce_lanes(mass, kWarpThreads, Sum{}));
    Owner owner = decide([&] {
      const RunningSum warps([&](int i) {
        const int slot = lane_index() * kLaneSlots + i;
        return slot < blocks_ * kWarps ? shared_.masses[slot] : 0;
      });
      const Total wanted =
          min(__double2ull_rz(share * static_cast<double>(warps.total)) + 1, warps.total);
      const auto warp = warps.reach(wanted);
      return Owner{warp.index, wanted - warp.before};
    });
    if (owner.slot != slot_) return;

#pragma unroll 1
    for (int first = begin_; first < end_; first += kWarpStep) {
      const Octet logits = load(first + lane_index() * kOctet).widen();
      const RunningSum masses([&](int i) { return tokens.mass(logits.at[i]); });
      if (owner.wanted <= masses.total) {
        *result = first + masses.reach(owner.wanted).index;
        return;
      }
      owner.wanted -= masses.total;
    }
  }

 private:
  NYBBLE_DEVICE RawOctet load(int token) const {
    return load_octet(logits_, DType::f32, row_index_ + token, end_ - token, -INFINITY);
  }

  // A thread meets its tokens in order.
  template <class Visit>
  NYBBLE_DEVICE void for_each_octet(Visit visit) const {
    for (int first = begin_ + lane_index() * kOctet; first < end_;
         first += kOctetsInFlight * kWarpStep) {
      RawOctet octets[kOctetsInFlight];
#pragma unroll
      for (int i = 0; i < kOctetsInFlight; ++i) octets[i] = load(first + i * kWarpStep);
#pragma unroll
      for (int i = 0; i < kOctetsInFlight; ++i) visit(first + i * kWarpStep, octets[i].widen());
    }
  }

  // Visits deeper tokens too. But once a filter has bitten, most threads need read nothing.
  template <class Visit>
  NYBBLE_DEVICE void for_each_logit_down_to(const Distribution& tokens, uint32_t depth,
                                            Visit visit) const {
    if (tokens.depth(own_largest_) > depth) return;
    for_each_octet([&](int /*token*/, const Octet& logits) {
      float largest = -INFINITY;
#pragma unroll
      for (const float logit : logits.at) largest = fmaxf(largest, logit);
      if (tokens.depth(largest) > depth) return;
#pragma unroll
      for (const float logit : logits.at) visit(logit);
    });
  }

  template <class T>
  NYBBLE_DEVICE T& in_block(T& own, int block) const {
    return blocks_ == 1 ? own : *in_cluster_block(&own, block);
  }

  // Gives every block every warp's value.
  template <class T>
  NYBBLE_DEVICE void publish(T (&slots)[kSlots], T value) const {
    if (lane_index() < blocks_) in_block(slots[slot_], lane_index()) = value;
    synchronize();
  }

  // The block's first warp works something out for the others. A barrier must precede the call.
  template <class Work>
  NYBBLE_DEVICE std::invoke_result_t<Work> decide(Work work) const {
    std::invoke_result_t<Work> decision{};
    static_assert(sizeof decision <= sizeof shared_.decision);
    if (warp_index() == 0) {
      decision = work();
      if (lane_index() == 0) memcpy(shared_.decision, &decision, sizeof decision);
    }
    __syncthreads();
    memcpy(&decision, shared_.decision, sizeof decision);
    return decision;
  }

  // Leaves in `bins` what the whole row's tokens in the bracket weigh, by eight bits of their
  // depth.
  template <class Weigh>
  NYBBLE_DEVICE void fill_histogram(const Distribution& tokens, const Bracket& bracket, int shift,
                                    Weigh weigh) {
    const int own_bin = threadIdx.x % kSlots;
    if (threadIdx.x < kSlots) shared_.histogram_low[own_bin] = shared_.histogram_high[own_bin] = 0;
    __syncthreads();
    for_each_logit_down_to(tokens, bracket.last, [&](float logit) {
      const uint32_t depth = tokens.depth(logit);
      if (depth < bracket.first || depth > bracket.last) return;
      const uint32_t bin = (depth >> shift) % kSlots;
      const uint32_t weight = weigh(logit);
      const bool carries = atomicAdd(&shared_.histogram_low[bin], weight) > ~weight;
      if (carries) atomicAdd(&shared_.histogram_high[bin], 1U);
    });
    __syncthreads();

    auto& of_block = shared_.histograms[histograms_++ % 2];
#pragma unroll 1
    for (int block = threadIdx.x / kSlots; block < blocks_;
         block += SampleSizes::kThreads / kSlots) {
      in_block(of_block[block_][own_bin], block) =
          Total{shared_.histogram_high[own_bin]} << 32 | shared_.histogram_low[own_bin];
    }
    synchronize();
    if (threadIdx.x < kSlots) {
      Total total = 0;
      for (int block = 0; block < blocks_; ++block) total += of_block[block][own_bin];
      shared_.bins[own_bin] = total;
    }
    __syncthreads();
  }

  Shared& shared_;
  const float* logits_;
  int blocks_;
  int block_;
  int slot_;  // This warp's place in the cluster.
  int64_t row_index_;
  int begin_;
  int end_;
  float own_largest_ = 0;  // Of this thread's tokens.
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

  const Best best = row.find_best();
  if (!isfinite(best.logit) || !(settings.temperature > 0)) {
    if (threadIdx.x == 0) *result = isfinite(best.logit) ? best.token : -1;
    return;
  }

  Distribution tokens(settings, best.logit);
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
