#include "ops/case_list.h"

namespace rabbet::test::cases {
namespace {

void add_products(CaseList& list) {
  list.begin("matmul", summed);
  const Pattern left = in({40, 64});
  const Pattern right = in({64, 48});
  list.add(CALL(matmul(a, b)), {left, right}, {f16, bf16, f32, f64, i8, u8, i32, i64});
  list.add(CALL(matmul(a, b)), {in({13, 37}), in({37, 19})}, {f16, f32, f64, i16});
  list.add(CALL(matmul(a, b)), {in({131, 70}), in({70, 133})}, {f16, f32});
  for (const Layout layout : {transposed, stepped, pitched, flipped, broadcast, misaligned}) {
    list.add(CALL(matmul(a, b)), {in({40, 64}, layout), right}, {f16, f32});
    list.add(CALL(matmul(a, b)), {left, in({64, 48}, layout)}, {bf16, f32});
    if (layout != broadcast) list.add(CALL(matmul(a, b)), {left, right}, {{f32, layout, layout}});
  }
  list.add(CALL(matmul(a, b)), {left, in({64, 48}, captured)}, {f16, f32, {f32, transposed}});
  list.add(CALL(matmul(a, b)), {in({40, 64}, captured), right});
  list.add(CALL(matmul(a, b)), {left, in({64, 48}, f16)}, {i8, f32});
  list.add(CALL(matmul(a, transpose(a))), {left}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({9, 16}, spiked), in({16, 8})}, {f16, f32, i64});
  list.add(CALL(matmul(a, b)), {in({4, 8200}, whole(-3, 4)), in({8200, 8}, whole(-1, 1))}, {f16, f32}, {exact});
  list.add(CALL(matmul(a, b)), {in({1, 64}), right}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({7, 1}), in({1, 5})}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({2, 0}), in({0, 5})}, {f32, i32});
  list.add(CALL(matmul(a, b)), {in({0, 4, 3}), in({3, 5})});

  list.add(CALL(matmul(a, b)), {in({3, 16, 24}), in({3, 24, 8})},
           {f16, f32, f64, i32, {f16, transposed}, {f32, flipped}, {f32, broadcast}});
  list.add(CALL(matmul(a, b)), {in({3, 5, 7}), in({3, 7, 3})}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({2, 3, 5, 16}), in({16, 8})}, {f16, f32, {f32, pitched}, {f32, nhwc}});
  list.add(CALL(matmul(a, b)), {in({5, 16}), in({2, 3, 16, 8})}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({2, 1, 5, 16}), in({3, 16, 8})}, {f16, f32});
  list.add(CALL(matmul(a, b)), {in({6, 1, 16}), in({16, 8})}, {f32, {f16, pitched}});
  list.add(CALL(matmul(permute(a, {0, 2, 1, 3}), permute(b, {0, 2, 3, 1}))), {in({2, 10, 3, 8}), in({2, 12, 3, 8})},
           {f16, f32});
  list.add(CALL(matmul(a, b)), {in({64}), right}, {f32, {f16, stepped}});
  list.add(CALL(matmul(a, b)), {in({3, 5, 64}), in({64})}, {f16, f32});
  list.add(CALL(matvec(a, b)), {left, in({64})}, {f16, f32, i32, {f64, transposed}});
  list.add(CALL(matvec(a, b)), {in({3, 5, 7}), in({3, 7})}, {f32});
  list.add(CALL(dot(a, b)), {in({5003}, between(0, 1)), in({5003}, between(0, 1))}, {f16, f32, i64, {f64, flipped}});
  list.add(CALL(outer(a, b)), {in({13}), in({32})}, {f16, f32, i16}, {rounded});
}

