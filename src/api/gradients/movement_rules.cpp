// The gradients of reductions, and of operations that move elements.
#include <algorithm>

#include "api/gradients/rules.h"
#include "rabbet/creation.h"
#include "rabbet/reductions.h"

namespace rabbet::detail {
namespace {

Tensor nonzero_factors(const Tensor& x) { return where(x == 0, 1, x); }
Tensor zero_flags(const Tensor& x) { return cast(x == 0, DType::i32); }
Tensor zero_factors(const Tensor& x) { return where(x == 0, x, 0); }

/// The product of the other factors, from that of all but the zeros, and the count and the sum of those. The sum stands
/// for a lone zero among the others, so that a second derivative reaches it.
Tensor other_factors(const Tensor& x, const Tensor& product, const Tensor& zeros, const Tensor& zero_sum) {
  const Tensor others = zeros - zero_flags(x);
  return where(others > 1, 0, product / nonzero_factors(x) * where(others == 1, zero_sum - zero_factors(x), 1));
}

/// These values, or 0, 1, ... along one of so many axes.
Tensor laid_along(const Tensor& values, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape[axis] = values.size();
  return reshape(values, shape);
}

Shape with_size(Shape shape, int64_t axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

/// Puts a slice's values `step` apart, with zeros between them.
Tensor stepped(const Tensor& values, int64_t axis, int64_t step) {
  if (step == 1 || values.dim(axis) == 1) return values;
  Shape after(values.rank() + 1);
  after[axis + 1] = step - 1;
  const Tensor apart = pad(unsqueeze(values, axis + 1), Shape(after.size()), after);
  const int64_t count = values.dim(axis);
  return slice(reshape(apart, with_size(values.shape(), axis, count * step)), axis, 0, (count - 1) * step + 1);
}

/// The rows of one axis from `start` on, as a slice with a step of 1 has them.
struct Band {
  int64_t axis;
  int64_t start;
  Tensor values;

  int64_t end() const { return start + values.dim(axis); }
};

Band band_of(const SliceGradient& part) {
  const auto& [axis, start, count, step] = part.slice;
  if (step > 0) return {axis, start, stepped(part.values, axis, step)};
  return {axis, start + (count - 1) * step, stepped(flip(part.values, axis), axis, -step)};
}

/// Bands of one axis that are in order and do not overlap, with zeros around them.
Tensor joined_bands(const std::vector<Band>& bands, const Shape& shape) {
  const int64_t axis = bands[0].axis;
  if (bands.size() == 1) {
    const Shape none(shape.size());
    return pad(bands[0].values, with_size(none, axis, bands[0].start),
               with_size(none, axis, shape[axis] - bands[0].end()));
  }
  Tensors parts;
  int64_t end = 0;
  const auto fill_to = [&](int64_t start) {
    if (start > end) parts.push_back(broadcast_zeros(with_size(shape, axis, start - end), bands[0].values.dtype()));
  };
  for (const Band& band : bands) {
    fill_to(band.start);
    parts.push_back(band.values);
    end = band.end();
  }
  fill_to(shape[axis]);
  return concat(parts, axis);
}

}  // namespace

Tensor joined_slices(std::vector<SliceGradient> parts, const Shape& shape) {
  std::vector<Band> bands(parts.size());
  std::ranges::transform(parts, bands.begin(), band_of);
  std::ranges::stable_sort(bands, {}, [](const Band& band) { return std::pair(band.axis, band.start); });
  std::vector<std::vector<Band>> layers;
  for (const Band& band : bands) {
    const auto fits = std::ranges::find_if(layers, [&](const std::vector<Band>& layer) {
      return layer.back().axis == band.axis && layer.back().end() <= band.start;
    });
    (fits != layers.end() ? *fits : layers.emplace_back()).push_back(band);
  }
  Tensor total = joined_bands(layers[0], shape);
  for (const std::vector<Band>& layer : std::span(layers).subspan(1)) total = total + joined_bands(layer, shape);
  return total;
}

Tensors vjp_rule(const Reduce& op, const Pullback& at) {
  const Tensor& x = at.in[0];
  if (op.kind == Reduction::sum) return {at.dy()};
  if (op.kind == Reduction::prod) {
    const Tensor zeros = dispatch(Reduce{Reduction::sum, op.axes, DType::i32}, {zero_flags(x)});
    return {at.dy() * other_factors(x, dispatch(op, {nonzero_factors(x)}), zeros, wide_sum(zero_factors(x), op.axes))};
  }
  // Ties share it evenly.
  const Tensor is_extreme = (x == at.y()) | isnan(x);
  return {where(is_extreme, at.dy() / wide_sum(cast(is_extreme, compute_type(x.dtype())), op.axes), 0)};
}

Tensors vjp_rule(const Scan& op, const Pullback& at) {
  return {flip(cumsum(flip(at.dy(), op.axis), op.axis), op.axis)};
}
Tensors vjp_rule(const Reshape& /*op*/, const Pullback& at) { return {reshape(at.dy(), at.in[0].shape())}; }
Tensors vjp_rule(const Permute& op, const Pullback& at) { return {permute(at.dy(), inverse_order(op.order))}; }
Tensors vjp_rule(const Broadcast& /*op*/, const Pullback& at) { return {at.dy()}; }

/// The axes along which the data is broadcast join the indexed one, so that an embedding's table is written once.
Tensors vjp_rule(const Gather& op, const Pullback& at) {
  const Shape& data = at.in[0].shape();
  const Shape& result = at.y().shape();
  Axes order;
  Axes shared;
  for (int64_t axis = 0; axis < std::ssize(data); ++axis)
    (axis != op.axis && data[axis] == 1 && result[axis] > 1 ? shared : order).push_back(axis);
  const auto joined = std::ranges::find(order, op.axis) - order.begin();
  const Shape table = permuted(data, order);
  order.insert(order.begin() + joined, shared.begin(), shared.end());
  const auto merged = [&](const Tensor& x) {
    Shape shape = permuted(x.shape(), order);
    const auto first = shape.begin() + joined;
    const auto last = first + std::ssize(shared);
    *last = element_count({first, last + 1});
    shape.erase(first, last);
    return reshape(permute(x, order), shape);
  };
  const Tensor sums =
      scatter(broadcast_zeros(table, at.dy().dtype()), merged(at.in[1]), merged(at.dy()), joined, ScatterMode::add);
  return {reshape(sums, data)};
}

Tensors vjp_rule(const Scatter& op, const Pullback& at) {
  const Tensor& data = at.in[0];
  const Tensor& indices = at.in[1];
  const Tensor& updates = at.in[2];
  const Tensor& dy = at.dy();
  const auto picked = [&](const Tensor& x) { return gather(x, indices, op.axis); };
  const auto added = [&](const Tensor& x, const Tensor& more) {
    return scatter(x, indices, more, op.axis, ScatterMode::add);
  };
  if (op.mode == ScatterMode::add) return {dy, {}, picked(dy)};
  if (op.mode == ScatterMode::replace) {
    const Tensor turns = laid_along(arange(0, indices.dim(op.axis)), op.axis, data.rank());
    const Tensor none = full(with_size(indices.shape(), op.axis, data.dim(op.axis)), -1, DType::i64);
    const Tensor last = scatter(none, indices, turns, op.axis);
    return {where(last < 0, dy, 0), {}, where(picked(last) == turns, picked(dy), 0)};
  }
  if (op.mode == ScatterMode::multiply) {
    const Tensor product = scatter(nonzero_factors(data), indices, nonzero_factors(updates), op.axis, op.mode);
    const Tensor zeros = added(zero_flags(data), zero_flags(updates));
    const Tensor zero_sum = added(zero_factors(data), zero_factors(updates));
    return {dy * other_factors(data, product, zeros, zero_sum),
            {},
            picked(dy) * other_factors(updates, picked(product), picked(zeros), picked(zero_sum))};
  }
  const Tensor data_wins = data == at.y();
  const Tensor update_wins = updates == picked(at.y());
  const Tensor share = dy / added(cast(data_wins, compute_type(dy.dtype())), update_wins);
  return {where(data_wins, share, 0), {}, where(update_wins, picked(share), 0)};
}

Tensors vjp_rule(const Concat& op, const Pullback& at) {
  Shape sizes;
  for (const Tensor& part : at.in) sizes.push_back(part.dim(op.axis));
  return split(at.dy(), sizes, op.axis);
}

Tensors vjp_rule(const Pad& op, const Pullback& at) {
  Tensor gradient = at.dy();
  for (int64_t axis = 0; axis < gradient.rank(); ++axis) {
    const int64_t size = at.in[0].dim(axis);
    if (gradient.dim(axis) == size) continue;
    if (op.mode == PadMode::constant) {
      gradient = slice(gradient, axis, op.before[axis], op.before[axis] + size);
      continue;
    }
    const Tensor sources = pad(arange(0, size), {op.before[axis]}, {op.after[axis]}, {op.mode});
    gradient = scatter(broadcast_zeros(with_size(gradient.shape(), axis, size), gradient.dtype()),
                       laid_along(sources, axis, gradient.rank()), gradient, axis, ScatterMode::add);
  }
  const bool fills = at.wanted[1] && op.mode == PadMode::constant;
  return {gradient, fills ? sum(at.dy()) - sum(gradient) : Tensor()};
}

}  // namespace rabbet::detail
