#include "conformance/harness.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "backends/cpu/instruction_sets.h"
#include "conformance/compare.h"
#include "conformance/guarded_array.h"
#include "core/error.h"
#include "core/numeric.h"
#include "formats/scalars.h"
#include "runtime/weight_loader.h"
#include "support/interpreter.h"

namespace nybble::test {
namespace {

constexpr int64_t kOperandAlignment = 16;

bool takes_int8(const Weight& weight) {
  const Element element = weight.encoding.element;
  return element == Element::e2m1 || element == Element::int4 || element == Element::int8;
}

// The CPU's int8 mode: blocks of 32, each scaled to its largest magnitude.
void round_to_int8(std::span<float> row) {
  for (size_t first = 0; first < row.size(); first += 32) {
    const std::span block = row.subspan(first, std::min<size_t>(32, row.size() - first));
    float amax = 0;
    for (const float x : block) amax = std::max(amax, std::abs(x));
    if (amax == 0) continue;
    for (float& x : block) x = std::rint(x * (127 / amax)) * (amax / 127);
  }
}

// What a GPU rounds a weight's input to in the `fp8` mode, if anything.
std::optional<Format> narrow_format(const Weight& weight, const Device& device) {
  const Encoding& encoding = weight.encoding;
  if (encoding == encoding_of(Format::int8)) return Format::int8;
  if (device.architecture < 89) return std::nullopt;
  if (encoding == encoding_of(Format::fp8) || encoding == encoding_of(Format::fp8_block) ||
      encoding == encoding_of(Format::mxfp4)) {
    return Format::fp8;
  }
  return std::nullopt;
}

// The GPU holds activations in bf16 until it quantizes them, for FP8 with a power of two.
void round_to_narrow(Format format, std::span<float> row) {
  for (float& x : row) x = decode_bf16(encode_bf16(x));
  float amax = 0;
  for (const float x : row) amax = std::max(amax, std::abs(x));
  if (amax == 0) return;
  const float step =
      format == Format::int8 ? amax / 127 : std::exp2(std::ceil(std::log2(amax / 448)));
  for (float& x : row) {
    const float scaled = x * (1 / step);
    x = step * (format == Format::int8 ? std::rint(scaled) : decode_e4m3(encode_e4m3(scaled)));
  }
}

std::vector<Tensor> make_inputs(const Case& test, const Step& step, uint64_t seed) {
  std::vector<Tensor> inputs;
  for (const ValueId id : test.graph.inputs) {
    const ValueType& type = test.graph.values[id].type;
    const Shape shape = evaluate(type.shape, step.sizes);
    inputs.push_back(is_float(type.dtype) ? random_tensor(shape, seed * 100 + id)
                                          : Tensor::zeros(type.dtype, shape));
  }
  if (step.edit) step.edit(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = inputs[i].to(test.graph.values[test.graph.inputs[i]].type.dtype);
  }
  return inputs;
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return std::memcmp(a.data, b.data, a.bytes()) == 0;
}

// The memory of one launch. What the kernel should write starts as NaN.
class Launcher {
 public:
  Launcher(Backend& backend, Stream stream, const Problem& problem, const Plan& plan,
           std::span<const Tensor> inputs)
      : backend_(backend),
        plan_(plan),
        workspace_(backend, stream, DType::u8, {plan.workspace_bytes}, kBufferAlignment,
                   kMarkerByte),
        counters_(backend, stream, DType::u8, {plan.counter_bytes}, kBufferAlignment, kMarkerByte),
        args_{.workspace = workspace_.data(), .counters = counters_.data(), .stream = stream} {
    workspace_.fill(kNanByte);
    counters_.fill(0);
    // A kernel that reads past an input meets NaN.
    for (const Tensor& input : inputs) {
      inputs_.emplace_back(backend, stream, input.dtype, input.shape, kOperandAlignment, kNanByte)
          .write(input);
    }
    size_t next = 0;
    for (const Operand& input : problem.inputs) {
      args_.inputs.push_back(input.present ? inputs_[next++].data() : nullptr);
    }
    for (const Operand& output : problem.outputs) {
      if (output.present) {
        outputs_.emplace_back(backend, stream, output.dtype, output.shape, kOperandAlignment,
                              kMarkerByte);
      }
      args_.outputs.push_back(output.present ? outputs_.back().data() : nullptr);
    }
  }

