// The tile interpreter on shapes that end in the middle of tiles, and that are shared among threads.
#include "cpu/group_case.h"

namespace rabbet::detail::cpu {
namespace {

Shape random_shape(GroupCase& c, int64_t least_rank = 1) {
  Shape shape(c.between(least_rank, 4));
  for (int64_t& size : shape) size = c.one_of({1, 2, 3, 5, 9, 18});
  int64_t& longer = shape[c.between(0, static_cast<int64_t>(shape.size()) - 1)];
  longer = 1;
  longer =
      std::min<int64_t>(c.one_of({1, 17, 70, 1025, 2500, 70000}), (c.one_in(8) ? 140000 : 8000) / element_count(shape));
  return shape;
}

Shape partly_broadcast(GroupCase& c, Shape shape) {
  for (int64_t& size : shape) size = c.one_in(2) ? size : 1;
  return shape;
}

DType any_type(GroupCase& c) { return c.one_in(2) ? DType::f32 : static_cast<DType>(c.between(0, 12)); }

int64_t any_axis(GroupCase& c, const Shape& shape) { return c.between(0, static_cast<int64_t>(shape.size()) - 1); }

void expect_right(GroupCase& c) { EXPECT_EQ(c.check(fused_provider()).size(), 1); }

/// Sometimes with more work after it.
void expect_fetched_right(GroupCase& c, NodeId result) {
  if (c.one_in(2)) {
    const Node node = c.graph[result];
    result = c.graph.add(Fn::maximum, {result, c.input(partly_broadcast(c, node.shape), node.dtype, c.any_layout())});
  }
  c.output(result, c.any_layout());
  expect_right(c);
}

TEST(CpuFused, ChainsOverMixedLayoutsAndTypes) {
  for_each_seed(120, [](GroupCase& c) {
    const Shape shape = random_shape(c);
    const Layout layout = c.any_layout();
    const DType dtype = any_type(c);
    std::vector<NodeId> values{c.input(shape, dtype, layout)};
    for (int64_t links = c.between(1, 5); links > 0; --links) {
      const NodeId other = c.one_in(3)   ? values[c.between(0, static_cast<int64_t>(values.size()) - 1)]
                           : c.one_in(4) ? c.graph.add_literal(to_value(2, dtype), dtype)
                                         : c.input(partly_broadcast(c, shape), any_type(c), c.any_layout(), 0);
      const Fn fn = c.one_of({Fn::add, Fn::multiply, Fn::minimum, Fn::less, Fn::cast, Fn::copy});
      values.push_back(fn == Fn::cast   ? c.graph.add(Elementwise{fn, any_type(c)}, {values.back()})
                       : fn == Fn::copy ? c.graph.add(fn, {values.back()})
                                        : c.graph.add(fn, {values.back(), other}));
      if (links == 1 || c.one_in(4)) c.output(values.back(), c.one_in(2) ? layout : c.any_layout());
    }
    expect_right(c);
  });
}

Axes some_axes(GroupCase& c, const Shape& shape) {
  Axes axes = row_major_order(shape.size());
  const int64_t certain = any_axis(c, shape);
  std::erase_if(axes, [&](int64_t axis) { return axis != certain && c.one_in(2); });
  return axes;
}

TEST(CpuFused, EveryReductionAlongAnyAxes) {
  for_each_seed(180, [](GroupCase& c) {
    const Shape shape = random_shape(c);
    const auto kind = static_cast<Reduction>(c.between(0, 7));
    const DType dtype = any_type(c);
    const NodeId x = kind == Reduction::prod ? c.input(shape, dtype, c.any_layout(), -1, 1)
                                             : c.input(shape, dtype, c.any_layout(), -100, 100);
    if (c.one_in(2)) c.plant_nan(x);
    const DType operand_type = kind >= Reduction::any ? DType::boolean : dtype;
    c.output(c.graph.add(Reduce{kind, some_axes(c, shape), operand_type}, {x}), c.any_layout());
    expect_right(c);
  });
}

TEST(CpuFused, ReductionsThatDependOnEachOther) {
  for_each_seed(120, [](GroupCase& c) {
    const Shape shape = random_shape(c);
    const Axes axes = some_axes(c, shape);
    const DType dtype = c.one_of({DType::f32, DType::f32, DType::f64, DType::i32});
    const Layout layout = c.any_layout();
    Graph& graph = c.graph;
    const NodeId x =
        graph.add(Fn::add, {c.input(shape, dtype, layout), c.input(partly_broadcast(c, shape), dtype, layout)});
    const NodeId top = graph.add(Reduce{Reduction::max, axes, dtype}, {x});
    const NodeId below = graph.add(Fn::subtract, {x, top});
    const NodeId total = graph.add(Reduce{Reduction::sum, axes, dtype}, {below});
    const NodeId scaled = graph.add(Fn::multiply, {c.input(graph[top].shape, dtype, c.any_layout()), top});
    const NodeId both = graph.add(Fn::add, {total, scaled});
    c.output(graph.add(Fn::add, {below, both}), layout);
    for (const NodeId also : {x, top, both}) {
      if (c.one_in(4)) c.output(also, c.any_layout());
    }
    expect_right(c);
  });
}

TEST(CpuFused, ScansAndSorts) {
  for_each_seed(60, [](GroupCase& c) {
    const Shape shape = random_shape(c);
    const DType dtype = any_type(c);
    const NodeId x = c.input(shape, dtype, c.any_layout(), -100, 100);
    if (c.one_in(2)) c.plant_nan(x);
    const int64_t axis = any_axis(c, shape);
    const Op op = c.one_in(2) ? Op(Scan{axis, is_floating(dtype) ? dtype : DType::i64}) : ArgSort{axis, c.one_in(2)};
    c.output(c.graph.add(op, {x}), c.any_layout());
    expect_right(c);
  });
}

TEST(CpuFused, PadsAndConcats) {
  for_each_seed(120, [](GroupCase& c) {
    Shape shape = random_shape(c);
    const DType dtype = any_type(c);
    std::vector<NodeId> operands{c.input(shape, dtype, c.any_layout(), -100, 100)};
    if (c.one_in(2)) {
      Pad pad{.mode = static_cast<PadMode>(c.between(0, 3))};
      for (const int64_t size : shape) {
        pad.before.push_back(c.one_in(2) ? 0 : c.between(0, element_count(shape) / size < 2000 ? 4 : 1));
        pad.after.push_back(c.between(0, 1));
      }
      operands.push_back(c.graph.add_literal(to_value(7, dtype), dtype));
      expect_fetched_right(c, c.graph.add(pad, operands));
      return;
    }
    const int64_t axis = any_axis(c, shape);
    for (int64_t parts = c.between(1, 3); parts > 0; --parts) {
      shape[axis] = c.between(1, shape[axis]);
      operands.push_back(c.input(shape, dtype, c.any_layout(), -100, 100));
    }
    expect_fetched_right(c, c.graph.add(Concat{axis}, operands));
  });
}

TEST(CpuFused, GathersAndScatters) {
  for_each_seed(120, [](GroupCase& c) {
    const Shape shape = random_shape(c);
    const DType dtype = any_type(c);
    const int64_t axis = any_axis(c, shape);
    const NodeId data = c.input(shape, dtype, c.any_layout());
    Shape places = partly_broadcast(c, shape);
    places[axis] = c.between(1, 4);
    const NodeId indices =
        c.input(places, c.one_of({DType::i32, DType::i64}), c.any_layout(), -shape[axis], shape[axis] - 1);
    if (c.one_in(2)) {
      expect_fetched_right(c, c.graph.add(Gather{axis}, {data, indices}));
      return;
    }
    Shape updates = partly_broadcast(c, shape);
    updates[axis] = places[axis];
    const Scatter scatter{axis, static_cast<ScatterMode>(c.between(0, 4))};
    expect_fetched_right(c, c.graph.add(scatter, {data, indices, c.input(updates, dtype, c.any_layout())}));
  });
}

TEST(CpuFused, Pools) {
  for_each_seed(120, [](GroupCase& c) {
    Pool pool{.kind = static_cast<Pooling>(c.between(0, 2)), .ceil_mode = c.one_in(2)};
    Shape shape{c.between(1, 2), c.one_of({1, 3, 20})};
    for (int64_t axes = c.between(1, 3), axis = 0; axis < axes; ++axis) {
      pool.size.push_back(c.between(1, 3));
      pool.window.stride.push_back(c.between(1, 3));
      pool.window.dilation.push_back(c.one_of({1, 1, 2}));
      pool.window.before.push_back(c.between(0, 2));
      pool.window.after.push_back(c.between(0, 2));
      shape.push_back(c.between(5, axes == 1 ? 1500 : axes == 2 ? 20 : 6));
    }
    const DType dtype = pool.kind == Pooling::max ? any_type(c) : c.one_of({DType::f32, DType::f64});
    const NodeId x = c.input(shape, dtype, c.any_layout(), -100, 100);
    c.plant_nan(x);
    expect_fetched_right(c, c.graph.add(pool, {x}));
  });
}

}  // namespace
}  // namespace rabbet::detail::cpu
