#include "runtime/layout.h"

#include <cstring>

namespace nybble {
namespace {

class DenseLayout final : public Layout {
 public:
  std::string_view name() const override { return "dense"; }
  int64_t panel_rows() const override { return 1; }
  int64_t interleave_rows() const override { return 1; }

  int64_t panel_bytes(const Encoding& /*encoding*/, int64_t columns) const override {
    return columns * size_of(DType::f32);
  }

  void pack(const Rows& rows, std::byte* panel) const override {
    decode_row(rows, 0, reinterpret_cast<float*>(panel));
  }

  void unpack(const std::byte* panel, const Encoding& encoding, int64_t columns,
              float* values) const override {
    std::memcpy(values, panel, panel_bytes(encoding, columns));
  }
};

}  // namespace

const Layout& dense_layout() {
  static const DenseLayout layout;
  return layout;
}

}  // namespace nybble