  std::vector<Tensor> launch(const KernelEntry& kernel, std::vector<const void*> weights,
                             void* state) {
    for (const GuardedArray& output : outputs_) {
      output.fill(is_float(output.dtype()) ? kNanByte : kMarkerByte);
    }
    args_.weights = std::move(weights);
    args_.state = state;
    backend_.run(backend_.find_launch(kernel.name), plan_, args_);
    std::vector<Tensor> results(outputs_.size());
    std::ranges::transform(outputs_, results.begin(), &GuardedArray::read);
    require(GuardedArray::holds_only(counters_.read(), 0), "it left its counters above zero");
    return results;
  }

  void check_memory(std::span<const Tensor> inputs) const {
    require(workspace_.guards_intact(), "it wrote outside its workspace");
    require(counters_.guards_intact(), "it wrote outside its counters");
    require(std::ranges::all_of(outputs_, &GuardedArray::guards_intact),
            "it wrote outside an output");
    require(std::ranges::equal(inputs_, inputs, same_bits, &GuardedArray::read),
            "it changed an input");
  }

 private:
  Backend& backend_;
  const Plan& plan_;
  std::vector<GuardedArray> inputs_;
  std::vector<GuardedArray> outputs_;
  GuardedArray workspace_;
  GuardedArray counters_;
  LaunchArgs args_;
};

// A case on one back end. Each weight is packed once per layout, and each reference worked out once
// per mode.
class CaseRun {
 public:
  CaseRun(const Case& test, Backend& backend, std::span<const KernelEntry> kernels)
      : test_(test),
        backend_(backend),
        kernels_(kernels),
        stream_(backend.make_stream()),
        interpreter_(test.graph, test.weights, test.state_units) {
    for (const Step& step : test.steps) inputs_.push_back(make_inputs(test, step, inputs_.size()));
  }

  void set_mode(ActivationMode mode) {
    mode_ = mode;
    interpreter_.round_activations = [this](size_t slot, std::span<float> row) {
      const Weight& weight = test_.graph.weights[test_.node().weights[slot]];
      if (mode_ == ActivationMode::int8 && takes_int8(weight)) round_to_int8(row);
      const std::optional<Format> narrow = narrow_format(weight, backend_.device());
      if (mode_ == ActivationMode::fp8 && narrow) round_to_narrow(*narrow, row);
    };
    expected_.clear();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      expected_.push_back(interpreter_.run(test_.steps[i].sizes, inputs_[i]));
    }
    if (mode == ActivationMode::full) unquantized_ = expected_;
  }

  // With state, the steps that the kernel rejects run on the cheapest other kernel, as they would
  // in a model, so that it meets the state that they leave.
  std::string check(const KernelEntry& kernel) {
    const auto problem_at = [&](const Step& step) {
      return problem_for(test_, step, backend_.device(), mode_);
    };
    const auto accepts = [&](const Step& step) {
      return std::holds_alternative<Plan>(kernel.plan(problem_at(step)));
    };
    if (std::ranges::none_of(test_.steps, accepts)) return {};

    const GuardedArray state(backend_, stream_.get(), DType::u8,
                             {test_.state_units, state_need(test_.node()).unit_bytes},
                             kBufferAlignment, kMarkerByte);
    state.fill(kNanByte);
    for (size_t i = 0; i < test_.steps.size(); ++i) {
      const bool own = accepts(test_.steps[i]);
      const Problem problem = problem_at(test_.steps[i]);
      if ((!own && test_.state_units == 0) || problem.outputs[0].count() == 0) continue;
      const Choice choice = select_kernel(problem, kernels_, {.forced = own ? kernel.name : ""});
      try {
        run_step(i, problem, choice, state);
      } catch (const Error& error) {
        return text("{}: {}\n  case: {}\n  step {}, sizes {}, activations {}\n  plan: {}",
                    choice.kernel->name, error.what(), test_.name, i,
                    to_string(test_.steps[i].sizes), to_string(mode_), choice.plan.summary);
      }
    }
    return {};
  }

 private:
  bool chains_fp8_products(const Choice& choice) const {
    return mode_ == ActivationMode::fp8 && choice.kernel->name.starts_with("cuda.moe.wgmma") &&
           narrow_format(test_.graph.weights[test_.node().weights[MoeOp::kUp]],
                         backend_.device()) == Format::fp8;
  }

