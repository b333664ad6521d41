#include "quantize/quantizer.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/parallel.h"
#include "quantize/experts.h"
#include "quantize/output.h"

namespace nybble::quantizer {
namespace {

std::string choose_method(const QuantizeOptions& options) {
  const std::string& method = options.method;
  const bool calibrated = !options.calibration.empty();
  require(calibrated || method != "gptq", "method: gptq needs calibration text");
  require(calibrated || !options.fp8_kv_cache, "kv_cache_dtype: fp8 needs calibration text");
  if (method == "auto") return calibrated ? "gptq" : "search";
  require(method == "max" || method == "search" || method == "gptq",
          "method: expected auto, max, search or gptq, found '{}'", method);
  return method;
}

Scheme wanted_scheme(const QuantizeOptions& options, const SequenceGraph& model) {
  const Format format = options.format;
  Scheme scheme{.format = format};
  if (format == Format::fp8_block) scheme.tile_rows = kTileRows;
  if (format == Format::int4) {
    scheme.tile_columns = fitting_int4_group(model);
  } else if (!options.calibration.empty() && !options.weight_only) {
    scheme.input = format;
    scheme.static_input = describe(format).scope == ScaleScope::tensor;
  }
  return scheme;
}

// ModelOpt's for the schemes that both vLLM and TensorRT-LLM read in it.
std::string choose_dialect(const std::string& name, const Scheme& scheme) {
  const bool suits_modelopt = scheme.format == Format::nvfp4 || scheme.static_input;
  if (name == "auto") return suits_modelopt ? "modelopt" : "compressed-tensors";
  require(name == "modelopt" || name == "compressed-tensors",
          "dialect: expected auto, modelopt or compressed-tensors, found '{}'", name);
  return name;
}

int64_t element_count(const Job& job) {
  int64_t count = 0;
  for (const auto* groups : {&job.ups, &job.downs}) {
    for (const FusedGroup& group : *groups) {
      for (const Part& part : group) count += part.source.rows * part.source.columns;
    }
  }
  return count;
}

// An expert's statistics take several times its own bytes. Those in work at once get as much memory
// as two layers in 16 bits, and half a gigabyte.
int experts_at_once(const Job& job, int threads) {
  const Weight& down = job.downs[0][0].source;
  const int64_t budget = 4 * element_count(job) + (int64_t{1} << 29);
  const int64_t fitting = budget / ExpertInputs::working_bytes(down.rows, down.columns);
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, threads));
}

// Goes through the model once, calibrating, quantizing and writing each stage in turn. Calibration
// sees the model as it is stored.
class Pass {
 public:
  Pass(const SequenceGraph& model, const Plan& plan, const MatrixEncoder& encoder,
       OutputTensors& output, bool compensate)
      : graph_(model.graph),
        plan_(plan),
        encoder_(encoder),
        output_(output),
        compensate_(compensate) {}

  // `runner` is null without calibration.
  void run(StageRunner* runner, const std::function<void(int64_t)>& advance) {
    const size_t last_attention =
        plan_.attention_modules.empty() ? 0 : plan_.attention_modules.rbegin()->first;
    auto next = plan_.jobs.begin();
    for (const Stage& stage : cut_into_stages(graph_)) {
      if (next == plan_.jobs.end() && stage.first_node > last_attention) break;
      std::vector<Work> work;
      for (; next != plan_.jobs.end() && next->node < stage.end_node; ++next)
        work.push_back({&*next});
      if (runner != nullptr) calibrate(*runner, stage, work, advance);
      for (Work& one : work) {
        if (one.job->downs.empty()) {
          quantize_linear(one);
        } else {
          quantize_experts(one);
        }
        advance(element_count(*one.job));
      }
    }
  }

  std::vector<std::string> unreached_experts;

 private:
  struct Work {
    const Job* job;
    InputStatistics input;
    std::optional<ExpertInputs> routed;
  };
  struct Cache {
    size_t node;
    float key_amax = 0;
    float value_amax = 0;
  };

  void calibrate(StageRunner& runner, const Stage& stage, std::vector<Work>& work,
                 const std::function<void(int64_t)>& advance) const {
    std::vector<ValueId> taps;
    for (Work& one : work) {
      const Node& node = graph_.nodes[one.job->node];
      taps.insert(taps.end(), node.inputs.begin(), node.inputs.end());
      if (node.is<MoeOp>()) one.routed.emplace(graph_, node, encoder_.reader);
    }
    std::vector<Cache> caches;
    for (size_t node = stage.first_node; node < stage.end_node; ++node) {
      if (!plan_.attention_modules.contains(node)) continue;
      caches.push_back({node});
      taps.push_back(graph_.nodes[node].inputs[AttentionOp::kQkv]);
    }

    runner.run(stage, taps, [&](std::vector<Matrix>& tapped) {
      for (size_t i = 0; i < taps.size(); ++i) {
        require(std::isfinite(tapped[i].amax()), "{}: calibration gave NaN or infinity here",
                graph_.values[taps[i]].name);
      }
      auto x = tapped.begin();
      for (Work& one : work) {
        if (one.routed)
          one.routed->add(std::move(x[0]), x[1]);
        else
          one.input.add(*x, compensate_, encoder_.threads);
        x += one.routed ? 2 : 1;
      }
      for (Cache& cache : caches) {
        const auto op = graph_.nodes[cache.node].as<AttentionOp>();
        const int64_t keys = int64_t{op.heads} * op.head_size;
        const int64_t width = int64_t{op.kv_heads} * op.head_size;
        cache.key_amax = std::max(cache.key_amax, x->amax(keys, width));
        cache.value_amax = std::max(cache.value_amax, x->amax(keys + width, width));
        ++x;
      }
      advance(0);
    });
    for (const Cache& cache : caches) {
      output_.write_kv_scale(cache.node, 'k', cache.key_amax);
      output_.write_kv_scale(cache.node, 'v', cache.value_amax);
    }
  }

  // For each part of each group. NVFP4's is shared by a group, and any format's by a stack.
  std::vector<std::vector<float>> tensor_maxima(const std::vector<FusedGroup>& groups) const {
    std::vector<std::vector<float>> maxima(groups.size());
    parallel_for(std::ssize(groups), encoder_.threads, [&](int64_t i) {
      for (const Part& part : groups[i]) maxima[i].push_back(encoder_.tensor_amax(part.source));
      if (encoder_.rule.format == Format::nvfp4)
        std::ranges::fill(maxima[i], std::ranges::max(maxima[i]));
    });
    if (groups[0][0].target.matrices > 1) std::ranges::fill(maxima, std::ranges::max(maxima));
    return maxima;
  }

  void quantize_group(const FusedGroup& group, const std::vector<float>& maxima,
                      InputStatistics input) const {
    std::optional<Compensator> compensator;
    if (compensate_ && input.amax > 0)
      compensator.emplace(encoder_.rule, std::move(input), encoder_.threads);
    for (size_t i = 0; i < group.size(); ++i) {
      output_.write(group[i], encoder_.encode(group[i].source, maxima[i],
                                              compensator ? &*compensator : nullptr));
    }
  }

  void quantize_linear(Work& work) const {
    output_.write_input_scales(work.job->ups, work.input.amax);
    quantize_group(work.job->ups[0], tensor_maxima(work.job->ups)[0], std::move(work.input));
  }

