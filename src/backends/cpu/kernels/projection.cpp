#include "backends/cpu/kernels/projection.h"

#include <algorithm>

#include "backends/cpu/team.h"
#include "core/error.h"

namespace nybble::cpu {
namespace {

// A staging task is a few blocks of all of a tile's rows, which lie together.
constexpr int64_t kStageBlocks = 8;

void stage_tiles(const Cores& cores, const Projection& projection, std::span<const Tile> tiles,
                 const ProjectionArrays& arrays) {
  const PanelShape& panel = projection.panel;
  const int64_t rows = tiles.back().first_row + tiles.back().rows;
  const int64_t parts = ceil_div(panel.blocks, kStageBlocks);
  const int threads = threads_for(cores.threads, rows * panel.columns);
  const auto x = [&](int64_t row) {
    return arrays.x + (arrays.x_rows == nullptr ? row : arrays.x_rows[row]) * panel.columns;
  };
  parallel_for(threads, std::ssize(tiles) * parts, [&](int64_t task) {
    const Tile& tile = tiles[task / parts];
    const int64_t first_block = task % parts * kStageBlocks;
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t row = tile.first_row + i;
      cores.routines->stage(projection,
                            {.x = x(row),
                             .next_x = x(std::min(row + 1, rows - 1)),
                             .factor = arrays.row_factors == nullptr ? 1 : arrays.row_factors[row],
                             .first_block = first_block,
                             .end_block = std::min(first_block + kStageBlocks, panel.blocks),
                             .tile = arrays.staged + tile.first_row * projection.staged_row_bytes(),
                             .tile_rows = tile.rows,
                             .row = i});
    }
  });
}

}  // namespace

Tile* append_tiles(Tile* tiles, int64_t matrix, int64_t first_row, int64_t rows) {
  const int64_t count = ceil_div(rows, kTileRows);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = rows * i / count;
    *tiles++ = {matrix, first_row + begin, rows * (i + 1) / count - begin};
  }
  return tiles;
}

Projection plan_projection(const Problem& problem, const InstructionSet& set, int slot,
                           int gate_slot, Activation activation, Plan& plan) {
  const Weight& matrix = *problem.weights[slot];
  const bool wants_int8 = problem.activations == ActivationMode::int8;
  const Element element = matrix.encoding.element;
  Precision inputs = has_bf16_dot(element) ? float_precision(problem, set) : Precision::f32;
  if (wants_int8 && has_integer_dot(element)) inputs = Precision::int8;
  const Projection projection{
      .panel = PanelShape(matrix.encoding, matrix.columns),
      .outputs = matrix.rows,
      .gated = gate_slot != kAbsent && problem.weights[gate_slot] != nullptr,
      .activation = activation,
      .inputs = inputs};
  plan.weights.push_back({slot, &panel_layout(), projection.gated ? gate_slot : kAbsent});
  plan.summary +=
      text("{}{} panels, {} activations{}", plan.summary.empty() ? "" : "; then ",
           projection.panels(), name_of(inputs),
           wants_int8 && inputs != Precision::int8 ? " (the weights are not integers)" : "");
  return projection;
}

double packed_bytes(const Projection& projection) {
  return static_cast<double>(projection.panels() * projection.panel.bytes);
}

// A product of narrower inputs counts for less.
double flops_per_row(const Projection& projection) {
  const auto weights =
      static_cast<double>(projection.panels() * kPanelRows * projection.panel.columns);
  return 2 * weights / word_columns(projection.inputs);
}

void project(const Cores& cores, const Projection& projection, std::span<const Tile> tiles,
             const ProjectionArrays& arrays) {
  stage_tiles(cores, projection, tiles, arrays);
  // Panel after panel for each tile: the tile stays in a core's cache while the weights stream by.
  const int64_t panels = projection.panels();
  parallel_for(cores.threads, std::ssize(tiles) * panels, [&](int64_t task) {
    const Tile& tile = tiles[task / panels];
    const int64_t panel = task % panels;
    const int64_t first_output = panel * projection.panel_outputs();
    const int64_t first_bias = tile.matrix * projection.outputs + first_output;
    cores.routines->multiply(
        projection,
        {.tile = arrays.staged + tile.first_row * projection.staged_row_bytes(),
         .tile_rows = tile.rows,
         .panel = arrays.matrices + (tile.matrix * panels + panel) * projection.panel.bytes,
         .outputs = std::min(projection.panel_outputs(), projection.outputs - first_output),
         .bias = offset_or_null(arrays.bias, first_bias),
         .gate_bias = offset_or_null(arrays.gate_bias, first_bias),
         .y = arrays.y + tile.first_row * projection.outputs + first_output});
  });
}

}  // namespace nybble::cpu
