#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "formats/rows.h"

namespace nybble {

// How a back end holds a weight. Each matrix is cut into panels of `panel_rows()` rows, the last
// padded with zero rows, and the packed panels lie one after another, matrix by matrix.
// Layouts are stateless singletons, compared by address.
class Layout {
 public:
  virtual ~Layout() = default;

  virtual std::string_view name() const = 0;
  virtual int64_t panel_rows() const = 0;
  // A gate and its up projection are packed as one matrix: this many rows of the gate, as many of
  // up, and so on, each padded with zero rows to a whole run.
  virtual int64_t interleave_rows() const = 0;
  virtual int64_t panel_bytes(const Encoding& encoding, int64_t columns) const = 0;

  // `rows` has exactly panel_rows() rows. Writes every byte of the panel.
  virtual void pack(const Rows& rows, std::byte* panel) const = 0;
  // The inverse: writes the values [panel_rows(), columns].
  virtual void unpack(const std::byte* panel, const Encoding& encoding, int64_t columns,
                      float* values) const = 0;
};

// Row-major f32 without padding, for gains, biases and other small weights.
const Layout& dense_layout();

}  // namespace nybble
