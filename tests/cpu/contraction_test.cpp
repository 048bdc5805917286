// Convolutions and matrix products of random sizes, layouts and epilogues, on every candidate.
#include <algorithm>
#include <map>

#include "api/backends.h"
#include "cpu/group_case.h"

namespace rabbet::detail::cpu {
namespace {

DType any_number_type(GroupCase& c) {
  return c.one_in(3) ? c.one_of({DType::f64, DType::f16, DType::bf16, DType::i8, DType::u16, DType::i32, DType::i64})
                     : DType::f32;
}

void add_epilogue(GroupCase& c, NodeId result, Layout layout) {
  const Shape shape = c.graph[result].shape;
  const DType dtype = c.graph[result].dtype;
  Shape bias = c.graph[result].is<Conv>() ? Shape(shape.size() - 1, 1) : Shape{1};
  bias[0] = c.graph[result].is<Conv>() ? shape[1] : shape.back();
  if (c.one_in(2)) result = c.graph.add(Fn::add, {result, c.input(bias, dtype, Layout::row_major)});
  if (c.one_in(2)) result = c.graph.add(Fn::add, {c.input(shape, dtype, layout), result});
  const auto literal = [&](int value) { return c.graph.add_literal(to_value(value, dtype), dtype); };
  if (c.one_in(2))
    result = c.one_in(3) ? c.graph.add(Fn::clip, {result, literal(1), literal(6)}) : c.graph.add(Fn::relu, {result});
  if (c.one_in(8)) {
    c.output(result, layout);
    result = c.graph.add(Fn::less, {result, literal(2)});
  }
  if (c.one_in(5)) {
    Shape some = shape;
    for (int64_t& size : some) size = c.one_in(2) ? size : 1;
    result = c.graph.add(Fn::multiply, {result, c.input(some, dtype, c.any_layout())});
  }
  c.output(result, layout);
}

class CpuContraction : public testing::Test {
 protected:
  void check(GroupCase& c) {
    for (const Provider* provider : providers_for(DeviceKind::cpu)) {
      const Op& op = c.group.anchor()->op;
      if (provider == &reference_provider() || (is_quantized(op) && !provider->knows_quantized(op))) continue;
      SCOPED_TRACE(provider->name());
      const std::vector<std::string> ran = c.check(*provider);
      for (const std::string& candidate : ran) ++runs[candidate];
      if (provider == &gemm_provider()) {
        EXPECT_EQ(ran, provider->candidates(c.group, device(), Tune::full));
      }
    }
  }

  void check_conv(GroupCase& c, const Conv& conv, const Shape& image, const Shape& filter, DType dtype, bool tidy) {
    const Layout layout = tidy ? Layout::channels_last : c.one_in(2) ? Layout::row_major : c.any_layout();
    const NodeId x = c.input(image, dtype, layout);
    const NodeId w = c.input(filter, dtype, c.one_in(4) ? c.any_layout() : layout);
    c.plant_nan(x);
    add_epilogue(c, c.graph.add(conv, {x, w}), tidy || c.one_in(2) ? layout : c.any_layout());
    check(c);
  }

  void expect_onednn_ran() {
    if (std::ranges::count(providers_for(DeviceKind::cpu), "onednn", &Provider::name) == 0) return;
    EXPECT_GT(runs["fused"], 20);
    EXPECT_GT(runs["two_pass"], 20);
  }

