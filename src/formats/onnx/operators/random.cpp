// Random numbers. A plan gives the same bits on every run, so each of these runs alone, between two segments.
#include <bit>

#include "formats/onnx/operators/common.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

using Distribution = Tensor (*)(const Shape&, std::uint64_t, DType, Device);

/// In f32, unless f64 is wanted.
Tensor drawn(Call& call, Distribution distribution, const Shape& shape, DType wanted) {
  const DType dtype = wanted == DType::f64 ? wanted : DType::f32;
  expect_within_limit(call, shape, dtype, "noise");
  const std::optional<float> stated = call.find<float>("seed");
  const auto seed = stated ? std::optional<std::uint64_t>(std::bit_cast<std::uint32_t>(*stated)) : std::nullopt;
  return distribution(shape, call.walker().next_seed(call.node(), seed), dtype, Device::cpu());
}

template <bool is_normal, bool is_like>
Outputs trace_random(Call& call) {
  const Shape shape = is_like ? call.input(0).shape() : call.require<Integers>("shape");
  const DType dtype = type_attribute(call, "dtype", is_like ? call.input(0).dtype() : DType::f32);
  if (!is_floating(dtype)) fail("it draws floats, and no {}", to_string(dtype));
  const double offset = call.real(is_normal ? "mean" : "low", 0);
  const double factor = is_normal ? call.real("scale", 1) : call.real("high", 1) - offset;
  return cast(drawn(call, is_normal ? normal : uniform, shape, dtype) * factor + offset, dtype);
}

Outputs trace_bernoulli(Call& call) {
  const Tensor& chances = call.input(0);
  return cast(drawn(call, uniform, chances.shape(), chances.dtype()) < chances,
              type_attribute(call, "dtype", chances.dtype()));
}

/// Each draw is looked up among the running sums of the chances, by bisection.
Outputs trace_multinomial(Call& call) {
  const Tensor logits = cast(with_rank(call.input(0), 2, "input"), DType::f64);
  const Shape shape{logits.dim(0), positive(call.integer("sample_size", 1), "sample_size")};
  const DType dtype = type_attribute(call, "dtype", DType::i32);
  if (!is_integer(dtype)) fail("it draws integers, and no {}", to_string(dtype));
  const Tensor sums = cumsum(exp(logits - max(logits, {1}, {.keep_dims = true})), 1);
  const Tensor draws = drawn(call, uniform, shape, DType::f64) * slice(sums, 1, -1, {});
  Tensor found = zeros(shape, DType::i64);
  const std::int64_t last = logits.dim(1) - 1;
  for (auto step = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(last)); step > 0; step /= 2) {
    const Tensor further = minimum(found + step, last);
    found = where(gather(sums, further - 1, 1) <= draws, further, found);
  }
  return cast(found, dtype);
}

constexpr Operator random_table[] = {
    {.type = "Bernoulli", .since = 15, .trace = trace_bernoulli, .is_random = true},
    {.type = "Multinomial", .since = 7, .trace = trace_multinomial, .is_random = true},
    {.type = "RandomNormal", .since = 7, .trace = trace_random<true, false>, .is_random = true},
    {.type = "RandomNormalLike", .since = 7, .trace = trace_random<true, true>, .is_random = true},
    {.type = "RandomUniform", .since = 7, .trace = trace_random<false, false>, .is_random = true},
    {.type = "RandomUniformLike", .since = 7, .trace = trace_random<false, true>, .is_random = true},
};

}  // namespace

Operators random_operators() { return random_table; }

}  // namespace rabbet::detail::onnx