  void run_step(size_t step, const Problem& problem, const Choice& choice,
                const GuardedArray& state) {
    const std::vector<const void*> weights = weights_for(problem, choice.plan);
    Launcher launcher(backend_, stream_.get(), problem, choice.plan, inputs_[step]);
    // A second run rewrites pages with what they hold, but would move a slot further on.
    const bool has_slots = state_need(test_.node()).kind == StateKind::fixed;
    const Tensor slots_before = has_slots ? state.read() : Tensor{};
    const std::vector<Tensor> outputs = launcher.launch(*choice.kernel, weights, state.data());
    launcher.check_memory(inputs_[step]);
    require(state.guards_intact(), "it wrote outside its state");
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::string fault = test_.judge ? test_.judge(inputs_[step], outputs[i])
                                      : compare(test_, outputs[i], expected_[step][i]);
      if (!fault.empty() && chains_fp8_products(choice)) {
        fault = compare_distances(outputs[i], expected_[step][i], unquantized_[step][i]);
      }
      require(fault.empty(), "output {}: {}", i, fault);
    }
    if (has_slots) state.write(slots_before);
    require(std::ranges::equal(outputs, launcher.launch(*choice.kernel, weights, state.data()),
                               same_bits),
            "a second run gave other bits");
  }

  std::vector<const void*> weights_for(const Problem& problem, const Plan& plan) {
    std::vector<const void*> addresses(problem.weights.size());
    for (const WeightUse& use : weight_uses(problem, plan)) {
      auto known = std::ranges::find(loaded_, use, &Loaded::use);
      if (known == loaded_.end()) {
        const std::array packed{packed_weight(test_.graph, test_.node(), use)};
        known = loaded_.insert(
            known, {use, load_weights(test_.graph.weights, packed, test_.weights, backend_)});
      }
      addresses[use.slot] = known->weight.addresses[0];
    }
    return addresses;
  }

  struct Loaded {
    WeightUse use;
    LoadedWeights weight;
  };

  const Case& test_;
  Backend& backend_;
  std::span<const KernelEntry> kernels_;
  std::shared_ptr<void> stream_;
  Interpreter interpreter_;
  ActivationMode mode_ = ActivationMode::full;
  std::vector<std::vector<Tensor>> inputs_;
  std::vector<std::vector<Tensor>> expected_;
  std::vector<std::vector<Tensor>> unquantized_;
  std::vector<Loaded> loaded_;
};

}  // namespace

std::vector<ActivationMode> modes_for(const Case& test, const Device& device) {
  const bool multiplies = test.node().is<LinearOp>() || test.node().is<MoeOp>();
  // Some processors also round to bf16 in this mode, which must stay within the same bounds.
  const bool takes_bf16 = (multiplies || test.node().is<AttentionOp>()) &&
                          (device.instruction_sets & cpu::kFastBf16Dots) != 0;
  if (device.kind == DeviceKind::cpu &&
      (takes_bf16 || (multiplies && std::ranges::any_of(test.graph.weights, takes_int8)))) {
    return {ActivationMode::full, ActivationMode::int8};
  }
  const auto has_narrow = [&](const Weight& weight) {
    return narrow_format(weight, device).has_value();
  };
  if (device.kind == DeviceKind::cuda && multiplies &&
      std::ranges::any_of(test.graph.weights, has_narrow)) {
    return {ActivationMode::full, ActivationMode::fp8};
  }
  return {ActivationMode::full};
}

Problem problem_for(const Case& test, const Step& step, const Device& device, ActivationMode mode) {
  return make_problem(test.graph, test.node(), step.sizes, device, mode);
}

std::vector<std::string> run_case(const Case& test, Backend& backend,
                                  std::span<const KernelEntry> kernels) {
  std::vector<std::string> failures;
  CaseRun run(test, backend, kernels);
  for (const ActivationMode mode : modes_for(test, backend.device())) {
    run.set_mode(mode);
    for (const KernelEntry& kernel : kernels) {
      if (kernel.op != test.node().op) continue;
      if (std::string failure = run.check(kernel); !failure.empty()) failures.push_back(failure);
    }
  }
  return failures;
}

}  // namespace nybble::test