  std::map<std::string, int> runs;
};

/// Fills in the spatial axes, with room for the window.
Conv random_conv(GroupCase& c, Shape& image, Shape& filter, bool transposed, int64_t groups) {
  Conv conv{.groups = groups, .transposed = transposed};
  const int64_t axes = c.one_of({1, 2, 2, 3});
  for (int64_t axis = 0; axis < axes; ++axis) {
    filter.push_back(c.between(1, axes == 3 ? 2 : 4));
    conv.window.stride.push_back(c.one_of({1, 1, 2, 3}));
    conv.window.dilation.push_back(c.one_of({1, 1, 1, 2}));
    const int64_t span = (filter.back() - 1) * conv.window.dilation.back() + 1;
    conv.window.before.push_back(c.between(0, c.one_in(8) ? span : span - 1));
    conv.window.after.push_back(c.between(0, span - 1));
    conv.output_padding.push_back(transposed ? c.between(0, conv.window.stride.back() - 1) : 0);
    const int64_t padding = conv.window.before.back() + conv.window.after.back();
    const int64_t least = std::max<int64_t>(transposed ? padding - span + 2 : span - padding, 1);
    image.push_back(least + c.between(0, axes == 1 ? 30 : axes == 2 ? 9 : 3) / (transposed ? 2 : 1));
  }
  return conv;
}

TEST_F(CpuContraction, RandomConvolutions) {
  for_each_seed(240, [&](GroupCase& c) {
    const bool transposed = c.one_in(4);
    const int64_t groups = c.one_of({1, 1, 2, 3});
    const int64_t in = c.one_of({1, 3, 8, 17, 50});
    const int64_t out = c.one_of({1, 5, 16, 32});
    Shape image{c.between(1, 2), in * groups};
    Shape filter = transposed ? Shape{in * groups, out} : Shape{out * groups, in};
    const Conv conv = random_conv(c, image, filter, transposed, groups);
    check_conv(c, conv, image, filter, any_number_type(c), c.one_in(2));
  });
  expect_onednn_ran();
}

TEST_F(CpuContraction, TransposedConvolutionsWithOneGroup) {
  for_each_seed(150, [&](GroupCase& c) {
    Shape image{c.between(1, 2), c.one_of({1, 3, 8})};
    Shape filter{image[1], c.one_of({1, 5, 32})};
    const Conv conv = random_conv(c, image, filter, true, 1);
    check_conv(c, conv, image, filter, any_number_type(c), c.one_in(2));
  });
  EXPECT_GT(runs["phases"], 15);
}

TEST_F(CpuContraction, DepthwiseConvolutions) {
  for_each_seed(120, [&](GroupCase& c) {
    Shape image{c.between(1, 2), c.one_of({2, 8, 19, 48, 300})};
    Shape filter{image[1], 1};
    const Conv conv = random_conv(c, image, filter, false, image[1]);
    check_conv(c, conv, image, filter, c.one_of({DType::f32, DType::f32, DType::f16}), c.one_in(2));
  });
  EXPECT_EQ(runs["depthwise"], 120);
}

TEST_F(CpuContraction, TheLayersOfImageNetworks) {
  for_each_seed(60, [&](GroupCase& c) {
    const int64_t size = c.one_of({1, 3, 3});
    const int64_t pad = size / 2;
    const Conv conv{{{1, 1}, {1, 1}, {pad, c.between(0, pad)}, {c.between(0, pad), pad}}, 1, false, {0, 0}};
    const Shape image{c.between(1, 2), size == 1 ? c.one_of({64, 400}) : c.one_of({16, 48}), c.between(2, 13),
                      c.between(2, 13)};
    check_conv(c, conv, image, {c.one_of({32, 64}), image[1], size, size}, DType::f32, true);
  });
  EXPECT_GT(runs["winograd"], 10);
}

std::pair<Shape, Shape> random_matrices(GroupCase& c) {
  Shape a;
  Shape b;
  for (int64_t axes = c.between(0, 2); axes > 0; --axes) {
    const int64_t size = c.between(1, 3);
    a.push_back(c.one_in(4) ? 1 : size);
    b.push_back(c.one_in(2) ? 1 : size);
  }
  // Each is sometimes long enough for several blocks.
  Shape sizes{c.one_of({1, 2, 5, 6, 7, 23}), c.one_of({1, 3, 16, 32, 35}), c.one_of({1, 2, 7, 20})};
  if (c.one_in(2)) sizes[c.between(0, 2)] = c.one_of({250, 288, 401, 1056});
  a.insert(a.end(), {sizes[0], sizes[2]});
  b.insert(b.end(), {sizes[2], sizes[1]});
  return {a, b};
}

TEST_F(CpuContraction, RandomMatrixProducts) {
  for_each_seed(240, [&](GroupCase& c) {
    const auto [a, b] = random_matrices(c);
    const DType dtype = any_number_type(c);
    const auto layout = [&] { return c.one_in(2) ? Layout::row_major : c.any_layout(); };
    const NodeId left = c.input(a, dtype, layout());
    const NodeId right = c.input(b, dtype, layout());
    c.plant_nan(c.one_of({left, right}));
    add_epilogue(c, c.graph.add(MatMul{}, {left, right}), layout());
    check(c);
  });
  expect_onednn_ran();
  EXPECT_GT(runs["dot"], 10);
  EXPECT_GT(runs["packed"], 3);
}

/// Mostly the ends of the range, where two products overflow 16 bits.
NodeId extreme_codes(GroupCase& c, const Shape& shape, Layout layout) {
  const DType dtype = c.one_of({DType::i8, DType::u8});
  const int64_t least = dtype == DType::i8 ? -128 : 0;
  return c.input(shape, dtype, layout, [&] { return least + c.one_of<int64_t>({0, 255, 255, c.between(0, 255)}); });
}

/// The sums themselves, or those as codes again. The scale is a power of two, so that nothing is rounded twice.
void add_integer_epilogue(GroupCase& c, NodeId sums, Layout layout) {
  if (c.one_in(2)) {
    add_epilogue(c, sums, layout);
    return;
  }
  const auto number = [&](double value) { return c.graph.add_literal({.real = value}, DType::f32); };
  const NodeId scaled = c.graph.add(Fn::quantize, {c.graph.add_cast(sums, DType::f32), number(2048), number(3)});
  c.output(c.graph.add_cast(scaled, c.one_of({DType::i8, DType::u8})), layout);
}

TEST_F(CpuContraction, MatrixProductsOfBytesAreExact) {
  for_each_seed(180, [&](GroupCase& c) {
    const auto [a, b] = random_matrices(c);
    const auto layout = [&] { return c.one_in(2) ? Layout::row_major : c.any_layout(); };
    const NodeId left = extreme_codes(c, a, layout());
    const NodeId right = extreme_codes(c, b, layout());
    add_integer_epilogue(c, c.graph.add(MatMul{.widens = true}, {left, right}), layout());
    check(c);
  });
  EXPECT_EQ(runs["blocked"], 180);
  EXPECT_GT(runs["packed"], 3);
}

TEST_F(CpuContraction, ConvolutionsOfBytesAreExact) {
  for_each_seed(120, [&](GroupCase& c) {
    const bool transposed = c.one_in(8);
    const int64_t groups = c.one_of({1, 1, 1, 3});
    const int64_t in = c.one_of({1, 3, 8, 17, 101});
    const int64_t out = c.one_of({1, 5, 16, 32});
    Shape image{c.between(1, 2), in * groups};
    Shape filter = transposed ? Shape{in * groups, out} : Shape{out * groups, in};
    Conv conv = random_conv(c, image, filter, transposed, groups);
    conv.widens = true;
    const auto layout = [&] { return c.one_in(2) ? Layout::channels_last : c.any_layout(); };
    const NodeId x = extreme_codes(c, image, layout());
    const NodeId w = extreme_codes(c, filter, layout());
    add_integer_epilogue(c, c.graph.add(conv, {x, w}), layout());
    check(c);
  });
  EXPECT_EQ(runs["blocked"], 120);
}

TEST_F(CpuContraction, NarrowFloatsWidenToF32) {
  for_each_seed(30, [&](GroupCase& c) {
    const auto [a, b] = random_matrices(c);
    const DType dtype = c.one_of({DType::f8e4m3, DType::f8e5m2, DType::f16});
    const NodeId left = c.input(a, dtype, c.any_layout());
    const NodeId right = c.input(b, dtype, c.any_layout());
    add_epilogue(c, c.graph.add(MatMul{.widens = true}, {left, right}), Layout::row_major);
    check(c);
  });
  EXPECT_EQ(runs["blocked"], 30);
}

TEST_F(CpuContraction, ProductsWithPackedWeights) {
  for_each_seed(300, [&](GroupCase& c) {
    const BlockFormat format{c.one_of({2, 4, 4, 8}), c.one_of({16, 32, 32, 48, 256})};
    const int64_t n = c.one_of({1, 5, 16, 32, 35});
    const int64_t k = c.one_in(3) ? c.one_of({1, 7, 45, 401}) : format.block * c.one_of({1, 3, 9});
    const int64_t blocks = ceil_div(k, format.block);
    const Shape rows =
        c.one_of<Shape>({{k}, {1, 1, k}, {2, k}, {3, k}, {2, 2, k}, {5, k}, {3, 7, k}, {k < 50 ? 260 : 13, k}});
    const DType dtype = c.one_of({DType::f32, DType::f32, DType::f16, DType::bf16});
    std::vector operands{c.input(rows, dtype, c.one_in(2) ? Layout::row_major : c.any_layout()),
                         c.input({n, blocks, format.block * format.bits / 8}, DType::u8, Layout::row_major, 0, 255),
                         c.input({n, blocks}, dtype, Layout::row_major)};
    if (c.one_in(2))
      operands.push_back(
          c.input({n, blocks}, c.one_of({dtype, DType::u8}), Layout::row_major, 0, (1 << format.bits) - 1));
    if (c.one_in(2)) {
      for (const NodeId id : std::span(operands).subspan(1)) std::get<Input>(c.graph[id].op).constant = true;
    }
    if (c.one_in(4)) c.plant_nan(operands[0]);
    const NodeId product = c.graph.add(PackedMatMul{format}, operands);
    const Layout layout = c.one_in(4) ? c.any_layout() : Layout::row_major;
    // A 16-bit sum of this size is rounded, and the epilogue need not see that.
    dtype == DType::f32 ? add_epilogue(c, product, layout) : c.output(product, layout);
    check(c);
  });
  EXPECT_EQ(runs["blocked"], 300);
  EXPECT_GT(runs["packed"], 0);
}

}  // namespace
}  // namespace rabbet::detail::cpu