void add_epilogues(CaseList& list) {
  list.begin("matmul_epilogues", summed);
  const Pattern x = in({40, 64}, between(-0.5, 0.5));
  const Pattern weight = in({64, 48}, captured);
  const Pattern bias = in({48}, captured);
  const Pattern result = in({40, 48});
  list.add(CALL(matmul(a, b) + c), {x, in({64, 48}), in({48})}, {f16, bf16, f32, f64, i32, {f16, misaligned}});
  list.add(CALL(c + matmul(a, b)), {in({3, 5, 64}), weight, bias}, {f16, f32});
  list.add(CALL(matmul(a, b) + c), {in({3, 8, 16}), in({3, 16, 8}), in({8})}, {f16, f32});
  list.add(CALL(matmul(a, b) + c), {x, weight, in({40, 1})}, {f16, f32});
  list.add(CALL(matmul(a, b) + c), {x, weight, result}, {f16, f32, {f32, transposed}});
  list.add(CALL(cast(matmul(a, b) + c, f16)), {x, weight, in({48}, f32)}, {f16});
  list.add(CALL(relu(matmul(a, b) + c)), {in({40, 64}, one_nan), weight, bias},
           {f16, f32, {f32, row_major, transposed}});
  list.add(CALL(relu(matmul(a, b) + c + d)), {x, weight, bias, result}, {f16, f32});
  list.add(CALL(gelu(matmul(a, b) + c)), {x, weight, bias}, {f16, f32});
  list.add(CALL(gelu_tanh(matmul(a, b) + c)), {x, weight, bias}, {bf16, f32});
  list.add(CALL(silu(matmul(a, b)) * c), {x, weight, result}, {f16, f32});
  list.add(CALL((matmul(a, b) + c) * d * 0.5), {x, weight, bias, bias}, {f32, f64});
  list.add(CALL(c - matmul(a, b)), {x, weight, bias});
  list.add(CALL(cast(matmul(a, b) + c, f16)), {x, weight, bias});
  list.add(CALL(Tensors{matmul(a, b), relu(matmul(a, b))}), {x, weight}, {f16, f32});
  list.add(CALL(matmul(softmax(matmul(a, transpose(b)) * 0.25), c)),
           {in({2, 3, 10, 16}), in({2, 3, 12, 16}), in({2, 3, 12, 8})}, {f16, f32});
  for (const Precision precision : {Precision::tf32, Precision::f16, Precision::bf16}) {
    list.add(CALL(matmul(relu(matmul(a, b) + c), transpose(b)) + a), {x, weight, bias}, {f32},
             {.precision = precision});
  }
}

/// Singular vectors are unique only up to their signs, so they are checked by what they must satisfy.
Tensor product_of(const Svd& parts) { return matmul(parts.u * unsqueeze(parts.s, -2), parts.vt); }

Tensors gram_matrices_of(const Svd& parts) {
  return {matmul(transpose(parts.u), parts.u) + 1, matmul(parts.vt, transpose(parts.vt)) + 1};
}

void add_decompositions(CaseList& list) {
  list.begin("svd", summed);
  for (const Pattern& x : {in({6, 6}), in({40, 7}), in({7, 40}), in({2, 3, 5, 4}), in({2, 36, 50}), in({1, 5})}) {
    list.add(CALL(svd(a).s), {x}, {f32, {f64, transposed}});
    list.add(CALL(product_of(svd(a))), {x}, {f32, f64}, {.meaning = CALL(clone(a))});
    list.add(CALL(gram_matrices_of(svd(a))), {x});
  }
  list.add(CALL(product_of(svd(a))), {in({9, 5})}, {{f32, broadcast}, {f64, flipped}}, {.meaning = CALL(clone(a))});
  list.add(CALL(svd(a).s), {in({0, 3, 3})});
}

void add_transforms(CaseList& list) {
  // Short, smooth, odd, prime, and with one large factor.
  const std::array<std::int64_t, 8> lengths{1, 2, 6, 20, 64, 45, 97, 148};
  list.begin("fft", summed);
  for (const std::int64_t n : lengths) list.add(CALL(fft(a)), {in({3, n, 2})}, {f32, {f64, transposed}});
  list.add(CALL(fft(a)), {in({2, 3, 40, 2})}, {f16, bf16, i32, {f32, flipped}});
  list.add(CALL(fft(a)), {in({0, 4, 2})});
  list.begin("ifft", summed);
  for (const std::int64_t n : lengths) list.add(CALL(ifft(a)), {in({n, 2})}, {f32, f64});
  list.add(CALL(ifft(a)), {in({2, 40, 2})}, {f16, bf16, i32});
  list.begin("rfft", summed);
  for (const std::int64_t n : lengths) list.add(CALL(rfft(a)), {in({3, n})}, {f32, {f64, transposed}});
  list.add(CALL(rfft(a)), {in({400})}, {f16, bf16, i32, {f32, flipped}});
  list.begin("irfft", summed);
  list.add(CALL(irfft(a)), {in({3, 21, 2})}, {f32, f64, f16, bf16, i32});
  list.add(CALL(irfft(a, 1)), {in({3, 9, 2})});
  list.add(CALL(irfft(a, 7)), {in({3, 9, 2})});
  list.add(CALL(irfft(a, 17)), {in({3, 9, 2})});
  list.add(CALL(irfft(a, 74)), {in({3, 9, 2})});
}

}  // namespace

void add_linalg(CaseList& list) {
  add_transforms(list);
  add_products(list);
  add_epilogues(list);
  add_decompositions(list);
}

}  // namespace rabbet::test::cases
