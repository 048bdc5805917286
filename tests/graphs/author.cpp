// Shapes, data and single operations. A call's arguments draw at most once between them, or within braces: compilers
// evaluate them in different orders.
#include "graphs/author.h"

#include <algorithm>
#include <cmath>

#include "api/backends.h"
#include "api/composites.h"
#include "graphs/range.h"
#include "passes/passes.h"

namespace rabbet::test::graphs {

Sample random_sample(std::uint64_t seed) { return Author(seed).write(); }

Author::Author(std::uint64_t seed)
    : Dice(seed),
      sample_{.seed = seed},
      real_(one_of({DType::f32, DType::f32, DType::f32, DType::f32, DType::f16, DType::f16, DType::bf16, DType::f64})),
      has_specials_(chance(0.3)),
      magnitude_(seed % 14 == 13 ? one_of({1e3, 1e-3}) : 1),
      trace_(cpu_device()) {
  if (real_ == DType::f32 && chance(0.45))
    sample_.precision = one_of({Precision::f16, Precision::f16, Precision::f16, Precision::bf16, Precision::tf32});
}

Sample Author::write() {
  const bool has_pattern = chance(0.65);
  if (!has_pattern || chance(0.2)) kept(argument({any_shape(), chance(0.5) ? real_ : any_dtype()}, {}));
  const int64_t steps = has_pattern ? between(1, 3) : between(1, 7);
  const int64_t pattern_step = has_pattern ? static_cast<int64_t>(!values_.empty() && steps > 1) : -1;
  for (int64_t step = 0, tries = 0; step < steps && tries < 50; ++tries) {
    try {
      const Tensor value = step == pattern_step ? any_pattern() : any_operation(earlier());
      if (value.size() > 1 << 16) continue;
      kept(value);
      ++step;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the operation refused its operands, so try another
    }
  }
  Tensors outputs{values_.back()};
  while (chance(0.3)) outputs.push_back(values_[between(0, std::ssize(values_) - 1)]);
  sample_.graph = inline_composites(trace_.finish(outputs).graph, {.decompose = decompose}, {});

  for (size_t output = 0; output < outputs.size(); ++output) {
    for (size_t target = 0; target < sample_.arguments.size(); ++target) {
      const Tensor& argument = sample_.arguments[target];
      const bool fits =
          argument.spec() == outputs[output].spec() && !may_overlap_itself(argument.shape(), argument.strides());
      if (fits && chance(0.25) && sample_.writes.emplace(target, output).second) break;
    }
  }
  return sample_;
}

int64_t Author::length() { return chance(0.015) ? 0 : one_of({1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9}); }

int64_t Author::width() {
  return chance(0.7) ? one_of({8, 8, 16, 16, 24, 32, 64}) : one_of({1, 2, 3, 4, 5, 12, 17, 33});
}

Shape Author::any_shape() {
  Shape shape(one_of({0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5}));
  for (int64_t& size : shape) size = length();
  if (!shape.empty() && element_count(shape) <= 40 && chance(0.4))
    shape[between(0, std::ssize(shape) - 1)] = one_of({16, 31, 32, 33, 64, 65, 128, 257});
  return element_count(shape) <= 3000 ? shape : any_shape();
}

Shape Author::broadcastable_to(Shape shape) {
  if (chance(0.5)) return shape;
  for (int64_t& size : shape) size = chance(0.5) ? 1 : size;
  shape.erase(shape.begin(), shape.begin() + (chance(0.5) ? between(0, std::ssize(shape)) : 0));
  return shape;
}

Axes Author::any_order(int64_t rank) {
  Axes order = row_major_order(rank);
  shuffle(order);
  return order;
}

Value Author::draw(DType dtype, const Spread& spread, double special_share, bool is_coarse) {
  if (dtype == DType::boolean) return {.whole = static_cast<int64_t>(chance(0.7))};
  if (!is_floating(dtype)) {
    if (chance(special_share)) return chance(0.5) ? lowest_value(dtype) : highest_value(dtype);
    const auto low = static_cast<int64_t>(is_signed_integer(dtype) ? spread.low : std::max(spread.low, 0.0));
    const int64_t stretch = spread.may_be_special ? 4 : 1;
    return {.whole = between(stretch * low, stretch * static_cast<int64_t>(spread.high))};
  }
  if (chance(special_share)) return {.real = one_of({std::nan(""), std::nan(""), infinity, -infinity, 0.0, -0.0})};
  const double place = is_coarse ? static_cast<double>(between(0, 8)) / 8 : fraction();
  return {.real = spread.low + (spread.high - spread.low) * place};
}

Tensor Author::stored(const TensorSpec& spec, const Spread& spread, bool is_plain) {
  const Shape& shape = spec.shape;
  const int64_t count = element_count(shape);
  Strides strides = row_major_strides(shape);
  int64_t offset = 0;
  if (!is_plain && count > 0) {
    Axes order = chance(0.5) ? any_order(std::ssize(shape)) : row_major_order(shape.size());
    if (shape.size() > 2 && chance(0.4)) order = channels_last_order(shape.size());
    Shape roomy = shape;
    for (int64_t& size : roomy) size += chance(0.15) ? one_of({1, 8}) : 0;
    strides = dense_strides(roomy, order);
    const int64_t step = chance(0.1) ? 2 : 1;
    for (int64_t& stride : strides) stride *= chance(0.12) ? one_of({-step, -step, int64_t{0}}) : step;
    offset = one_of({0, 0, 0, 1, 2, 3, 4}) - extent_of(shape, strides).begin;
  }
  const int64_t cells = count == 0 ? 0 : offset + extent_of(shape, strides).end;
  const bool is_special = has_specials_ && spread.may_be_special && chance(0.6);
  const double share = is_special ? std::min(0.3, 2.5 / static_cast<double>(count + 1)) : 0;
  const bool is_coarse = chance(0.15);  // for ties, and values right on a step
  const size_t bytes = size_of(spec.dtype);
  std::vector<std::byte> data(cells * bytes);
  for (int64_t i = 0; i < cells; ++i)
    store_value(spec.dtype, draw(spec.dtype, spread, share, is_coarse), &data[i * bytes]);

  const Trace::Pause pause;
  TensorImpl view = impl_of(from_bytes(data, {cells}, spec.dtype, Device::cpu()));
  view.shape = shape;
  view.strides = strides;
  view.data += offset * static_cast<int64_t>(bytes);
  return Access::tensor(std::move(view));
}

Tensor Author::argument(const TensorSpec& spec, const Spread& spread) {
  return trace_.input(impl_of(sample_.arguments.emplace_back(stored(spec, spread, chance(0.55)))));
}

Tensor Author::constant(const TensorSpec& spec, const Spread& spread) {
  const Tensor values = stored(spec, spread, chance(0.8));
  return trace_.record(Reshape{spec.shape}, {&values, 1});
}

Tensor Author::leaf(const TensorSpec& spec, const Spread& spread) {
  return chance(0.5) ? argument(spec, spread) : constant(spec, spread);
}

/// They are finite: kernels multiply padding by them, and the reference does not.
Tensor Author::weights(const Shape& shape, int64_t depth) {
  const double reach = 1.5 / std::sqrt(static_cast<double>(std::max<int64_t>(depth, 1)));
  const Spread spread{-reach, reach, false};
  return strays() ? argument({shape, real_}, spread) : constant({shape, real_}, spread);
}

Tensor Author::indices(const Shape& shape, int64_t size) {
  const DType dtype = size > 100 ? DType::i64 : one_of({DType::i64, DType::i64, DType::i32, DType::i8, DType::u16});
  return leaf({shape, dtype}, {static_cast<double>(-size), static_cast<double>(size - 1), false});
}

Tensor Author::operand(const Shape& shape, DType dtype) {
  for (const Tensor& value : values_) {
    if (value.shape() == shape && chance(0.5)) return cast(value, dtype);
    if (value.size() == element_count(shape) && chance(0.2)) return reshape(cast(value, dtype), shape);
  }
  const double reach = is_floating(dtype) ? 2 * magnitude_ : 2;
  return kept(argument({shape, dtype}, {-reach, reach}));
}

Tensor Author::earlier() { return chance(0.8) ? values_.back() : values_[between(0, std::ssize(values_) - 1)]; }

Tensor Author::any_operation(const Tensor& x) {
  const int64_t kind = between(0, 19);
  if (kind < 7) return map(x);
  if (kind < 8) return cast(x, any_dtype());
  if (kind < 12) return view(x);
  if (kind < 15) return reduce(x);
  if (kind < 18) return fetch(x);
  if (kind < 19) return x.rank() >= 3 ? pool(x) : activation(x);
  Shape other = broadcastable_to(x.shape());
  other.resize(std::max<size_t>(other.size(), 2));
  other.end()[-2] = x.dim(-1);
  other.back() = length();
  return matmul(x, leaf({other, x.dtype()}, {}));
}

Tensor Author::map(const Tensor& x) {
  auto fn = chance(0.35) ? one_of({Fn::add, Fn::subtract, Fn::multiply, Fn::where, Fn::maximum})
                         : static_cast<Fn>(between(static_cast<int>(Fn::add), static_cast<int>(Fn::random_bits)));
  if (fn >= Fn::quantize && fn <= Fn::extract_bits)
    fn = Fn::fma;  // those take only what `quantized_product` gives them
  Tensors operands{x};
  DType common = x.dtype();
  while (std::ssize(operands) < info_of(fn).operands) {
    const TensorSpec spec{broadcastable_to(x.shape()), strays() ? any_dtype() : x.dtype()};
    const int64_t kind = between(0, 9);
    const Tensor other = kind < 2
                             ? number_tensor(one_of({0.0, 1.0, 2.0, 2.0, 3.0, -1.0, 0.5}), compute_type(spec.dtype))
                         : kind < 4 ? constant(spec, {})
                         : kind < 5 ? broadcast_to(leaf(spec, {}), x.shape())
                                    : operand(spec.shape, spec.dtype);
    common = promote(common, spec.dtype);
    operands.insert(operands.begin() + between(0, std::ssize(operands)), other);
  }
  if (fn == Fn::where) operands[0] = chance(0.5) ? x > 0 : leaf({broadcastable_to(x.shape()), DType::boolean}, {});
  return dispatch(Elementwise{fn, operand_type_for(fn, common)}, operands);
}

Tensor Author::view(const Tensor& x) {
  const int64_t axis = axis_of(x);
  Shape shape = x.shape();
  switch (between(0, 7)) {
    case 0:
    case 1: return permute(x, any_order(x.rank()));
    case 2: {
      const Shape bounds{between(0, x.dim(axis) - 1), between(1, x.dim(axis) + 2), one_of({1, 1, 2, 3})};
      return slice(x, axis, bounds[0], bounds[0] + bounds[1], bounds[2]);
    }
    case 3: return chance(0.5) ? flip(x, axis) : select(x, axis, between(-1, x.dim(axis) - 1));
    case 4: shape.insert(shape.begin() + axis, between(1, 3)); return broadcast_to(unsqueeze(x, axis), shape);
    case 5: return chance(0.5) ? clone(x) : channels_last(x);
    default: break;
  }
  shape = {x.size()};
  for (int64_t cut = between(0, 5); cut > 0; --cut) {
    const int64_t factor = one_of({1, 2, 2, 3, 4, 5, 8});
    if (shape[0] % factor != 0) continue;
    shape[0] /= factor;
    shape.insert(shape.begin() + between(1, std::ssize(shape)), factor);
  }
  return reshape(x, shape);
}

Tensor Author::reduce(const Tensor& x) {
  const int64_t axis = chance(0.4) ? -1 : axis_of(x);
  Axes axes = any_order(x.rank());
  axes.resize(between(0, x.rank()));
  if (chance(0.5)) axes = {axis};
  const bool flag = chance(0.5);
  switch (between(0, 11)) {
    case 0: return cumsum(x, axis);
    case 1: return one_of({&sort, &argsort})(x, {axis, flag});
    case 2: return one_of({&softmax, &log_softmax})(x, axis);
    case 3: return norm(x);
    case 4: return variance(x, axes, {flag});
    case 5: return x - kept(one_of({&mean, &max})(x, axes, {true}));
    default: return one_of({&sum, &sum, &mean, &prod, &min, &max, &argmin, &argmax, &any, &all})(x, axes, {flag});
  }
}

Tensor Author::fetch(const Tensor& x) {
  const int64_t axis = axis_of(x);
  const int64_t size = x.dim(axis);
  Shape shape = x.shape();
  shape[axis] = length();
  const int64_t kind = between(0, 5);
  if (kind == 0) return concat({x, chance(0.3) ? x : operand(shape, x.dtype()), x}, axis);
  if (kind == 1) {
    Shape before(shape.size());
    Shape after(shape.size());
    for (Shape* side : {&before, &after}) std::ranges::generate(*side, [&] { return one_of({0, 0, 0, 1, 2, -1}); });
    return pad(x, before, after, {static_cast<PadMode>(between(0, 3)), one_of({0, 0, 1})});
  }
  if (kind == 2) return take(x, chance(0.3) ? arange(0, size - between(0, 1)) : indices({shape[axis]}, size), axis);
  Shape places = shape;
  for (int64_t& extent : places) extent = chance(0.3) ? 1 : extent;
  const Tensor where = indices(places, size);
  if (kind == 3) return gather(x, where, axis);
  shape[axis] = places[axis];
  const Tensor updates = operand(shape, x.dtype());
  return scatter(x, where, updates, axis, static_cast<ScatterMode>(between(0, 4)));
}

Tensor Author::pool(const Tensor& x) {
  const int64_t window = between(1, 3);
  const PoolOptions options{between(1, 2), between(0, window / 2), strays() ? 2 : 1, chance(0.3), chance(0.5)};
  return one_of({&max_pool, &average_pool})(x, window, options);
}

}  // namespace rabbet::test::graphs
