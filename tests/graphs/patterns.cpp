// Each pattern of src/passes and of the GPU's mergers, in its several spellings. `strays` makes the near misses, and so
// does `kept`, which lets something else read a pattern's inner value.
#include <cmath>
#include <limits>
#include <numbers>

#include "api/quantization.h"
#include "graphs/author.h"
#include "graphs/range.h"

namespace rabbet::test::graphs {

Tensor Author::any_pattern() {
  switch (between(-1, 17)) {
    case -1: return quantized_product();
    case 0:
    case 1: return product();
    case 2:
    case 3:
    case 4: return convolution();
    case 5:
    case 11:
    case 12:
    case 13:
    case 14: return block();
    case 6: return activation(operand(any_shape()));
    case 7: return chance(0.5) ? embedding() : norm(operand({between(1, 2), one_of({4, 6, 8}), length(), length()}));
    case 8: return siblings();
    case 9: return last_rows();
    case 10: return joined();
    default: return attention();
  }
}

Tensor Author::rows() {
  Shape shape{chance(0.1) ? one_of({33, 65, 130}) : length(), width()};
  if (shape[0] < 10 && chance(0.5)) shape.insert(shape.begin(), between(1, 3));
  return shape.size() == 3 && strays() ? transpose(relu(operand(shape)), 0, 1) : operand(shape);
}

Tensor Author::activation(const Tensor& x) {
  const auto about = [&](double number) { return strays() ? number * one_of({1.001, 1.05, 2.0, -1.0}) : number; };
  const Tensor same = strays() ? operand(x.shape(), x.dtype()) : x;
  const auto gelu_around = [&](const Tensor& curve) {
    const Tensor gate = kept(curve + about(1));
    const double half = about(0.5);
    return one_of({same * gate * half, same * half * gate, same * (half * gate), gate * same / (1 / half)});
  };
  switch (between(0, 7)) {
    case 0: return gelu_around(erf(chance(0.5) ? x / about(std::numbers::sqrt2) : x * about(std::sqrt(0.5))));
    case 1: {
      const Tensor cube = one_of({pow(x, about(3)), x * x * x, square(x) * x});
      const Tensor sum = x + cube * about(0.044715);
      return gelu_around(tanh(sum * about(std::sqrt(2 / std::numbers::pi))));
    }
    case 2: return same * kept(one_of({&sigmoid, &hard_sigmoid})(x, {}));
    case 3: return sigmoid(x * about(1)) * same;
    case 4: return clip(x, one_of({0, 0, -1}), 6);
    case 5: return one_of({&gelu, &gelu_tanh, &silu, &hard_swish, &tanh})(x, {});
    default: return relu(x);
  }
}

Tensor Author::per_channel(const Tensor& x, int64_t axis, const Spread& spread) {
  if (strays()) return leaf({broadcastable_to(x.shape()), x.dtype()}, spread);
  if (strays()) axis = axis_of(x);
  Shape shape(x.rank() - axis, 1);
  shape[0] = x.dim(axis);
  return constant({shape, x.dtype()}, spread);
}

Tensor Author::epilogue(Tensor x, int64_t axis) {
  for (int64_t step = between(0, 3); step > 0; --step) {
    kept(x);
    double gain = chance(0.8) ? one_of({1.0, 1.0, -1.0, 0.125}) : one_of({1e-7, 1e-4, 300.0, 1e6, 0.0});
    if (magnitude_ != 1 && chance(0.7)) gain = 1 / (magnitude_ * magnitude_);
    switch (between(0, 9)) {
      case 0:
      case 1: x = x + per_channel(x, axis, {}); break;
      case 2: x = chance(0.7) ? x - per_channel(x, axis, {}) : per_channel(x, axis, {}) - x; break;
      case 3: x = chance(0.8) ? x * per_channel(x, axis, {gain / 2, gain * 2}) : x / per_channel(x, axis, {}); break;
      case 4: x = one_of({x * (gain * 0.3), x / (gain * 3), x * (gain * 0.3), gain / x}); break;
      case 5: {
        const auto statistic = [&](double low) { return constant({{x.dim(1)}, x.dtype()}, {low, 2, false}); };
        const Tensors values{statistic(-2), statistic(0.25), statistic(0.5), statistic(-2)};
        x = batch_norm(x, values[0], values[1], {values[2], values[3]});
        break;
      }
      case 6: x = x + operand(x.shape(), x.dtype()); break;
      case 7: x = strays() ? cast(x, one_of({DType::f32, real_})) : map(x); break;
      default: x = activation(x);
    }
    if (!is_floating(x.dtype())) break;
  }
  return x;
}

Tensor Author::linear(const Tensor& x, int64_t columns) {
  const int64_t depth = x.dim(-1);
  const Tensor y =
      matmul(x, chance(0.3) ? transpose(weights({columns, depth}, depth)) : weights({depth, columns}, depth));
  return chance(0.6) ? kept(y) + per_channel(y, y.rank() - 1, {}) : y;
}

Tensor Author::convolved(const Tensor& x, int64_t channels, int64_t taps, const ConvOptions& options) {
  Shape filter{channels, x.dim(1) / options.groups};
  if (options.transposed) filter = {x.dim(1), channels / options.groups};
  while (std::ssize(filter) < x.rank()) filter.push_back(strays() ? between(1, 3) : taps);
  return conv(x, weights(filter, element_count(filter) / channels), options);
}

Tensor Author::product() {
  const Tensor x = rows();
  Tensor y = chance(0.8) ? linear(x, width()) : matmul(x, operand({between(1, 2), 1, x.dim(-1), width()}));
  if (chance(0.25)) y = view(kept(y));
  return epilogue(y, y.rank() - 1);
}

Tensor Author::convolution() {
  const int64_t taps = one_of({1, 1, 2, 3, 3, 3, 5});
  ConvOptions options{one_of({1, 1, 2}), one_of({taps / 2, taps / 2, int64_t{0}}), strays() ? 2 : 1};
  Shape image{strays() ? length() : 1, std::min<int64_t>(width(), 32)};
  int64_t channels = std::min<int64_t>(width(), 32);
  for (int64_t axis = one_of({1, 2, 2, 2, 2, 2, 3}); axis > 0; --axis)
    image.push_back(image.size() > 3 ? between(2, 3) : between(strays() ? 1 : 3, 7));
  const int64_t kind = between(0, 9);
  if (kind == 0) options.groups = channels = image[1];
  if (kind == 1) options.groups = one_of({2, 2, 4, 8});
  options.transposed = kind == 2 || strays();
  options.flip = strays();
  if (strays()) options.padding = Shape{0, 1, 2, 0};
  if (image.size() == 5 && options.groups == 1 && chance(0.5)) image[1] = between(1, 4);
  Tensor x = operand(image);
  if (strays()) x = slice(operand({1, 32, 5, 4}), 1, one_of({4, 8, 16}), 24);
  if (x.rank() == 4 && chance(0.2)) x = pad(x, {0, 0, 1, 1}, {0, 0, 1, 0}, {static_cast<PadMode>(between(0, 1))});
  Tensor y = epilogue(convolved(x, channels, taps, options), 1);
  if (!chance(0.2)) return y;
  const Tensor branch = convolved(x, channels, taps, options);
  return relu(y + (branch + per_channel(branch, 1, {})));
}

Tensor Author::quantized_product() {
  const bool convolves = chance(0.5);
  const int64_t depth = one_of({3, 8, 16, 20, 32});
  const int64_t taps = one_of({1, 3});
  const Shape shape = convolves ? Shape{width(), depth, taps, taps} : Shape{depth, width()};
  const auto sign = [&] { return one_of({DType::i8, DType::u8}); };
  const DType left = sign();
  const auto zero = [&](DType dtype) {
    return full({}, is_floating(dtype) ? 0 : one_of({0, 0, 5, dtype == DType::i8 ? -128 : 128}), dtype);
  };
  const Tensor scale = full({}, one_of({0.03, 0.0625, 0.011}), DType::f32);
  const Tensor point = zero(left);
  // What a NaN quantises to is not defined.
  const Shape image = convolves ? Shape{between(1, 2), depth, between(3, 6), between(3, 6)} : Shape{length(), depth};
  Tensor x = cast(
      dequantized(kept(quantized(argument({image, DType::f32}, {-2, 2, false}), scale, point)), scale, point), real_);
  if (convolves && chance(0.3)) x = max_pool(kept(x), 2, {.stride = 1});

  const DType right = strays() ? DType::f8e4m3 : sign();
  Shape columns(shape.size(), 1);
  const size_t axis = convolves != strays() ? 0 : 1;
  if (chance(0.7)) columns[axis] = shape[axis];
  const Tensor whole = round(constant({shape, DType::f32}, {-4, 4, false}));
  const Tensor codes = cast(is_floating(right) ? whole : whole * 30 + (right == DType::u8 ? 128 : 0), right);
  const Tensor w = cast(dequantized(codes, constant({columns, DType::f32}, {0.001, 0.004, false}), zero(right)), real_);
  return epilogue(convolves ? conv(kept(x), w, {one_of({1, 1, 2}), taps / 2}) : matmul(kept(x), w), 1);
}

Tensor Author::block() {
  const int64_t batch = between(1, 2);
  switch (between(-5, 5)) {
    case -5: {  // a product over the tokens
      const Tensor x = kept(linear(operand({batch, between(2, 9), 8}), strays() ? 32 : 64));
      return transpose(epilogue(linear(kept(transpose(x)), width()), 2));
    }
    case -4: {  // channels that are padded between two convolutions
      const Tensor image = operand({batch, one_of({3, 8}), between(2, 5), between(2, 5)});
      const int64_t channels = one_of({2, 5, 18});
      Tensor x = kept(epilogue(convolved(image, channels, 1, {}), 1));
      if (chance(0.3)) x = kept(x + convolved(x, strays() ? 1 : channels, 1, {}));
      if (chance(0.3)) x = kept(convolved(x, channels, 3, {.padding = 1, .groups = channels}));
      if (chance(0.3)) x = kept(chance(0.5) ? max_pool(x, 3, {1, 1}) : resize(x, 4, {Interpolation::nearest}));
      return convolved(x, 16, 3, {.padding = 1});
    }
    case -3: {  // a prologue
      const Tensor image = channels_last(operand({batch, one_of({8, 24, 72}), 9, 8}));
      return convolved(kept(activation(epilogue(image, 1))), 16, 1, {strays() ? 2 : 1});
    }
    case -2: {  // nearest upsampling, whose summed taps would keep an infinity from meeting its opposite
      const Tensor image = argument({{batch, 8, between(2, 4), 3}, real_}, {-2, 2, false});
      const Shape sizes{image.dim(2) * one_of({1, 2, 2, 3}), strays() ? 7 : 6};
      const Tensor enlarged = kept(resize(image, sizes, {Interpolation::nearest, strays()}));
      return epilogue(convolved(enlarged, one_of({3, 16}), 3, {.padding = between(1, 3)}), 1);
    }
    case -1: {  // a decoder's upsampling
      const int64_t taps = between(2, 4);
      const Tensor image = operand({batch, one_of({8, 16}), between(2, 5), between(2, 5)});
      return epilogue(convolved(image, one_of({3, 16}), taps, {.stride = 2, .padding = taps / 3, .transposed = true}),
                      1);
    }
    case 0: {  // a stem
      const Tensor image = operand({batch, one_of({1, 3, 3, 4}), between(6, 12), one_of({8, 11, 16})});
      const int64_t taps = one_of({3, 7});
      const Tensor y = convolved(image, one_of({16, 32, 64}), taps, {2, taps / 2});
      const Tensor z = kept(relu(y + per_channel(y, 1, {})));
      return strays() ? pool(z) : max_pool(z, 3, {2, 1});
    }
    case 1: {  // a depthwise convolution and the norm of each pixel
      const int64_t channels = one_of({8, 32, 48});
      const Tensor image = channels_last(operand({batch, channels, between(2, 6), between(2, 6)}));
      const Tensor y = convolved(image, channels, 3, {.padding = 1, .groups = channels});
      return norm(permute(kept(y + per_channel(y, 1, {})), {0, 2, 3, 1}));
    }
    case 2: {  // a classifier
      const Tensor image = channels_last(operand({batch, one_of({16, 64, 72}), between(1, 4), 3}));
      return linear(kept(mean(chance(0.5) ? relu(convolved(image, 64, 1, {})) : image, {2, 3})), width());
    }
    case 3: {  // patches
      const Tensor image = operand({batch, one_of({1, 3, 8}), one_of({8, 16, 17}), one_of({8, 24})});
      const int64_t stride = strays() ? 4 : 8;
      const Tensor y = epilogue(convolved(image, width(), 8, {stride}), 1);
      return transpose(reshape(y, {batch, y.dim(1), -1}));
    }
    case 4: {  // enough for Winograd
      const Tensor image = channels_last(operand({1, 32, between(10, 11), 11}));
      return epilogue(convolved(image, 32, 3, {.padding = 1}), 1);
    }
    default: {  // a chain
      const Tensor x = rows();
      const Tensor hidden = kept(activation(linear(x, width())));
      return x + linear(hidden, x.dim(-1));
    }
  }
}

Tensor Author::norm(const Tensor& x) {
  const int64_t groups = between(1, 2);
  const int64_t kind = between(0, x.rank() == 4 ? 5 : 2);
  if (kind < 2) {
    const NormOptions options{per_channel(x, x.rank() - 1, {}),
                              chance(0.5) ? per_channel(x, x.rank() - 1, {}) : Tensor()};
    const int64_t first = strays() ? axis_of(x) : -1;
    return one_of({&layer_norm, &rms_norm})(x, options, first);
  }
  if (kind == 3) return group_norm(x, groups, {constant({{x.dim(1)}, x.dtype()}, {})});
  // As exporters spell them.
  const Tensor merged = kind == 2 ? x : reshape(x, {x.dim(0), groups, -1});
  const Axes over{strays() ? axis_of(merged) : -1};
  const Tensor centred = kept(merged - kept(mean(merged, over, {true})));
  Tensor normal = centred / sqrt(mean(pow(centred, 2), over, {true}) + 1e-5);
  if (kind == 2) return normal;
  const Tensor scaled = normal * leaf({strays() ? broadcastable_to(normal.shape()) : Shape{groups, 1}, x.dtype()}, {});
  return epilogue(reshape(scaled, x.shape()), 1);
}

Tensor Author::embedding() {
  const Shape shape{between(1, 2), length(), width()};
  const Tensors tables{leaf({{11, shape[2]}, real_}, {}), constant({{shape[1] + between(0, 1), shape[2]}, real_}, {})};
  const Tensor words = kept(take(tables[0], indices({shape[0], shape[1]}, 11)));
  const Tensor places = arange(0, shape[1]);
  return norm(kept(words + take(tables[1], strays() ? flip(places, 0) : places)));
}

Tensor Author::siblings() {
  const Tensor x = rows();
  const int64_t columns = width();
  const Tensors parts{kept(linear(x, columns)), kept(linear(strays() ? relu(x) : x, columns))};
  if (chance(0.5)) return activation(parts[0]) * parts[1];
  return concat({parts[1], epilogue(linear(x, width()), x.rank() - 1), parts[0]}, -1);
}

Tensor Author::last_rows() {
  const Tensor x = operand({between(1, 2), one_of({4, 8, 9}), one_of({8, 16})});
  Tensor y = kept(chance(0.3) ? attention() : linear(x, x.dim(-1)));
  if (chance(0.5)) y = kept(y + operand(y.shape(), y.dtype()));
  if (chance(0.5)) y = kept(chance(0.7) ? norm(y) : reduce(y));
  if (chance(0.3)) y = kept(view(y));
  const int64_t axis = chance(0.7) ? -2 : axis_of(y);
  if (strays()) kept(select(y, axis, 1));
  return chance(0.6) ? select(y, axis, one_of({0, -1})) : slice(y, axis, -1, {}, one_of({-4, -5}));
}

Tensor Author::joined() {
  const Tensor x = chance(0.5) ? rows() : operand({between(1, 2), 8, between(1, 4), 4});
  if (chance(0.25)) {  // a rotary embedding
    const Tensor y = linear(x, 16);
    return y + concat({-slice(y, -1, 8, {}), slice(y, -1, 0, strays() ? 16 : 8, 1)}, -1) * operand({16});
  }
  if (x.rank() == 4 && chance(0.4)) {  // a dense block
    Tensors features{kept(chance(0.5) ? convolved(x, 16, 1, {}) : concat({x, x}, 1))};
    for (int64_t layers = between(1, 3); layers > 0; --layers) {
      const Tensor seen = kept(concat(features, 1));
      features.push_back(
          kept(relu(convolved(chance(0.3) ? activation(seen) : seen, one_of({16, 16, 20}), 3, {.padding = 1}))));
    }
    return convolved(concat(features, 1), 16, 1, {}) + features[0];
  }
  Tensors parts(between(2, 3));
  for (Tensor& part : parts) {
    const int64_t kind = between(0, 3);
    const bool is_image = x.rank() == 4;
    part = kind == 0   ? activation(x)
           : kind == 1 ? (is_image ? max_pool(x, 3, {1, 1}) : map(x))
                       : (is_image ? relu(convolved(x, one_of({8, 16, 5}), 1, {})) : linear(x, width()));
    kept(part);
  }
  const Tensor whole = kept(concat(parts, strays() ? axis_of(x) : x.rank() == 4 ? 1 : -1));
  return chance(0.6) ? whole : x.rank() == 4 ? convolved(whole, 8, 1, {}) : linear(whole, 8);
}

Tensor Author::visible(const Shape& scores) {
  const int64_t queries = scores.end()[-2];
  const int64_t keys = scores.back();
  const int64_t kind = between(0, 3);
  if (kind == 0) return unsqueeze(arange(keys - queries, keys), 1) >= arange(0, keys);
  if (kind == 1) return leaf({broadcastable_to(scores), DType::boolean}, {});
  Tensor padding = argument({{keys}, DType::boolean}, {});
  if (kind == 2) return padding;
  const Tensor truism = unsqueeze(arange(strays() ? -1 : 0, queries), 1) >= (strays() ? 1 : 0);
  return logical_and(truism, broadcast_to(take(padding, arange(0, keys)), scores));
}

Tensor Author::masked(Tensor scores) {
  // One kind of mask at a time: beside a fill, an added mask hides a NaN too.
  const bool fills = chance(0.55);
  for (int64_t step = one_of({0, 1, 1, 1, 2}); step > 0; --step) {
    const double low =
        one_of({-infinity, -infinity, static_cast<double>(std::numeric_limits<float>::lowest()), -1e9, -1e4});
    const Tensor mask = visible(scores.shape());
    if (chance(0.25)) {
      scores = scores + leaf({broadcastable_to(scores.shape()), scores.dtype()}, {-2, 2, !fills});
    } else if (fills) {
      scores = chance(0.5) ? where(mask, scores, low) : where(!mask, low, scores);
    } else {
      scores = scores + where(mask, zeros({}, scores.dtype()), low);
    }
    if (strays()) scores = scores * one_of({0.5, 0.125, -1.0});
  }
  return scores;
}

Tensor Author::attention() {
  const int64_t batch = between(1, 2);
  const int64_t heads = one_of({1, 2, 2, 4});
  const int64_t size = strays() ? one_of({4, 12, 136}) : one_of({8, 8, 16});
  const int64_t queries = batch * heads <= 2 && strays() ? 65 : length();
  const int64_t keys = batch * heads <= 2 && chance(0.25) ? one_of({17, 64, 70}) : one_of({queries, length()});
  const bool is_guarded = chance(0.2);
  const int64_t kind = between(0, 4);
  const auto source = [&](int64_t count, bool is_query, bool may_be_special) {
    const auto fresh = [&](const Shape& shape) { return argument({shape, real_}, {-1.5, 1.5, may_be_special}); };
    if (kind == 0) return transpose(reshape(fresh({batch, count, heads * size}), {batch, count, heads, size}), 1, 2);
    if (kind == 1 && !is_query && heads > 1) {
      const Tensor repeated =
          broadcast_to(fresh({batch, heads / 2, 1, count, size}), {batch, heads / 2, 2, count, size});
      return reshape(repeated, {batch, heads, count, size});
    }
    return fresh({strays() ? 1 : batch, strays() ? 1 : heads, count, size});
  };
  // The guard gives zeros whatever the values are, where the written product would keep their NaNs.
  Tensors qkv{source(queries, true, chance(0.3)), source(keys, false, true),
              source(keys, false, !is_guarded && chance(0.3))};
  if (kind == 2) {
    const Tensor x = argument({{batch, queries, 8}, real_}, {-1, 1, !is_guarded});
    for (Tensor& part : qkv)
      part = transpose(reshape(matmul(x, weights({8, heads * size}, 8)), {batch, queries, heads, size}), 1, 2);
  }
  if (chance(0.2)) {
    for (Tensor& part : qkv) part = reshape(part, {-1, part.dim(2), size});
  }
  const double scale = (strays() ? -1 : 1) / std::sqrt(static_cast<double>(size));
  const int64_t place = between(0, 3);
  Tensor scores = matmul(place == 0 ? qkv[0] * scale : qkv[0], transpose(place == 1 ? qkv[1] * scale : qkv[1]));
  if (place > 1) scores = place == 2 ? scores * scale : scores / (1 / scale);
  scores = kept(masked(is_16bit_float(real_) && chance(0.3) ? cast(scores, DType::f32) : scores));
  Tensor shares = softmax(scores, strays() ? -2 : -1);
  if (is_guarded) shares = where(isnan(shares), strays() ? 1 : 0, shares);
  const Tensor mixed = matmul(kept(cast(shares, real_)), qkv[2]);
  return chance(0.5) ? mixed : reshape(transpose(mixed, -3, -2), {-1, mixed.dim(-3) * size});
}

}  // namespace rabbet::test::graphs
