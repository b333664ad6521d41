#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/functions.h"
#include "nybble/kernels.h"
#include "nybble/options.h"
#include "nybble/parameter.h"
#include "nybble/report.h"
#include "nybble/tensor.h"

namespace nybble {

// The length of an axis: a number, a symbol from ProgramBuilder::symbol, or a product of those.
struct NYBBLE_API Size {
  int64_t factor = 1;
  std::vector<int32_t> symbols;

  Size(int64_t number = 1) : factor(number) {}  // NOLINT(google-explicit-constructor)
  bool operator==(const Size&) const = default;
};

NYBBLE_API Size operator*(const Size& a, const Size& b);

// A value in the graph that a ProgramBuilder is making.
struct Expr {
  int32_t id = -1;
};

// An operand of ProgramBuilder::elementwise: a value or a number.
using Term = std::variant<Expr, float>;

// How activations are rounded before a product, as by ProgramBuilder::quantize. fp32 leaves them.
struct Rounding {
  Format format = Format::fp32;
  float amax = 0;
};

// f(x up^T + bias), or with a gate, f(x gate^T + gate_bias) * (x up^T + bias).
struct LinearParameters {
  Parameter up;  // [N, K]
  Parameter bias;
  Parameter gate;
  Parameter gate_bias;
  Activation activation = Activation::none;
  Rounding round_input;
};

struct MoeParameters {
  Parameter up;         // [E, I, H]
  Parameter down;       // [E, H, I]
  Parameter gate;       // [E, I, H], or absent for experts without a gate.
  Parameter up_bias;    // [E, I]
  Parameter down_bias;  // [E, H]
  Parameter gate_bias;  // [E, I]
  Activation activation = Activation::silu;
  Routing routing = Routing::softmax_of_chosen;
  int top_k = 1;

  Parameter choice_bias;  // [E], added to the scores for the choice alone.
  // The experts form equal groups, ranked by the sum of their best `scores_per_group` (1 or 2).
  // A token chooses within the best `top_groups`.
  int groups = 1;
  int top_groups = 1;
  int scores_per_group = 2;
  float scale = 1;            // Multiplies the chosen experts' weights.
  bool weigh_inputs = false;  // The weights multiply the experts' inputs, not their outputs.
  Rounding round_input;
  Rounding round_inner;  // The input of `down`.

  // An expert that every token takes, unweighed, unrounded and with the same activation.
  Parameter shared_up;  // [S, H]
  Parameter shared_down;
  Parameter shared_gate;
};

struct AttentionParameters {
  std::optional<float> scale;  // Of the scores; 1 / sqrt(D) if absent.
  bool causal = false;         // Query t sees the keys up to t.
  std::optional<Expr> mask;    // Added to the scores [B, H, T, S], to which it broadcasts.
  // [n + 1], rising from 0 to T: the rows between two neighbours see only each other.
  std::optional<Expr> bounds;
};

// One entry for each spatial axis. An empty list stands for 1, or for no padding.
struct Window {
  Shape size;
  Shape stride;
  Shape padding;
  Shape dilation;
};

struct ProgramOptions {
  ActivationMode activations = ActivationMode::automatic;
  int threads = 0;  // On the CPU; 0 takes as many as the process may use.
  KernelOptions kernels;
  std::optional<Format> quantize;  // For the float matrices of `linear` and `convolve`.
};

struct Timing {
  std::vector<double> seconds;  // Of each replay.
  std::vector<Tensor> outputs;  // Of the last replay, on the inputs' device.
};

// An input or an output of a program.
struct Port {
  std::string name;
  DType dtype = DType::f32;
  std::vector<std::string> shape;  // Such as "577", "frames" and "4*rows".
};

class ProgramState;

// A compiled graph. It runs on the device that holds its inputs, and packs its weights for that
// device on first use. Copies share all that; any thread may call it.
class NYBBLE_API Program {
 public:
  // On a GPU this only queues work on `stream`, a cudaStream_t. The results are new arrays.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, void* stream = nullptr) const;

  // Records one run, replays it once to warm up, then times each of `replays` more.
  Timing time(const std::vector<Tensor>& inputs, int replays) const;

