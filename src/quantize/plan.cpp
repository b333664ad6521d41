#include "quantize/plan.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "checkpoint/dialect.h"
#include "checkpoint/module_patterns.h"
#include "core/error.h"
#include "core/log.h"

namespace nybble::quantizer {
namespace {

constexpr const char* kHead = "lm_head";  // Tied to the embedding, it has no tensor.

struct Projection {
  const char* name;
  MoeOp::WeightSlot weight;
  MoeOp::WeightSlot bias;
};
constexpr std::array kProjections{Projection{"gate_proj", MoeOp::kGate, MoeOp::kGateBias},
                                  Projection{"up_proj", MoeOp::kUp, MoeOp::kUpBias},
                                  Projection{"down_proj", MoeOp::kDown, MoeOp::kDownBias}};

// "mlp.experts", from the name of an expert's tensor or of their stack.
std::string experts_module_of(const std::string& name) {
  const size_t found = name.rfind(".experts.");
  const std::string module = module_of(name);
  return text("{}.experts",
              found == std::string::npos ? parent_of(module) : module.substr(0, found));
}

class Planner {
 public:
  Planner(const SequenceGraph& model, const TensorMap& tensors, const QuantizeOptions& options,
          const DialectWriter& dialect)
      : model_(model),
        graph_(model.graph),
        tensors_(tensors),
        options_(options),
        dialect_(dialect),
        excluded_(Json::parse(Json::quote(options.exclude), "exclude")) {}

  Plan make() && {
    for (size_t index = 0; index < graph_.nodes.size(); ++index) add_node(index);
    std::erase_if(plan_.jobs, [](const Job& job) { return job.ups[0].empty(); });
    std::set<std::string> modules;
    for (const auto& [name, tensor] : tensors_) {
      if (replaced_.contains(name)) continue;
      const auto reason = reasons_.find(name);
      const bool is_matrix = tensor.shape.size() > 1 && !name.ends_with("bias");
      plan_.kept[name] = !is_matrix                 ? kVectorsReason
                         : reason == reasons_.end() ? "not used by the text model"
                                                    : reason->second;
      if (!is_matrix) continue;
      const bool is_stack = tensor.shape.size() == 3 && !name.ends_with(".weight");
      modules.emplace(is_stack ? parent_of(name) : module_of(name));
    }
    modules.insert(kHead);
    plan_.unquantized_modules.assign(modules.begin(), modules.end());
    check_exclusions();
    require(!plan_.jobs.empty(), "nothing to quantize: {}",
            options_.only_experts && model_.model.experts == 0
                ? "this model has no experts"
                : "every layer is excluded or has an unfit width");
    return std::move(plan_);
  }

 private:
  void add_node(size_t index) {
    const Node& node = graph_.nodes[index];
    if (node.is<AttentionOp>() && !node.as<AttentionOp>().keys_are_values) attention_ = index;
    if (!node.weights.empty() && model_.quantizable.contains(node.weights[0])) {
      if (node.is<MoeOp>()) add_experts(index);
      if (node.is<LinearOp>()) add_linear(index);
    }
    const char* reason = node.is<LinearOp>() ? "routers and gates" : "not a plain linear layer";
    if (node.op == "embedding") reason = "embedding";
    if (node.outputs[0] == model_.model.logits) reason = "output head";
    for (const WeightId id : node.weights) {
      if (id != kAbsent) reasons_.emplace(graph_.weights[id].slices[0].matrix.name, reason);
    }
  }

  // Empty if nothing stands in the way.
  std::string reason_to_keep(const MatrixRef& matrix) const {
    if (excluded_.matches_or_parent(module_of(matrix.name))) return "excluded";
    const int64_t group = dialect_.scheme.tile_columns;
    const bool fits =
        group == kWholeAxis || dialect_.scheme.tile_rows > 1 || matrix.columns % group == 0;
    return fits ? "" : text("its width is no multiple of {}", group);
  }

  void add_linear(size_t index) {
    const Node& node = graph_.nodes[index];
    const MatrixRef& matrix = graph_.weights[node.weights[LinearOp::kUp]].slices[0].matrix;
    if (reasons_.contains(matrix.name)) return;  // Another node has some of its rows.
    const std::string parent(parent_of(module_of(matrix.name)));
    // The first linear layer after attention is its output projection.
    if (attention_ && tensors_.contains(parent + ".k_proj.weight"))
      plan_.attention_modules[*attention_] = parent;
    attention_.reset();

    const auto [fused, is_first] =
        jobs_.try_emplace({node.inputs[LinearOp::kX], parent}, plan_.jobs.size());
    if (is_first) plan_.jobs.push_back({.node = index, .ups = {FusedGroup()}});
    FusedGroup& group = plan_.jobs[fused->second].ups[0];
    const std::string reason =
        options_.only_experts ? "not a routed expert" : reason_to_keep(matrix);
    if (!is_first && reason.empty() == group.empty() && !std::exchange(warned_, true)) {
      warn(
          text("{} is quantized only in part; nybble runs that, but vLLM and TensorRT-LLM need "
               "fused layers such as q, k and v to be alike",
               parent));
    }
    reasons_[matrix.name] = reason;
    if (!reason.empty()) return;
    replaced_.insert(matrix.name);
    group.push_back({whole_weight(*model_.model.weights, matrix), matrix});
  }

