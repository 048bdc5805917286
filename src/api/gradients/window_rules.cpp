// The gradients of convolutions and pools, and what the composites among them mean.
#include <algorithm>
#include <limits>

#include "api/gradients/rules.h"
#include "rabbet/creation.h"
#include "rabbet/reductions.h"

namespace rabbet::detail {
namespace {

Shape spatial_sizes(const Tensor& image) { return {image.shape().begin() + 2, image.shape().end()}; }

/// The image with these spatial sizes: cropped, or with zeros at the ends.
Tensor resized_to(const Tensor& image, const Shape& sizes) {
  Shape after(image.rank());
  for (size_t i = 0; i < sizes.size(); ++i) after[i + 2] = sizes[i] - image.shape()[i + 2];
  return pad(image, Shape(after.size()), after);
}

/// A transposed convolution. Along an axis where one tap steps over pixels, it works on the small image, and Unpool
/// then puts zeros between its results.
Tensor image_gradient(const Conv& op, const Tensor& dy, const Tensor& weights, const Shape& image) {
  const size_t rank = image.size();
  const Shape filter = spatial_sizes(weights);
  Conv transposed{op.window, op.groups, true, Shape(rank)};
  Unpool spread{Shape(rank, 1), {Shape(rank, 1), Shape(rank, 1), Shape(rank), Shape(rank)}, image};
  for (size_t i = 0; i < rank; ++i) {
    Window& window = transposed.window;
    if (filter[i] == 1 && window.stride[i] > 1) {
      for (Shape Window::* field : {&Window::stride, &Window::before, &Window::after})
        std::swap((window.*field)[i], (spread.window.*field)[i]);
      continue;
    }
    const int64_t room = image[i] + window.before[i] + window.after[i] - (filter[i] - 1) * window.dilation[i] - 1;
    transposed.output_padding[i] = room % window.stride[i];
  }
  const Tensor gradient = dispatch(transposed, {dy, weights});
  return spread.window.stride == Shape(rank, 1) ? gradient : dispatch(spread, {gradient});
}

/// What an average divides by. It broadcasts to the result.
Tensor cell_counts(const Pool& op, const Shape& image, const Shape& result, DType dtype) {
  const bool counts_padding = op.kind == Pooling::padded_average;
  Tensor counts = ones({}, dtype);
  for (size_t i = 0; i < image.size(); ++i) {
    const int64_t first = counts_padding ? -op.window.before[i] : 0;
    const int64_t end = image[i] + (counts_padding ? op.window.after[i] : 0);
    std::vector<int64_t> along(result[i]);
    for (int64_t place = 0; place < result[i]; ++place) {
      for (int64_t tap = 0; tap < op.size[i]; ++tap) {
        const int64_t pixel = place * op.window.stride[i] + tap * op.window.dilation[i] - op.window.before[i];
        along[place] += static_cast<int64_t>(pixel >= first && pixel < end);
      }
    }
    if (std::ranges::count(along, along[0]) == result[i]) along.resize(1);
    Shape shape(image.size() - i, 1);
    shape[0] = std::ssize(along);
    counts = counts * cast(from_host(along, shape), dtype);
  }
  return counts;
}

/// [windows, taps]: the pixel that each tap meets, counted row-major, or the count of pixels for padding.
Tensor tap_pixels(const Shape& size, const Window& window, const Shape& image, const Shape& windows) {
  const size_t rank = size.size();
  Tensor pixels = zeros({}, DType::i64);
  Tensor inside = ones({}, DType::boolean);
  for (size_t i = 0; i < rank; ++i) {
    const auto counted = [&](size_t axis, int64_t count, int64_t step) {
      Shape shape(2 * rank, 1);
      shape[axis] = count;
      return reshape(arange(0, count * step, step), shape);
    };
    const Tensor along =
        counted(i, windows[i], window.stride[i]) + counted(rank + i, size[i], window.dilation[i]) - window.before[i];
    pixels = pixels * image[i] + along;
    inside = inside & (along >= 0) & (along < image[i]);
  }
  return reshape(where(inside, pixels, element_count(image)), {element_count(windows), element_count(size)});
}

Tensor swapped_channels(const Tensor& x) { return transpose(x, 0, 1); }

}  // namespace

Tensors vjp_rule(const Conv& op, const Pullback& at) {
  const Tensor& x = at.in[0];
  const Tensor& weights = at.in[1];
  const ConvWeightGradient of_weights{op.window, op.groups, spatial_sizes(weights)};
  if (!op.transposed) {
    const Tensor dx = at.wanted[0] ? image_gradient(op, at.dy(), weights, spatial_sizes(x)) : Tensor();
    return {dx, dispatch(of_weights, {x, at.dy()})};
  }
  // An output padding past the stride has room for more windows than x has pixels.
  const Tensor dx = dispatch(Conv{op.window, op.groups, false, Shape(of_weights.filter.size())}, {at.dy(), weights});
  return {resized_to(dx, spatial_sizes(x)), dispatch(of_weights, {at.dy(), resized_to(x, spatial_sizes(dx))})};
}

Tensors vjp_rule(const Pool& op, const Pullback& at) {
  const Unpool unpool{op.size, op.window, spatial_sizes(at.in[0])};
  if (op.kind == Pooling::max) return {dispatch(unpool, {at.dy(), dispatch(PoolPosition{op}, {at.in[0]})})};
  const DType dtype = at.dy().dtype();
  const Tensor share = at.dy() / cell_counts(op, unpool.image, spatial_sizes(at.y()), compute_type(dtype));
  const Shape none(op.size.size());
  const bool is_global = op.size == unpool.image && op.window.before == none && op.window.after == none &&
                         element_count(spatial_sizes(at.y())) == 1 && element_count(op.window.dilation) == 1;
  return {is_global ? share : dispatch(unpool, {cast(share, dtype)})};
}

/// A convolution in which the batch and the channels change places, as do the stride and the dilation.
Tensor decomposition(const ConvWeightGradient& op, Operands in) {
  const Shape& image = in[0].shape();
  Shape grouped{image[0], op.groups, image[1] / op.groups};
  grouped.insert(grouped.end(), image.begin() + 2, image.end());
  Shape turned = image;
  turned[0] = image[1] / op.groups;
  turned[1] = op.groups * image[0];
  const Conv conv{{op.window.dilation, op.window.stride, op.window.before, op.window.after},
                  op.groups,
                  false,
                  Shape(op.filter.size())};
  const Tensor taps =
      dispatch(conv, {reshape(transpose(reshape(in[0], grouped), 0, 2), turned), swapped_channels(in[1])});
  return swapped_channels(resized_to(taps, op.filter));
}

Tensor decomposition(const PoolPosition& op, Operands in) {
  const Tensor& x = in[0];
  const Shape image = spatial_sizes(x);
  const Shape result = dispatch(op.pool, {x}).shape();
  const Tensor planes = pad(reshape(x, {x.dim(0), x.dim(1), element_count(image)}), {0, 0, 0}, {0, 0, 1},
                            {.value = -std::numeric_limits<double>::infinity()});
  const Tensor pixels = tap_pixels(op.pool.size, op.pool.window, image, {result.begin() + 2, result.end()});
  // With the taps ahead of the windows, a search compares whole rows.
  const Tensor best = argmax(take(planes, transpose(pixels), 2), {2});
  // A pixel of -inf ties with the padding before it.
  const Tensor first_pixel = argmax(cast(pixels < element_count(image), DType::u8), {1});
  return reshape(cast(maximum(best, first_pixel), op.dtype()), result);
}

Tensor decomposition(const Unpool& op, Operands in) {
  const int64_t batch = in[0].dim(0);
  const int64_t channels = in[0].dim(1);
  const int64_t windows = element_count(spatial_sizes(in[0]));
  const int64_t count = element_count(op.image);
  const Shape column{batch, channels, windows, 1};
  Tensor pixels = reshape(tap_pixels(op.size, op.window, op.image, spatial_sizes(in[0])), {1, 1, windows, -1});
  Tensor values = reshape(in[0], column);
  if (in.size() > 1) {
    pixels = gather(pixels, reshape(in[1], column), 3);
  } else {
    values = broadcast_to(values, {batch, channels, windows, pixels.dim(3)});
  }
  const auto flat = [](const Tensor& x) { return reshape(x, {x.dim(0), x.dim(1), x.dim(2) * x.dim(3)}); };
  const Tensor sums = scatter(broadcast_zeros({batch, channels, count + 1}, values.dtype()), flat(pixels), flat(values),
                              2, ScatterMode::add);
  Shape shape{batch, channels};
  shape.insert(shape.end(), op.image.begin(), op.image.end());
  return reshape(slice(sums, 2, 0, count), shape);
}

}  // namespace rabbet::detail
