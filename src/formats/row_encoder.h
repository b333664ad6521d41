#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/rows.h"
#include "formats/scale_rule.h"

namespace nybble {

// Raises maxima[i] to the largest magnitude among the i-th `group` values. NaN beats all.
void raise_maxima(std::span<const float> values, int64_t group, float* maxima);

// Quantizes rows of one width, or converts them to another float type. Holds scratch memory.
class RowEncoder {
 public:
  RowEncoder(const ScaleRule& rule, int64_t columns);

  // `shared_amax` has the tensor's largest magnitude, or that of each tile, if the format's scope
  // calls for it. Returns false if it meets NaN or infinity while quantizing.
  [[nodiscard]] bool encode(std::span<const float> values, std::span<const float> shared_amax,
                            Rows& to, int64_t row);

  // Quantizes with a given maximum for each block.
  void encode_at(std::span<const float> values, std::span<const float> maxima, float global_scale,
                 Rows& to, int64_t row);

 private:
  void search(std::span<const float> values, float global_scale);
  void write(const float* values, float global_scale, Rows& to, int64_t row);
  template <Format kFormat>
  void write_scales(float global_scale, Rows& to, int64_t row);
  template <Format kFormat>
  void write_codes(const float* values, uint8_t* codes);

  ScaleRule rule_;
  int64_t columns_;
  std::vector<float> blocks_;  // Each block's maximum, then its step.
  std::vector<float> steps_;   // One per column, so that the main loop is flat.
  std::vector<uint8_t> nibbles_;
};

}  // namespace nybble