  // One kernel runs all of a layer's experts, so they are quantized together or not at all.
  void add_experts(size_t index) {
    const Node& node = graph_.nodes[index];
    const Weight& up = graph_.weights[node.weights[MoeOp::kUp]];
    const int64_t experts = up.matrices;
    Job job{index, std::vector<FusedGroup>(experts), std::vector<FusedGroup>(experts),
            experts_module_of(up.slices[0].matrix.name)};
    std::vector<Bias> biases;
    std::set<std::string> sources;
    std::string reason = excluded_.matches_or_parent(job.experts_module) ? "excluded" : "";
    for (const Projection& projection : kProjections) {
      if (node.weights[projection.weight] == kAbsent) continue;
      for (int64_t expert = 0; expert < experts; ++expert) {
        Part part = part_of(node, projection, job.experts_module, expert);
        const MatrixRef& stored = part.source.slices[0].matrix;
        sources.insert(stored.name);
        unstacked_.insert(module_of(part.target.name));
        if (reason.empty()) reason = reason_to_keep(stored);
        if (reason.empty()) reason = reason_to_keep(part.target);
        if (part.target != stored && node.weights[projection.bias] != kAbsent) {
          const Weight bias =
              weight_of_expert(graph_.weights[node.weights[projection.bias]], expert, experts);
          sources.insert(bias.name);
          biases.push_back({{module_of(part.target.name) + ".bias",
                             tensors_.at(bias.name).dtype,
                             {part.target.rows}},
                            bias});
        }
        FusedGroup& group = (projection.weight == MoeOp::kDown ? job.downs : job.ups)[expert];
        if (group.empty() || group[0].target != part.target) group.push_back(std::move(part));
      }
    }
    for (const std::string& name : sources) reasons_[name] = reason;
    if (!reason.empty()) return;
    replaced_.merge(sources);
    plan_.biases.insert(plan_.biases.end(), biases.begin(), biases.end());
    plan_.jobs.push_back(std::move(job));
  }

  Part part_of(const Node& node, const Projection& projection, const std::string& module,
               int64_t expert) const {
    const Weight& stack = graph_.weights[node.weights[projection.weight]];
    const Weight own = weight_of_expert(stack, expert, stack.matrices);
    const MatrixRef& stored = own.slices[0].matrix;
    if (stored.transposed && dialect_.keeps_transposed_stacks) {
      return {weight_of_expert(whole_weight(*model_.model.weights, stored), expert, stack.matrices),
              stored, expert};
    }
    return {own,
            {text("{}.{}.{}.weight", module, expert, projection.name), 1, own.rows, own.columns}};
  }

  void check_exclusions() const {
    std::set<std::string> modules = unstacked_;
    modules.insert(kHead);
    for (const auto& [name, tensor] : tensors_) modules.insert(module_of(name));
    for (const std::string& pattern : options_.exclude) {
      const ModulePatterns one(Json::parse(Json::quote(pattern), "exclude"));
      const auto matches = [&](const std::string& module) { return one.matches_or_parent(module); };
      require(
          std::ranges::any_of(modules, matches),
          "exclude: '{}' matches no module; it must match a whole name, such as {}, or a parent's",
          pattern, module_of(graph_.weights[*model_.quantizable.begin()].name));
    }
  }

  const SequenceGraph& model_;
  const Graph& graph_;
  const TensorMap& tensors_;
  const QuantizeOptions& options_;
  const DialectWriter& dialect_;
  ModulePatterns excluded_;

  Plan plan_;
  std::map<std::pair<ValueId, std::string>, size_t> jobs_;  // By input and parent module.
  std::map<std::string, std::string> reasons_;              // For each tensor met so far.
  std::set<std::string> replaced_;
  std::set<std::string> unstacked_;
  std::optional<size_t> attention_;
  bool warned_ = false;
};

}  // namespace

Plan make_plan(const SequenceGraph& model, const TensorMap& tensors, const QuantizeOptions& options,
               const DialectWriter& dialect) {
  return Planner(model, tensors, options, dialect).make();
}

int32_t fitting_int4_group(const SequenceGraph& model) {
  int32_t group = encoding_of(Format::int4).group;
  for (const WeightId id : model.quantizable) {
    while (group > 32 && model.graph.weights[id].columns % group != 0) group /= 2;
  }
  return group;
}

Weight weight_of_expert(const Weight& stack, int64_t expert, int64_t experts) {
  const bool has_own_slice = std::ssize(stack.slices) == experts;
  WeightSlice slice = stack.slices[has_own_slice ? expert : 0];
  if (!has_own_slice) {
    slice.rows /= experts;
    slice.first_row += expert * slice.rows;
  }
  return {slice.matrix.name, 1, slice.rows, stack.columns, stack.format, stack.encoding, {slice}};
}

}  // namespace nybble::quantizer
