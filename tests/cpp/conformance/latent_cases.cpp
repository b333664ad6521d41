#include "conformance/case.h"
#include "core/error.h"
#include "graph/ops/latent_heads.h"

namespace nybble::test {

void add_latent_cases(Cases& cases, DType dtype) {
  for (const LatentHeadsOp& op : {LatentHeadsOp{2, 64, 128, 512}, LatentHeadsOp{3, 6, 35, 131},
                                  LatentHeadsOp{150, 16, 8, 24}}) {
    Case test{.name = text("{} heads of {} + {}, to {}", op.heads, op.rotated, op.plain, op.latent),
              .tolerance = rounding_tolerance(dtype),
              .steps = steps_at({0, 1, 9, 150})};
    GraphBuilder b;
    const Dim tokens = b.symbol("tokens");
    const Weight matrices = test.weights->add({"matrices", op.heads, op.plain, op.latent},
                                              encoding_of(Format::fp8_block));
    b.node(op,
           {b.input("queries", dtype, {tokens, {int64_t{op.heads} * (op.rotated + op.plain)}}),
            b.input("keys", dtype, {tokens, {op.head_size() + int64_t{op.heads} % 2 * 41}})},
           {b.weight(matrices), b.weight(test.weights->add_vectors("gain", 1, op.latent, 1))});
    add_case(cases, std::move(test), b);
  }
}

}  // namespace nybble::test