  // Engines round the inputs of all experts alike. So all get the layer's input scales, which also
  // covers those that no token reached.
  void quantize_experts(const Work& work) {
    const Job& job = *work.job;
    const auto experts = std::ssize(job.ups);
    const auto up_maxima = tensor_maxima(job.ups);
    const auto down_maxima = tensor_maxima(job.downs);
    std::vector<float> inner_maxima(experts);
    std::vector<int64_t> tokens(experts);
    const int threads = work.routed ? experts_at_once(job, encoder_.threads) : encoder_.threads;
    parallel_for(experts, threads, [&](int64_t expert) {
      std::pair<InputStatistics, InputStatistics> inputs;
      if (work.routed) inputs = work.routed->statistics(expert, compensate_);
      tokens[expert] = inputs.first.tokens;
      inner_maxima[expert] = inputs.second.amax;
      quantize_group(job.ups[expert], up_maxima[expert], std::move(inputs.first));
      quantize_group(job.downs[expert], down_maxima[expert], std::move(inputs.second));
    });
    if (!work.routed) return;
    output_.write_input_scales(job.ups, work.routed->amax());
    output_.write_input_scales(job.downs, std::ranges::max(inner_maxima));
    for (int64_t expert = 0; expert < experts; ++expert) {
      if (tokens[expert] == 0)
        unreached_experts.push_back(text("{}.{}", job.experts_module, expert));
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  const MatrixEncoder& encoder_;
  OutputTensors& output_;
  bool compensate_;
};

}  // namespace

QuantizeReport write_quantized(const std::string& folder, const std::string& output,
                               const QuantizeOptions& options, const Machine& machine) {
  require(is_quantized(encoding_of(options.format)),
          "format: expected a 4-bit or 8-bit format, found {}", to_string(options.format));
  QuantizeReport report{.method = choose_method(options)};
  const Checkpoint checkpoint = Checkpoint::open(folder);
  require(!checkpoint.is_quantized() && !checkpoint.kv_cache_format(),
          "{}: this model is already quantized; start from its 16-bit original", folder);
  const TensorMap tensors = read_shards(folder);
  const SequenceGraph model = build_sequence_graph(checkpoint);
  const DType dtype = dtype_of(model.graph.weights[*model.quantizable.begin()].encoding.element);

  const Scheme wanted = wanted_scheme(options, model);
  report.dialect = choose_dialect(options.dialect, wanted);
  const std::unique_ptr<DialectWriter> dialect = report.dialect == "modelopt"
                                                     ? modelopt_writer(wanted)
                                                     : compressed_tensors_writer(wanted, dtype);
  report.group = dialect->scheme.tile_columns;
  report.activations = dialect->scheme.input;
  Plan plan = make_plan(model, tensors, options, *dialect);
  if (!options.fp8_kv_cache) plan.attention_modules.clear();
  require(!options.fp8_kv_cache || !plan.attention_modules.empty(),
          "kv_cache_dtype: {} has no keys and values to store scales for",
          model.model.architecture);
  std::optional<StageRunner> runner;
  if (!options.calibration.empty()) runner.emplace(model, options.calibration, machine);

  int64_t done = 0;
  int64_t total = 0;
  for (const Job& job : plan.jobs) total += element_count(job);
  const auto advance = [&](int64_t elements) {
    if (options.progress)
      options.progress((done += elements) * size_of(dtype), total * size_of(dtype));
  };
  OutputFolder files(output, folder);
  OutputTensors written(files, tensors, plan, *dialect, options.shard_bytes);
  const WeightReader reader(model.model.weights);
  written.copy_kept(reader, [&] { advance(0); });
  const MatrixEncoder encoder{reader,
                              {.format = options.format,
                               .source = dtype,
                               .search = report.method != "max",
                               .group = dialect->scheme.encoding().group,
                               .stored = dialect->scale_dtype},
                              machine.threads};
  Pass pass(model, plan, encoder, written, report.method == "gptq");
  pass.run(runner ? &*runner : nullptr, advance);
  report.unreached_experts = std::move(pass.unreached_experts);

  written.finish(report);
  files.copy_companions(folder);
  dialect->write_configs(files, checkpoint.config(), plan.unquantized_modules,
                         options.fp8_kv_cache);
  files.commit();
  return report;
}

}  // namespace nybble::quantizer
