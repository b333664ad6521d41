#include "api/reports.h"

#include <algorithm>
#include <functional>
#include <string>

#include "api/devices.h"
#include "core/error.h"
#include "graph/ops/collectives.h"
#include "graph/ops/embedding.h"
#include "graph/ops/rms_norm.h"
#include "runtime/explain.h"
#include "runtime/state.h"

namespace nybble {
namespace {

// "nvfp4 [4096, 2048] -> [1, 4096]"
std::string problem_of(const ExplainedNode& node) {
  std::string problem;
  for (const ExplainedWeight& weight : node.weights) {
    const auto first = std::find_if(weight.shape.begin(), weight.shape.end() - 1,
                                    [](int64_t size) { return size != 1; });
    problem +=
        text("{} {} ", to_string(weight.format), to_string(Shape(first, weight.shape.end())));
  }
  return text("{}-> {}", problem, to_string(node.outputs.front()));
}

void count_weight(const ExplainedWeight& weight, std::vector<FormatReport>& formats) {
  const std::string name(to_string(weight.format));
  auto format = std::ranges::find(formats, name, &FormatReport::format);
  if (format == formats.end()) format = formats.insert(format, {.format = name});
  format->weights += 1;
  format->parameters += element_count(weight.shape);
  format->bytes += weight.bytes;
}

int64_t stored_bytes(const Graph& graph, const Node& node) {
  int64_t bytes = 0;
  for (const WeightId id : node.weights) {
    if (id == kAbsent) continue;
    const Weight& weight = graph.weights[id];
    bytes += weight.matrices * weight.rows * stored_row_bytes(weight.encoding, weight.columns);
  }
  return bytes;
}

// On a ring, a rank sends all parts but one of what is gathered, and twice that of what is summed.
void count_collective(const Graph& graph, const Node& node, ModelReport& report) {
  if (!node.is<AllReduceOp>() && !node.is<AllGatherOp>()) return;
  const ValueType& type = graph.values[node.outputs[0]].type;
  const int64_t rounds = node.is<AllReduceOp>() ? 2 : 1;
  report.collectives += 1;
  report.exchanged_bytes_per_token +=
      rounds * type.shape.back().factor * size_of(type.dtype) * (report.ranks - 1) / report.ranks;
}

// Whether a node is a quantize op, or has taken one in.
bool rounds_activations(const Node& node) {
  return node.is<QuantizeOp>() || node.as<OutputRounding>().rounds() ||
         (node.is<RmsNormOp>() && node.as<RmsNormOp>().input_format != Format::fp32);
}

}  // namespace

ProgramReport report_program(const CompiledGraph& compiled, const Sizes& sizes) {
  const Explanation explanation = explain(compiled, sizes);
  ProgramReport report{.device = info_of(explanation.device),
                       .activations = std::string(to_string(explanation.activations)),
                       .weight_bytes = explanation.weight_bytes,
                       .scratch_bytes = explanation.activation_bytes};
  if (std::ranges::any_of(compiled.graph().nodes, rounds_activations)) {
    report.activations = to_string(ActivationMode::checkpoint);
  }
  for (const ExplainedNode& node : explanation.nodes) {
    OpReport& op = report.ops.emplace_back(OpReport{.name = node.name,
                                                    .op = node.op,
                                                    .problem = problem_of(node),
                                                    .kernel = node.kernel,
                                                    .plan = node.summary,
                                                    .microseconds = node.microseconds});
    for (const RejectedKernel& other : node.rejected) {
      op.rejected.push_back({other.kernel, other.reason});
    }
    for (const ExplainedWeight& weight : node.weights) {
      if (!weight.shared) count_weight(weight, report.formats);
    }
  }
  std::ranges::stable_sort(report.formats, std::greater(), &FormatReport::bytes);
  return report;
}

ModelReport report_model(const engine::PlannedModel& planned, int64_t tokens) {
  const Graph& graph = planned.compiled.graph();
  ModelReport report{.architecture = planned.model.architecture,
                     .from_config = planned.is_random,
                     .tokens = tokens,
                     .step = report_program(planned.compiled, planned.sizes_of_step(tokens)),
                     .max_context = planned.capacity.context,
                     .kv_bytes_per_token = engine::page_bytes(graph) / kPageTokens,
                     .state_bytes_per_sequence = state_unit_bytes(graph).fixed,
                     .ranks = planned.ranks};
  for (const Node& node : graph.nodes) {
    int64_t bytes = stored_bytes(graph, node);
    if (node.is<EmbeddingOp>()) bytes /= planned.model.vocabulary;
    count_collective(graph, node, report);
    if (node.is<MoeOp>()) {
      report.bytes_per_expert += bytes / planned.model.experts;
      bytes = bytes / planned.model.experts * planned.model.experts_per_token;
    }
    report.weight_bytes_per_token += bytes;
  }
  return report;
}

int64_t stored_row_bytes(const Encoding& encoding, int64_t columns) {
  const Rows row{.encoding = encoding, .rows = 1, .columns = columns};
  const int64_t scale_bytes = encoding.scale == ScaleType::f32 ? 4 : 1;
  return row.row_bytes() + row.groups() * (scale_bytes + (encoding.zero_points ? 1 : 0));
}

}  // namespace nybble
