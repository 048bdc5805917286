#include "formats/onnx/operators/sampling.h"

namespace rabbet::detail::onnx {

Taps linear_taps(const Tensor& position) {
  const Tensor below = floor(position);
  const Tensor cell = cast(below, DType::i64);
  return {{cell, 1 - (position - below)}, {cell + 1, position - below}};
}

Taps zero_outside(Taps taps, std::int64_t size) {
  for (Tap& tap : taps) {
    const Tensor inside = clip(tap.cell, 0, size - 1);
    tap = {inside, where(inside == tap.cell, tap.weight, 0)};
  }
  return taps;
}

Taps crossed(const Taps& rows, const Taps& columns, std::int64_t row_length) {
  Taps pairs;
  for (const Tap& row : rows) {
    for (const Tap& column : columns)
      pairs.push_back({row.cell * row_length + column.cell, row.weight * column.weight});
  }
  return pairs;
}

Tensor interpolate(const Tensor& cells, const Taps& taps, std::int64_t axis) {
  Tensor total;
  for (const Tap& tap : taps) {
    const Tensor share = gather(cells, tap.cell, axis) * tap.weight;
    // A cell that has no share may be infinite. At full size, the test fuses with the gather.
    const Tensor term = where(broadcast_to(tap.weight, share.shape()) == 0, 0, share);
    total = total.defined() ? total + term : term;
  }
  return total;
}

}  // namespace rabbet::detail::onnx
