#include "nybble/layers.h"

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "api/devices.h"
#include "core/error.h"
#include "core/log.h"

namespace nybble {
namespace {

constexpr std::array kFloatTypes{DType::f32, DType::f16, DType::bf16};

Program make_cast(DType from, DType to, const ProgramOptions& options) {
  ProgramBuilder builder;
  builder.output(builder.cast(builder.input("x", from, {builder.symbol("count")}), to));
  return builder.compile({.threads = options.threads, .kernels = {.log = options.kernels.log}});
}

// A view of x as a matrix whose rows run along its last axis.
Tensor as_rows(const Tensor& x, const char* name, int64_t columns) {
  require(is_float(x.dtype), "{}: expected float32, bfloat16 or float16, found {}", name,
          to_string(x.dtype));
  if (x.shape.empty() || x.shape.back() != columns) {
    fail("{}: expected shape [..., {}], found {}", name, columns, to_string(x.shape));
  }
  Tensor rows = x.contiguous();
  rows.shape = {x.count() / columns, columns};
  rows.strides.clear();
  return rows;
}

DType compute_dtype(DeviceKind kind) { return Device{.kind = kind}.compute_dtype(); }

}  // namespace

// A layer as one program for each kind of device, in the type that the device computes in. Other
// types are converted on the way in and out, so they all use one packed copy of the weights.
class LayerPrograms {
 public:
  using Layer = std::function<Expr(ProgramBuilder& builder, Expr x, const Size& tokens)>;

  // With `experts`, the layer declares the router's logits as a second input.
  LayerPrograms(const Parameter& first_weight, int64_t experts, const Layer& layer,
                const ProgramOptions& options)
      : columns_(first_weight ? first_weight.shape().back() : 0),
        experts_(experts),
        threads_(options.threads) {
    for (const DeviceKind kind : {DeviceKind::cpu, DeviceKind::cuda}) {
      std::optional<Silence> repeated;
      if (!layers_.empty()) repeated.emplace();
      ProgramBuilder builder;
      const Size tokens = builder.symbol("tokens");
      const Expr x = builder.input("x", compute_dtype(kind), {tokens, columns_});
      builder.output(layer(builder, x, tokens));
      layers_.emplace(kind, builder.compile(options));
    }
    for (const DType from : kFloatTypes) {
      for (const DType to : kFloatTypes) {
        if (from != to) casts_.emplace(std::pair(from, to), make_cast(from, to, options));
      }
    }
  }

  Tensor run(const Tensor& x, const Tensor* router_logits, void* stream) const {
    std::vector inputs{convert(as_rows(x, "x", columns_), compute_dtype(x.device), stream)};
    Shape shape = x.shape;
    if (router_logits != nullptr) {
      shape.back() = experts_;
      if (router_logits->shape != shape) {
        fail("router_logits: expected shape {}, found {}", to_string(shape),
             to_string(router_logits->shape));
      }
      inputs.push_back(
          convert(as_rows(*router_logits, "router_logits", experts_), DType::f32, stream));
    }
    Tensor y = convert(layers_.at(x.device).run(inputs, stream).front(), x.dtype, stream);
    shape.back() = y.shape.back();
    y.shape = std::move(shape);
    return y;
  }

  ProgramReport explain(int64_t tokens, std::string_view target) const {
    std::vector<Shape> shapes{{tokens, columns_}};
    if (experts_ != 0) shapes.push_back({tokens, experts_});
    return layers_.at(describe_device(target, threads_).kind).explain(shapes, target);
  }

 private:
  Tensor convert(Tensor x, DType dtype, void* stream) const {
    if (x.dtype == dtype) return x;
    Shape shape = std::exchange(x.shape, {x.count()});
    Tensor converted = casts_.at({x.dtype, dtype}).run({x}, stream).front();
    converted.shape = std::move(shape);
    return converted;
  }

  int64_t columns_;
  int64_t experts_;
  int threads_;
  std::map<DeviceKind, Program> layers_;
  std::map<std::pair<DType, DType>, Program> casts_;
};

Linear::Linear(const Parameter& weight, const Parameter& bias, const ProgramOptions& options)
    : Linear(LinearParameters{.up = weight, .bias = bias}, options) {}

Linear::Linear(const LinearParameters& parameters, const ProgramOptions& options) {
  const auto layer = [&](ProgramBuilder& builder, Expr x, const Size& /*tokens*/) {
    return builder.linear(x, parameters);
  };
  programs_ = std::make_shared<LayerPrograms>(parameters.up, 0, layer, options);
}

Tensor Linear::operator()(const Tensor& x, void* stream) const {
  return programs_->run(x, nullptr, stream);
}

ProgramReport Linear::explain(int64_t tokens, std::string_view target) const {
  return programs_->explain(tokens, target);
}

MoE::MoE(const MoeParameters& parameters, const ProgramOptions& options) {
  const int64_t experts = parameters.up ? parameters.up.shape().front() : 0;
  const auto layer = [&](ProgramBuilder& builder, Expr x, const Size& tokens) {
    const Expr logits = builder.input("router_logits", DType::f32, {tokens, experts});
    return builder.moe(x, logits, parameters);
  };
  programs_ = std::make_shared<LayerPrograms>(parameters.up, experts, layer, options);
}

Tensor MoE::operator()(const Tensor& x, const Tensor& router_logits, void* stream) const {
  return programs_->run(x, &router_logits, stream);
}

ProgramReport MoE::explain(int64_t tokens, std::string_view target) const {
  return programs_->explain(tokens, target);
}

Activation parse_activation(std::string_view name, bool has_gate) {
  struct Named {
    std::string_view name;
    Activation activation;
    bool needs_gate = false;
  };
  constexpr std::array kActivations{
      Named{"swiglu", Activation::silu, true},
      Named{"geglu", Activation::gelu, true},
      Named{"geglu_tanh", Activation::gelu_tanh, true},
      Named{"clamped_swiglu", Activation::clamped_swiglu, true},
      Named{"silu", Activation::silu},
      Named{"gelu", Activation::gelu},
      Named{"gelu_tanh", Activation::gelu_tanh},
      Named{"relu", Activation::relu},
      Named{"relu2", Activation::relu2},
      Named{"none", Activation::none},
  };
  std::string known;
  for (const Named& entry : kActivations) {
    if (entry.name == name) {
      require(has_gate || !entry.needs_gate, "activation: {} needs a gate, found none", name);
      return entry.activation;
    }
    known.append(known.empty() ? "" : ", ").append(entry.name);
  }
  fail("activation: expected one of {}, found '{}'", known, name);
}

Routing parse_routing(std::string_view name) {
  if (name == "softmax_of_chosen") return Routing::softmax_of_chosen;
  if (name == "softmax_of_all") return Routing::softmax_of_all;
  if (name == "sigmoid") return Routing::sigmoid;
  if (name == "sigmoid_renormalized") return Routing::sigmoid_renormalized;
  fail(
      "routing: expected softmax_of_chosen, softmax_of_all, sigmoid or sigmoid_renormalized, found "
      "'{}'",
      name);
}

}  // namespace nybble
