// Group and instance norms with channels last, over seeded random shapes.
#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test {
namespace {

class CudaOwnKernelsForNorms : public CudaTest {};

TEST_F(CudaOwnKernelsForNorms, AClusterTakesASlabOfWholeGroups) {
  TensorDice dice(61);
  for (int i = 0; i < shape_count(8); ++i) {
    const auto [groups, size] = dice.one_of<std::pair<int64_t, int64_t>>(
        {{8, 2}, {8, 8}, {16, 3}, {4, 10}, {24, 1}, {2, 16}, {4, 30}, {32, 4}});
    const int64_t side = groups * size <= 24 && dice.one_in(2) ? 140 : dice.between(4, 30);
    const Shape shape{dice.between(1, 2), groups * size, side, side + dice.between(0, 3)};
    const DType dtype = dice.one_of({DType::f16, DType::f16, DType::bf16, DType::f32});
    const bool adds = dice.one_in(2);
    SCOPED_TRACE(detail::cat(shape, " in ", groups, " groups of ", dtype));
    const auto body = [=, groups = groups](const Tensors& in) {
      const Tensor y = silu(group_norm(in[0], groups, {in[2], in[3]}));
      return Tensors{adds ? y + in[1] : y};
    };
    check_kernels({.provider = "generated",
                   .body = body,
                   .arguments = {channels_last(with_nan(dice.normal(shape, dtype) + 3, dice)),
                                 channels_last(dice.normal(shape, dtype))},
                   .constants = {dice.normal({shape[1]}, dtype), dice.normal({shape[1]}, dtype)},
                   .candidate = "slabs"},
                  device, dice);
  }
}

TEST_F(CudaOwnKernelsForNorms, SlabsGiveTheirGroupsTotals) {
  TensorDice dice(62);
  const auto body = [](const Tensors& in) { return Tensors{max(in[0], {1, 3}) * in[1]}; };
  check_kernels({.provider = "generated",
                 .body = body,
                 .arguments = {with_nan(dice.normal({2, 700, 8, 6}, DType::f16), dice), dice.normal({8}, DType::f16)},
                 .candidate = "slabs"},
                device, dice);
}

}  // namespace
}  // namespace rabbet::test
