#include "runtime/packing.h"

#include <algorithm>
#include <vector>

#include "core/numeric.h"

namespace nybble {
namespace {

int64_t packed_rows(const Layout& layout, const Weight& weight, bool gated) {
  return gated ? 2 * round_up(weight.rows, layout.interleave_rows()) : weight.rows;
}

}  // namespace

Packing::Packing(const Layout& layout, const Weight& weight, const Weight* gate)
    : layout_(&layout),
      weight_(&weight),
      gate_(gate),
      panels_per_matrix_(
          ceil_div(packed_rows(layout, weight, gate != nullptr), layout.panel_rows())),
      panel_bytes_(layout.panel_bytes(weight.encoding, weight.columns)) {}

int64_t Packing::bytes() const {
  return element_count({matrices(), panels_per_matrix_, panel_bytes_});
}

// The packed matrix is a series of runs that come from the sources in turn.
void Packing::pack(const WeightReader& reader, int64_t matrix, int64_t first_panel, int64_t panels,
                   std::byte* to) const {
  const int64_t panel_rows = layout_->panel_rows();
  const int64_t run_rows = gate_ != nullptr ? layout_->interleave_rows() : panel_rows;
  const int64_t round_rows = gate_ != nullptr ? 2 * run_rows : run_rows;

  const int64_t first_row = first_panel * panel_rows / round_rows * run_rows;
  const int64_t end_row =
      std::min(weight_->rows, ceil_div((first_panel + panels) * panel_rows, round_rows) * run_rows);
  std::vector<Rows> sources;
  for (const Weight* source : {gate_, weight_}) {
    if (source == nullptr) continue;
    sources.push_back(reader.read(*source, matrix * source->rows + first_row, end_row - first_row));
  }

  Rows panel = Rows::empty(weight_->encoding, panel_rows, weight_->columns);
  for (int64_t index = first_panel; index < first_panel + panels; ++index, to += panel_bytes_) {
    if (ceil_div((index + 1) * panel_rows, round_rows) * run_rows > weight_->rows) {
      panel = Rows::zeros(weight_->encoding, panel_rows, weight_->columns);
    }
    for (int64_t filled = 0; filled < panel_rows;) {
      const int64_t at = index * panel_rows + filled;
      const int64_t row = at / round_rows * run_rows + at % run_rows;
      const int64_t span = std::min(run_rows - at % run_rows, panel_rows - filled);
      if (row < end_row) {
        copy_rows(sources[at % round_rows / run_rows], row - first_row,
                  std::min(span, end_row - row), panel, filled);
      }
      filled += span;
    }
    layout_->pack(panel, to);
  }
}

}  // namespace nybble
