#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/weight.h"
#include "runtime/layout.h"

namespace nybble {

// A weight, perhaps interleaved with a gate of its shape and encoding, as a layout's panels.
class Packing {
 public:
  Packing(const Layout& layout, const Weight& weight, const Weight* gate);

  int64_t matrices() const { return weight_->matrices; }
  int64_t panels_per_matrix() const { return panels_per_matrix_; }
  int64_t panel_bytes() const { return panel_bytes_; }
  int64_t bytes() const;

  // Reads and packs some panels of one matrix.
  void pack(const WeightReader& reader, int64_t matrix, int64_t first_panel, int64_t panels,
            std::byte* to) const;

 private:
  const Layout* layout_;
  const Weight* weight_;
  const Weight* gate_;
  int64_t panels_per_matrix_;
  int64_t panel_bytes_;
};

}  // namespace nybble
