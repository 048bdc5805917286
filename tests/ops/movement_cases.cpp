// Operations that make or rearrange values.
#include "ops/case_list.h"

namespace rabbet::test::cases {
namespace {

void add_views(CaseList& list) {
  list.begin("views", exact);
  const Pattern x = in({4, 6, 10});
  list.add(CALL(reshape(a, {-1, 5, 2})), {x},
           {f32, {f16, transposed}, {i8, stepped}, {f64, flipped}, {i32, broadcast}});
  list.add(CALL(reshape(a, {})), {in({1, 1})});
  list.add(CALL(reshape(a, {3, 0})), {in({0, 7})});
  list.add(CALL(permute(a, {2, 0, -2})), {x}, {f32, {boolean, flipped}});
  list.add(CALL(permute(a, {0, 2, 1, 3})), {in({2, 37, 4, 16})}, {f16, f32});
  list.add(CALL(transpose(a)), {in({131, 77})}, {f32, u8, f16, i64});
  list.add(CALL(transpose(a, 0, 2)), {in({64, 3, 96})}, {f32, bf16});
  list.add(CALL(broadcast_to(a, {3, 4, 16})), {in({4, 1})}, {f32, i16});
  list.add(CALL(squeeze(a, -2)), {in({3, 1, 5})});
  list.add(CALL(unsqueeze(a, -1)), {x});
  list.add(CALL(slice(a, 1, 1, -1)), {x}, {f32, {f16, nhwc}});
  list.add(CALL(slice(a, -1, -2, -100, -3)), {x}, {f32, {i8, flipped}});
  list.add(CALL(slice(a, 2, 1, {}, 4)), {x}, {f16});
  list.add(CALL(slice(a, 0, 3, 1)), {x});
  list.add(CALL(select(a, 1, -1)), {x}, {f32, {u16, transposed}});
  list.add(CALL(flip(a, 1)), {x}, {f32, {u32, flipped}});
  list.add(CALL(split(a, {3, 0, 7}, -1)), {x}, {f32, f16});
  list.add(CALL(clone(a)), {in({19, 31}, special)}, {f32, {f16, stepped}, {bf16, transposed}, {u64, broadcast}});
  list.add(CALL(contiguous(a)), {in({2, 24, 9, 11})}, {{f32, nhwc, row_major}, {f16, nhwc, row_major}});
  list.add(CALL(channels_last(a)), {in({2, 3, 32, 32})}, {{f32, row_major, nhwc}, {u8, row_major, nhwc}});
  list.add(CALL(channels_last(a)), {in({2, 64, 7, 7})}, {{f16, row_major, nhwc}});

  list.add(CALL(concat({a, b}, 0)), {x, in({3, 6, 10})}, {f32, boolean, {i64, flipped}});
  list.add(CALL(concat({a, b, a}, 1)), {in({2, 8, 4, 4}), in({2, 16, 4, 4})}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(concat({a, b, a}, 1)), {in({2, 3, 4, 4}), in({2, 10, 4, 4})}, {{f16, nhwc}});
  list.add(CALL(concat({a, b, c}, -1)), {x, in({4, 6, 0}), in({4, 6, 3}, i8)}, {f16, {u8, stepped}});
  list.add(CALL(concat({a})), {x});
  list.add(CALL(concat({a, b, a, b, a, b, a, b, a, b, a, b, a, b, a, b, a, b, b})), {in({2, 3}), in({1, 3})});
  list.add(CALL(relu(concat({a * 2, b}, 1)) + 1), {x, x}, {f16, f32}, {rounded});
  list.add(CALL(stack({a, b, a}, -1)), {x, x}, {f32, i16});
  list.add(CALL(stack({a, b})), {in({}), in({})});

  list.add(CALL(pad(a, {0, 1, 2}, {1, 0, 3})), {x}, {f32, boolean, {f16, transposed}, {i64, flipped}});
  list.add(CALL(pad(a, {0, 2, -3}, {-1, 1, 2}, {.value = -7})), {x}, {bf16, i8});
  list.add(CALL(pad(a, {0, 0, 1, 1}, {0, 5, 1, 1})), {in({2, 3, 8, 8})}, {{f16, nhwc}, {f16, row_major, nhwc}});
  list.add(CALL(pad(a, {1, 1}, {1, 0}, {.value = 2})), {in({0, 3})});
  list.add(CALL(pad(a, {1, 0, 12}, {2, 3, 1}, {.mode = PadMode::edge})), {x}, {f32, {u8, stepped}});
  list.add(CALL(pad(a, {1, 0, 23}, {3, 13, 1}, {.mode = PadMode::reflect})), {x}, {f32, {f16, nhwc}});
  list.add(CALL(pad(a, {2, 1}, {2, 1}, {.mode = PadMode::reflect})), {in({1, 2})});
  list.add(CALL(pad(a, {1, 0, 23}, {9, 2, 1}, {.mode = PadMode::wrap})), {x}, {f32, {i32, flipped}});
}

void add_indexing(CaseList& list) {
  list.begin("indexing", exact);
  const Pattern x = in({5, 7, 8});
  list.add(CALL(take(a, b)), {in({50, 64}), in({3, 11}, i64, whole(-50, 49))}, {f32, f16, {u8, transposed}});
  list.add(CALL(take(a, b)), {in({50, 64}, captured), in({33}, i32, whole(0, 49))}, {f32, bf16});
  list.add(CALL(take(a, b, 1)), {x, in({9}, u8, whole(0, 6))}, {f32, {boolean, flipped}});
  list.add(CALL(take(a, b, -1)), {x, in({}, i16, whole(-8, -1))}, {f64});
  list.add(CALL(take(a, b, 1)), {x, in({0}, i64)});
  list.add(CALL(gather(a, b, 0)), {x, in({12, 7, 8}, i64, whole(-5, 4))}, {f32, {i64, transposed}, {f16, misaligned}});
  list.add(CALL(gather(a, b, -1)), {x, in({5, 1, 20}, i8, whole(-8, 7))}, {f32, {u16, stepped}});
  list.add(CALL(gather(a, b, 1)), {in({1, 7, 8}), in({3, 4, 8}, u64, whole(0, 6))});
  list.add(CALL(take(a, b) * 2 + c), {in({50, 64}), in({9}, i64, whole(0, 49)), in({64})}, {f16, f32}, {summed});

  // Twelve indices into seven places repeat.
  const Pattern indices = in({5, 12, 8}, i64, whole(-7, 6));
  const Pattern small = in({5, 7, 8}, whole(-3, 3));
  const Pattern updates = in({5, 12, 8}, whole(-3, 3));
  list.add(CALL(scatter(a, b, c, 1)), {x, indices, in({5, 12, 8})}, {f32, boolean, {f16, transposed}, {i64, flipped}});
  list.add(CALL(scatter(a, b, c, 1, ScatterMode::add)), {small, indices, updates}, {f32, f16, i8, f64});
  list.add(CALL(scatter(a, b, c, 1, ScatterMode::multiply)), {small, indices, updates}, {f32, i32});
  list.add(CALL(scatter(a, b, c, 1, ScatterMode::minimum)), {x, indices, in({5, 12, 8}, spiked)}, {f32, u32});
  list.add(CALL(scatter(a, b, c, 1, ScatterMode::maximum)), {in({5, 7, 8}, spiked), indices, updates}, {bf16, i64});
  list.add(CALL(scatter(a, b, c, 0)), {x, in({9, 1, 1}, u8, whole(0, 4)), in({9, 7, 8})}, {f32});
  list.add(CALL(scatter(a, b, c, -1)), {x, in({5, 7, 2}, i32, whole(-8, 7)), in({})}, {f32});
  list.add(CALL(scatter(a, b, c, 1)), {x, in({5, 0, 8}, i64), in({5, 0, 8})});
  list.add(CALL(scatter(a, b, c, 0)), {in({100}), in({6000}, i32, whole(-100, 99)), in({6000})});
  list.add(CALL(scatter(a, b, c, 0, ScatterMode::add)), {in({100}), in({6000}, i64, whole(0, 99)), in({6000})},
           {f32, i64}, {summed});
}

void add_creation(CaseList& list) {
  list.begin("creation", exact);
  list.add(CALL(zeros({3, 5}, f32, device)), {});
  list.add(CALL(zeros({2, 0}, i8, device)), {});
  list.add(CALL(ones({1001}, bf16, device)), {});
  list.add(CALL(ones({}, boolean, device)), {});
  list.add(CALL(full({7, 9}, 0.1, f16, device)), {});
  list.add(CALL(full({64}, -9007199254740993, i64, device)), {});
  list.add(CALL(arange(0, 70001, 1, i64, device)), {});
  list.add(CALL(arange(100, -20, -7, i8, device)), {});
  list.add(CALL(arange(5, 5, 1, i32, device)), {});
  list.add(CALL(arange(-1, 1, 0.125, f16, device)), {});
  list.add(CALL(arange(0.5, 10, 0.3, f32, device)), {}, {f32}, {rounded});
  list.add(CALL(a + arange(0, 12, 1, f32, device)), {in({5, 12})}, {f32}, {rounded});
  list.add(CALL(uniform({33, 65}, 7, f32, device)), {});
  list.add(CALL(uniform({1000}, 8, f16, device)), {});
  list.add(CALL(uniform({1000}, 9, bf16, device)), {}, {f32}, {summed});
  list.add(CALL(uniform({1000}, 0, f64, device)), {});
  list.add(CALL(normal({33, 65}, 7, f32, device)), {}, {f32}, {summed});
  list.add(CALL(normal({1000}, 8, f16, device)), {}, {f32}, {summed});
  list.add(CALL(normal({1000}, 9, f64, device)), {}, {f32}, {summed});
}

}  // namespace

void add_movement(CaseList& list) {
  add_views(list);
  add_indexing(list);
  add_creation(list);
}

}  // namespace rabbet::test::cases
