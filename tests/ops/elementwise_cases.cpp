#include <array>

#include "api/dispatch.h"
#include "api/quantization.h"
#include "ops/case_list.h"

namespace rabbet::test::cases {
namespace {

using detail::dequantized, detail::quantized, detail::unpacked;

Tensor round_to_byte(const Tensor& x, const Tensor& scale, const Tensor& zero) {
  return detail::dispatch(detail::Elementwise{detail::Fn::round_to_byte, x.dtype()}, {x, scale, zero});
}

Tensor round_within(const Tensor& x, const Tensor& least, const Tensor& most) {
  return detail::dispatch(detail::Elementwise{detail::Fn::round_within, x.dtype()}, {x, least, most});
}

constexpr std::array all_types{boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64};

bool takes(const Call& call, DType dtype) {
  try {
    graph_of({.call = call, .arguments = std::vector<Argument>(3, {{{2}, dtype}})});
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Runs a function on special values. It gets f32, f64 and i64, and half of the other types that it takes, by turns.
class Functions {
 public:
  explicit Functions(CaseList& list) : list_(list) {}

  void operator()(const Call& call, Accuracy accuracy) { add(call, accuracy, false); }
  /// For a function that converts integers to floats first: one such type is enough.
  void real(const Call& call, Accuracy accuracy) { add(call, accuracy, true); }

 private:
  void add(const Call& call, Accuracy accuracy, bool converts) {
    ++turn_;
    const Pattern x = in({19, 31}, special);
    for (size_t i = 0; i < all_types.size(); ++i) {
      const DType dtype = all_types.at(i);
      const bool chosen = converts && !is_floating(dtype)
                              ? i == turn_ % 9
                              : dtype == f32 || dtype == f64 || dtype == i64 || dtype == boolean || i % 2 == turn_ % 2;
      if (!chosen || !takes(call, dtype)) continue;
      if (call.text.ends_with("c)")) {
        list_.add(call, {x, x, x}, {dtype}, {accuracy});
      } else if (call.text.ends_with("b)")) {
        list_.add(call, {x, x}, {dtype}, {accuracy});
      } else {
        list_.add(call, {x}, {dtype}, {accuracy});
      }
    }
  }

  CaseList& list_;
  size_t turn_ = 0;
};

void add_functions(CaseList& list) {
  list.begin("elementwise", rounded);
  Functions function(list);
  function(CALL(add(a, b)), rounded);
  function(CALL(subtract(a, b)), rounded);
  function(CALL(multiply(a, b)), rounded);
  function.real(CALL(divide(a, b)), rounded);
  function(CALL(floor_divide(a, b)), rounded);
  function(CALL(trunc_divide(a, b)), rounded);
  function(CALL(remainder(a, b)), rounded);
  function(CALL(fmod(a, b)), exact);
  function(CALL(pow(a, b)), rounded);
  function(CALL(fma(a, b, c)), rounded);
  function(CALL(minimum(a, b)), exact);
  function(CALL(maximum(a, b)), exact);
  function(CALL(clip(a, b, c)), exact);
  function(CALL(where(a, b, c)), exact);
  function.real(CALL(atan2(a, b)), rounded);

  function(CALL(equal(a, b)), exact);
  function(CALL(not_equal(a, b)), exact);
  function(CALL(less(a, b)), exact);
  function(CALL(less_equal(a, b)), exact);
  function(CALL(greater(a, b)), exact);
  function(CALL(greater_equal(a, b)), exact);
  function.real(CALL(isnan(a)), exact);
  function.real(CALL(isinf(a)), exact);
  function.real(CALL(isfinite(a)), exact);

  function(CALL(logical_and(a, b)), exact);
  function(CALL(logical_or(a, b)), exact);
  function(CALL(logical_xor(a, b)), exact);
  function(CALL(logical_not(a)), exact);
  function(CALL(bitwise_and(a, b)), exact);
  function(CALL(bitwise_or(a, b)), exact);
  function(CALL(bitwise_xor(a, b)), exact);
  function(CALL(bitwise_not(a)), exact);
  function(CALL(left_shift(a, b)), exact);
  function(CALL(right_shift(a, b)), exact);

  function(CALL(negative(a)), exact);
  function(CALL(abs(a)), exact);
  function(CALL(sign(a)), exact);
  function(CALL(square(a)), rounded);
  function.real(CALL(floor(a)), exact);
  function.real(CALL(ceil(a)), exact);
  function.real(CALL(trunc(a)), exact);
  function.real(CALL(round(a)), exact);

  function.real(CALL(reciprocal(a)), rounded);
  function.real(CALL(sqrt(a)), rounded);
  function.real(CALL(rsqrt(a)), rounded);
  function.real(CALL(exp(a)), rounded);
  function.real(CALL(expm1(a)), rounded);
  function.real(CALL(log(a)), rounded);
  function.real(CALL(log1p(a)), rounded);
  function.real(CALL(log2(a)), rounded);
  function.real(CALL(log10(a)), rounded);
  function.real(CALL(sin(a)), rounded);
  function.real(CALL(cos(a)), rounded);
  function.real(CALL(tan(a)), rounded);
  function.real(CALL(asin(a)), rounded);
  function.real(CALL(acos(a)), rounded);
  function.real(CALL(atan(a)), rounded);
  function.real(CALL(sinh(a)), rounded);
  function.real(CALL(cosh(a)), rounded);
  function.real(CALL(tanh(a)), rounded);
  function.real(CALL(asinh(a)), rounded);
  function.real(CALL(acosh(a)), rounded);
  function.real(CALL(atanh(a)), rounded);
  function.real(CALL(erf(a)), rounded);

  function(CALL(relu(a)), exact);
  function.real(CALL(leaky_relu(a, b)), rounded);
  function.real(CALL(elu(a, b)), rounded);
  function.real(CALL(sigmoid(a)), rounded);
  function.real(CALL(silu(a)), rounded);
  function.real(CALL(gelu(a)), summed);
  function.real(CALL(gelu_tanh(a)), summed);
  function.real(CALL(softplus(a)), rounded);
  function.real(CALL(hard_sigmoid(a)), summed);
  function.real(CALL(hard_swish(a)), summed);
}

void add_conversions(CaseList& list) {
  list.begin("conversion", exact);
  const Pattern x = in({19, 31}, special);
  const std::array casts{CALL(cast(a, boolean)), CALL(cast(a, i8)),  CALL(cast(a, i16)),  CALL(cast(a, i32)),
                         CALL(cast(a, i64)),     CALL(cast(a, u8)),  CALL(cast(a, u16)),  CALL(cast(a, u32)),
                         CALL(cast(a, u64)),     CALL(cast(a, f16)), CALL(cast(a, bf16)), CALL(cast(a, f32)),
                         CALL(cast(a, f64))};
  for (size_t to = 0; to < casts.size(); ++to) {
    for (size_t from = 0; from < all_types.size(); ++from) {
      const bool has_float = is_floating(all_types.at(from)) || is_floating(all_types.at(to));
      if (from != to && (has_float || (from + to) % 3 == 0)) list.add(casts.at(to), {x}, {all_types.at(from)});
    }
  }
  list.add(CALL(cast(cast(a, f16), f32)), {x}, {f32, f64});
  list.add(CALL(cast(a, f16)), {in({3, 5, 8, 8})}, {{f32, row_major, nhwc}, {u8, nhwc, row_major}});

  list.add(CALL(a + b), {x, in({19, 31}, special, i8)}, {boolean, u8, u32, u64, f16}, {rounded});
  list.add(CALL(a * b), {x, in({19, 31}, special, f16)}, {i16, i64, bf16, f32}, {rounded});
  list.add(CALL(a < b), {x, in({19, 31}, special, i32)}, {u32, f32});
  list.add(CALL(a < b), {in({19, 31}, special, u64), in({19, 31}, special, i64)});
  list.add(CALL(a == b), {in({19, 31}, special, i64), in({19, 31}, special, u64)});
  list.add(CALL(where(a, b, c)), {in({19, 31}, boolean), x, in({31}, u8)}, {i8, f16});
}

void add_numbers(CaseList& list) {
  list.begin("numbers", rounded);
  const Pattern x = in({19, 31}, special);
  list.add(CALL(a + 3), {x}, {boolean, u8, i64, f16, f32});
  list.add(CALL(3 - a), {x}, {u16, bf16, f64});
  list.add(CALL(a * 0.1), {x}, {i32, f16, f32});
  list.add(CALL(a / 3), {x}, {i8, f32});
  list.add(CALL(2.5 / a), {x}, {u8, f32});
  list.add(CALL(a % -3), {x}, {i32, f32});
  list.add(CALL(7 % a), {x}, {i16});
  list.add(CALL(floor_divide(a, -1)), {x}, {i32, i64});
  list.add(CALL(trunc_divide(a, 0)), {x}, {i32});
  list.add(CALL(a + 9007199254740993), {x}, {i64, u64});
  list.add(CALL(pow(a, 2)), {x}, {i8, f32});
  list.add(CALL(pow(a, 0.5)), {in({19, 31})}, {f32});
  list.add(CALL(pow(2, a)), {x}, {i32, f32});
  list.add(CALL(fma(a, 2, b)), {x, x}, {i32, f32});
  const Pattern quarters = in({19, 31}, f32, whole(-1200, 1200));
  list.add(CALL(quantized(a / 4, abs(b), c)), {quarters, in({31}, f32, whole(1, 2)), in({31})}, {i8, u8});
  list.add(CALL(dequantized(a, abs(b), c)), {x, in({31}, f32), in({31})}, {i8, u8});
  list.add(CALL(round_to_byte(a / 4, b / 8 - 9, b)), {quarters, in({31}, whole(0, 255))}, {f32});
  list.add(CALL(round_within(a / 4, -abs(b), b)), {quarters, in({31}, whole(0, 255))}, {f32});
  list.add(CALL(cast(unpacked(a, 4), i32)), {x}, {i8, u8});
  list.add(CALL(clip(a, 0, 6)), {x}, {i8, f16, f32});
  list.add(CALL(maximum(0, a)), {x}, {f32});
  list.add(CALL(where(a, 1, 0.5)), {x}, {boolean});
  list.add(CALL(where(a > 0, a, -1)), {x}, {i16, f16});
  list.add(CALL(leaky_relu(a)), {x}, {f16, f32});
  list.add(CALL(elu(a)), {x}, {f32});
  list.add(CALL(a == 2.5), {x}, {i32, f16});
  list.add(CALL(a != 1), {x}, {boolean, f32});
  list.add(CALL(a < 300), {x}, {u8, i8});
  list.add(CALL(-1 >= a), {x}, {u32, u64, f64});
  list.add(CALL(a < 9223372036854775807U + 1), {x}, {i64}, {.meaning = CALL(a == a)});
  list.add(CALL(a <= 0), {x}, {bf16});
  list.add(CALL((a & 6) | (~a ^ 9)), {x}, {u8, i64});
  list.add(CALL((1 << a) - (-a >> 2)), {x}, {i32});
  list.add(CALL(!a), {x}, {f32}, {.meaning = CALL(a == 0)});
}

void add_layouts(CaseList& list) {
  list.begin("layouts", rounded);
  for (const Layout layout : {row_major, nhwc, transposed, stepped, pitched, flipped, broadcast, misaligned}) {
    const Layout output = layout == broadcast ? row_major : layout;
    list.add(CALL(a - b), {in({3, 5, 7, 9}), in({3, 5, 7, 9})}, {{f32, layout}, {i8, layout, output}});
    list.add(CALL(a - b), {in({2, 8, 16, 48}), in({2, 8, 16, 48}, row_major)},
             {{f16, layout}, {f32, layout, output}, {f64, layout}});
    list.add(CALL(a > b), {in({2, 8, 16, 48}), in({2, 8, 16, 48})}, {{f32, row_major, output}});
  }
  list.add(CALL(a * b), {in({}), in({})}, {f32, {i64, misaligned, misaligned}});
  list.add(CALL(a * b), {in({1}), in({1, 1, 1})}, {f16});
  list.add(CALL(a * b), {in({0, 5}), in({5})}, {f32, {u8, transposed}});
  list.add(CALL(a * b), {in({33, 64}), in({})}, {f16, f32});
  list.add(CALL(a * b), {in({33, 64}), in({64})}, {f16, f32, {f32, misaligned}});
  list.add(CALL(a * b), {in({33, 64}), in({33, 1})}, {f16, f32});
  list.add(CALL(a * b), {in({33, 1}), in({1, 35})}, {i16, f32});
  list.add(CALL(a * b), {in({2, 16, 6, 6}), in({16, 1, 1}, captured)}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(a * b), {in({2, 1, 3, 1, 2, 1, 3, 2}), in({2, 1, 3, 1, 2, 1, 2})}, {f32, {i32, flipped}});
  list.add(CALL(a - b), {in({300007}), in({300007})}, {f32, u8, {f16, misaligned}});
  list.add(CALL(a + transpose(a)), {in({257, 257})}, {f32, u8});
  list.add(CALL(a + transpose(a)), {in({3, 128, 128})}, {f16, f32, f64});

  list.begin("chains", summed);
  const Pattern x = in({40, 56});
  list.add(CALL(tanh(a * b + c) * a), {x, x, in({56})}, {f16, bf16, f32, f64, {f32, transposed}});
  list.add(CALL(Tensors{a + b, relu(a + b) * 2, a > b}), {x, x}, {f16, f32, i32});
  list.add(CALL(Tensors{a, a, transpose(a)}), {x}, {f32});
  list.add(CALL(floor(a * b) + (a * b == c)), {x, x, x}, {f16});
  list.add(CALL(exp(reshape(transpose(a + 1), {-1})) - b), {x, in({2240})}, {f32});
  list.add(CALL(a * sqrt(abs(b) + 1)), {x, in({56}, captured)}, {f16, f32});
}

void add_writes(CaseList& list) {
  list.begin("writes", rounded);
  const Pattern x = in({24, 24});
  const auto whole_argument = [](const Call& meaning) {
    return Extras{.writes = Writes::argument, .meaning = meaning};
  };
  const auto view = [](const Call& meaning) { return Extras{.writes = Writes::view, .meaning = meaning}; };
  list.add(CALL(add(b, c, a)), {x, x, in({24})}, {f32, {f16, stepped}, {i8, misaligned}}, whole_argument(CALL(b + c)));
  list.add(CALL(add(b, c, a)), {in({24, 24}, f64), x, x}, {i32, f16}, whole_argument(CALL(cast(b + c, f64))));
  list.add(CALL(a += b), {x, x}, {f32, {bf16, transposed}, {i64, flipped}}, whole_argument(CALL(a + b)));
  list.add(CALL(a -= 1), {x}, {u8}, whole_argument(CALL(a - 1)));
  list.add(CALL(a *= a), {x}, {{f32, pitched}}, whole_argument(CALL(a * a)));
  list.add(CALL(a /= 4), {x}, {f16}, whole_argument(CALL(a / 4)));
  list.add(CALL(relu(a, a)), {x}, {f32}, whole_argument(CALL(relu(a))));
  list.add(CALL(a += transpose(a)), {in({200, 200})}, {f32}, whole_argument(CALL(a + transpose(a))));
  list.add(CALL(a -= select(a, 0, 0)), {in({200, 200})}, {i32}, whole_argument(CALL(a - select(a, 0, 0))));
  list.add(CALL(negative(flip(a, 0), a)), {in({40001})}, {f32}, whole_argument(CALL(-flip(a, 0))));
  list.add(CALL((a.fill(7), a)), {x}, {{f32, stepped}, {u8, misaligned}}, whole_argument(CALL(a * 0 + 7)));
  list.add(CALL((a.clear(), a)), {in({24, 24}, special)}, {f16}, whole_argument(CALL(zeros({24, 24}, f16, device))));
  list.add(CALL((a.copy_from(b), a)), {in({24, 24}, i16), x}, {f32, {i16, transposed}},
           whole_argument(CALL(cast(b, i16))));

  list.add(CALL((add(slice(a, 0, 0, -1), 1, slice(a, 0, 1, {})), a)), {in({40001})}, {f32, i8},
           view(CALL(concat({slice(a, 0, 0, 1), slice(a, 0, 0, -1) + 1}))));
  list.add(CALL((slice(a, 0, 0, -3).copy_from(slice(a, 0, 3, {})), a)), {in({40001})}, {f16},
           view(CALL(concat({slice(a, 0, 3, {}), slice(a, 0, -3, {})}))));
  list.add(CALL((select(a, 1, 0) *= select(a, 1, 1), a)), {in({50, 2})}, {f32},
           view(CALL(stack({select(a, 1, 0) * select(a, 1, 1), select(a, 1, 1)}, 1))));
}

}  // namespace

void add_elementwise(CaseList& list) {
  add_functions(list);
  add_conversions(list);
  add_numbers(list);
  add_layouts(list);
  add_writes(list);
}

}  // namespace rabbet::test::cases