  // The plan for inputs of these shapes, without reading a weight. `target` is a device as Context
  // names them, or a card that need not be present ("h100", "sm_80").
  ProgramReport explain(const std::vector<Shape>& inputs, std::string_view target = "auto") const;

  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;

  // Writes one safetensors file that suits every device, whole or not at all. `notes` is any UTF-8
  // text, for the caller's own use.
  void save(const std::string& path, const std::string& notes = {}) const;
  // With `activations` at automatic, the saved program's mode holds.
  static Program load(const std::string& path, const ProgramOptions& options = {});
  const std::string& notes() const;  // Of the file that it was loaded from.

 private:
  friend class ProgramBuilder;
  explicit Program(std::shared_ptr<ProgramState> state);

  std::shared_ptr<ProgramState> state_;
};

// Makes a Program, op by op. Values have any rank, and each call checks its shapes at once. Write
// the plain form: compiling fuses it, removes the copies that it can, and chooses the precision.
// An axis below 0 counts from the end. Arithmetic and layout ops take integers as f32, which is
// exact up to 2^24.
class NYBBLE_API ProgramBuilder {
 public:
  ProgramBuilder();
  ProgramBuilder(const ProgramBuilder&) = delete;
  ProgramBuilder& operator=(const ProgramBuilder&) = delete;
  ~ProgramBuilder();

  // A size that each run takes from the shapes of its inputs.
  Size symbol(const std::string& name, int64_t most = std::numeric_limits<int64_t>::max());
  Size sum(const std::vector<Size>& terms);  // A term may be negative.
  Expr input(const std::string& name, DType dtype, const std::vector<Size>& shape);
  void output(Expr x, const std::string& name = {});
  Expr constant(const Tensor& values);  // A copy of an array of any type, as f32.
  // Names the ops and weights that follow, for reports and errors: "blocks.3.mlp.fc1".
  void set_scope(const std::string& scope);

  std::vector<Size> shape(Expr x) const;
  DType dtype(Expr x) const;

  Expr linear(Expr x, const LinearParameters& parameters);
  // x [B, C, ...] -> [B, N, ...], with the filters flattened to [N, C * the window's sizes].
  Expr convolve(Expr x, const LinearParameters& parameters, const Window& window);
  Expr matmul(Expr a, Expr b);  // [..., M, K] by [..., K, N]; the leading axes broadcast.
  // Queries [B, H, T, D] and keys and values [B, a divisor of H, S, D] -> [B, H, T, D].
  Expr attention(Expr queries, Expr keys, Expr values, const AttentionParameters& parameters = {});
  Expr moe(Expr x, Expr router_logits, const MoeParameters& parameters);
  Expr embedding(Expr ids, const Parameter& table, DType dtype = DType::f32);
  Expr rms_norm(Expr x, const Parameter& gain = {}, float epsilon = 1e-6F);
  Expr layer_norm(Expr x, const Parameter& gain = {}, const Parameter& bias = {},
                  float epsilon = 1e-5F);
  Expr activate(Expr x, Activation activation);
  Expr activate(Expr gate, Expr up, Activation activation);
  // The operands broadcast as in NumPy, and at least one is a value.
  Expr elementwise(Function function, const std::vector<Term>& operands);
  Expr add(Expr a, Expr b) { return elementwise(Function::add, {a, b}); }
  Expr multiply(Expr a, Expr b) { return elementwise(Function::multiply, {a, b}); }
  // The axis stays, with a size of 1 if the reduction gives one value.
  Expr reduce(Expr x, Reduction reduction, int axis = -1);
  // Rounds x to `format` and back, in blocks along the last axis. `amax` is the calibrated largest
  // magnitude; with 0, each row takes its own.
  Expr quantize(Expr x, Format format, float amax = 0);
  Expr cast(Expr x, DType dtype);
  Expr reshape(Expr x, const std::vector<Size>& shape);  // One size may be -1.
  Expr permute(Expr x, const std::vector<int>& axes);
  Expr expand(Expr x, const std::vector<Size>& shape);
  Expr slice(Expr x, int axis, const Size& first, const Size& count, int64_t step = 1);
  Expr concat(const std::vector<Expr>& parts, int axis = -1);
  // The axis gives way to the axes of `indices`. An index outside it gives zeros.
  Expr take(Expr x, Expr indices, int axis = 0);

  Program compile(const ProgramOptions& options = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble
