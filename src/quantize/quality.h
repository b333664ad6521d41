#pragma once

#include "nybble/quantize.h"

namespace nybble::quantizer {

// Compares two models' predictions of each next token.
class QualityMeter {
 public:
  explicit QualityMeter(int threads) : threads_(threads) {}

  // Both are f32 [ids, vocabulary].
  void add(const TokenIds& ids, const Tensor& logits, const Tensor& base_logits);
  Quality result() const;

 private:
  int threads_;
  int64_t tokens_ = 0;
  int64_t agreements_ = 0;
  double surprise_ = 0;
  double base_surprise_ = 0;
  double kl_ = 0;
};

}  // namespace nybble::quantizer
