#include "rabbet/creation.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "api/dispatch.h"
#include "api/numbers.h"
#include "rabbet/nn.h"

namespace rabbet {

using namespace detail;

namespace {

Tensor positions(int64_t count) { return dispatch(Iota{count}, Operands{}); }

Tensor random_bits(const Tensor& counter, const Tensor& seed) {
  return dispatch(Elementwise{Fn::random_bits, DType::u64}, {counter, seed});
}

int significant_bits(DType dtype) {
  switch (dtype) {
    case DType::f8e5m2: return 3;
    case DType::f8e4m3: return 4;
    case DType::bf16: return 8;
    case DType::f16: return 11;
    case DType::f32: return 24;
    default: return 53;
  }
}

/// On [0, 1), from as many of the top bits as `dtype` holds exactly.
Tensor unit_interval(const Tensor& bits, DType dtype) {
  const int digits = significant_bits(dtype);
  return cast(bits >> (64 - digits), compute_type(dtype)) * std::ldexp(1.0, -digits);
}

/// `from_bits` turns 64 random bits an element into values.
Tensor random(std::string_view name, const Shape& shape, std::uint64_t seed, DType dtype, Device device,
              const std::function<Tensor(const Tensor& bits, const Tensor& seed)>& from_bits) {
  check_shape(name, shape);
  if (!is_floating(dtype)) fail(name, ": expects a float type, but got ", dtype);
  return dispatch(
      {name, Key().add(shape, dtype), &Access::impl(device)}, {number_tensor(seed, DType::u64)}, [&](Operands in) {
        return reshape(cast(from_bits(random_bits(positions(element_count(shape)), in[0]), in[0]), dtype), shape);
      });
}

void check_seed(std::string_view name, const Tensor& seed) {
  if (!is_integer(seed.dtype()) || seed.size() != 1) fail(name, ": the seed must be one integer, but is ", seed.spec());
}

int64_t range_length(Scalar start, Scalar stop, Scalar step, bool whole) {
  if (step.as<double>() == 0) fail("arange: the step is 0");
  // 64 bits of mantissa hold every integer, and their differences closely enough.
  const long double span = stop.as<long double>() - start.as<long double>();
  const long double steps = whole ? span / step.as<long double>() : static_cast<double>(span) / step.as<double>();
  if (!(steps < 0x1p56L)) fail("arange: too many steps from ", start.as<double>(), " to ", stop.as<double>());
  return steps > 0 ? static_cast<int64_t>(std::ceil(steps)) : 0;
}

}  // namespace

Tensor zeros(const Shape& shape, DType dtype, Device device) { return full(shape, 0, dtype, device); }
Tensor ones(const Shape& shape, DType dtype, Device device) { return full(shape, 1, dtype, device); }

Tensor full(const Shape& shape, Scalar value, DType dtype, Device device) {
  check_shape("full", shape);
  return dispatch(
      {"full", Key().add(shape), &Access::impl(device)}, {fill_value("full", value, dtype)},
      [&](Operands in) { return dispatch(Elementwise{Fn::copy, dtype}, {dispatch(Broadcast{shape}, in)}); });
}

Tensor arange(Scalar start, Scalar stop, Scalar step, DType dtype, Device device) {
  const bool whole = start.dtype() != DType::f64 && stop.dtype() != DType::f64 && step.dtype() != DType::f64;
  if (!whole && !is_floating(dtype)) fail("arange: real bounds or steps need a float type, but it is ", dtype);
  const int64_t count = range_length(start, stop, step, whole);
  const DType exact = whole ? DType::i64 : DType::f64;
  return dispatch({"arange", Key().add(count, dtype), &Access::impl(device)},
                  {number_tensor(start, exact), number_tensor(step, exact)},
                  [&](Operands in) { return cast(positions(count) * in[1] + in[0], dtype); });
}

Tensor uniform(const Shape& shape, std::uint64_t seed, DType dtype, Device device) {
  return random("uniform", shape, seed, dtype, device,
                [&](const Tensor& bits, const Tensor& /*seed*/) { return unit_interval(bits, dtype); });
}

Tensor normal(const Shape& shape, std::uint64_t seed, DType dtype, Device device) {
  return random("normal", shape, seed, dtype, device, [&](const Tensor& bits, const Tensor& key) {
    // Box and Muller's transform.
    const Tensor radius = sqrt(-2 * log(1 - unit_interval(bits, compute_type(dtype))));
    return radius * cos(2 * std::numbers::pi * unit_interval(random_bits(bits, key), compute_type(dtype)));
  });
}

Tensor derive_seed(const Tensor& seed, std::uint64_t index) {
  check_seed("derive_seed", seed);
  // The complement keeps these apart from the seeds of dropout's rows.
  return random_bits(number_tensor(~index, DType::u64), seed);
}

Tensor dropout(const Tensor& x, double probability, const Tensor& seed) {
  if (!is_floating(x.dtype())) fail("dropout: expects floats, but got ", x.spec());
  if (!(probability >= 0 && probability <= 1)) fail("dropout: the probability ", probability, " must lie in [0, 1]");
  check_seed("dropout", seed);
  if (x.rank() == 0) return squeeze(dropout(unsqueeze(x, 0), probability, seed), 0);
  return dispatch({"dropout", Key().add(probability)}, {x, seed}, [&](Operands in) {
    if (probability == 0) return clone(in[0]);
    // A seed for each row, since a plan would keep a counter for each element as a constant.
    Shape rows = in[0].shape();
    const int64_t columns = std::exchange(rows.back(), 1);
    const Tensor seeds = random_bits(reshape(positions(element_count(rows)), rows), reshape(in[1], {}));
    const Tensor kept = random_bits(positions(columns), seeds) >> 32 >= std::llround(std::ldexp(probability, 32));
    return where(kept, in[0] * (probability < 1 ? 1 / (1 - probability) : 0), 0);
  });
}

}  // namespace rabbet
