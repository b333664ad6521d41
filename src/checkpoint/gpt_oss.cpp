// OpenAI's gpt-oss checkpoints, whose stacked experts alone are in MXFP4.

#include "checkpoint/dialect.h"
#include "checkpoint/module_patterns.h"
#include "core/error.h"

namespace nybble {
namespace {

class GptOss final : public Dialect {
 public:
  explicit GptOss(const Json& section) : excluded_(section["modules_to_not_convert"]) {}

  std::vector<Scheme> schemes(const std::string& module) const override {
    if (!parent_of(module).ends_with(".experts") || excluded_.matches_or_parent(module)) return {};
    return {{.format = Format::mxfp4}};
  }

  // The blocks have one row per output, although the unquantized parameter is transposed.
  StoredMatrix locate(const TensorMap& tensors, const MatrixRef& matrix,
                      const Scheme& scheme) const override {
    const int64_t group = scheme.tile_columns;
    require(matrix.columns % group == 0, "{}: expected a multiple of {} columns, found {}",
            matrix.name, group, matrix.columns);
    const Shape shape{matrix.matrices, matrix.rows, matrix.columns / group, group / 2};
    StoredMatrix stored{.matrix = matrix,
                        .scheme = scheme,
                        .codes = &expect_tensor(tensors, matrix.name + "_blocks", {"U8"}, shape)};
    locate_scales(tensors, matrix.name + "_scales", stored);
    return stored;
  }

 private:
  ModulePatterns excluded_;
};

}  // namespace

std::unique_ptr<Dialect> read_gpt_oss(const Json& section) {
  return std::make_unique<GptOss>(section);
}

}  // namespace nybble
