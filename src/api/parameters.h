#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "formats/weight.h"
#include "nybble/parameter.h"

namespace nybble {

// The parameters of one program, as one source.
class ParameterSet final : public WeightSource {
 public:
  // A parameter that is already in keeps its first name, so it is packed once.
  Weight add(const std::string& name, const Parameter& parameter);

  Format format(const MatrixRef& matrix) const override;
  Encoding encoding(const MatrixRef& matrix) const override;
  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override;

 private:
  std::map<std::string, Parameter> by_name_;
  std::map<const WeightSource*, std::string> names_;
};

}  // namespace nybble
