#include "ops/case_list.h"

namespace rabbet::test::cases {
namespace {

/// Sums of these are exact in any order, so one lost element among 300,000 shows.
constexpr Values small = whole(-3, 4);

void add_kinds(CaseList& list) {
  list.begin("reductions", summed);
  const Pattern x = in({6, 35, 12});
  const Pattern ties = in({6, 35, 12}, whole(0, 5));
  const Pattern spikes = in({6, 35, 12}, spiked);
  list.add(CALL(sum(a, {1})), {x}, {boolean, i8, u8, i32, u64, f16, bf16, f32, f64});
  list.add(CALL(sum(a, {-1}, {.keep_dims = true})), {spikes}, {i16, i64, u32, f16, f32});
  list.add(CALL(prod(a, {1})), {in({6, 35, 12}, between(0.5, 1.5))}, {boolean, i8, u16, i64, f16, f32, f64});
  list.add(CALL(prod(a, {-1})), {spikes}, {i32, f32});
  list.add(CALL(mean(a, {0, 2})), {x}, {boolean, i32, u8, f16, bf16, f32, f64});
  list.add(CALL(mean(a, {-1}, {.keep_dims = true})), {spikes}, {f32});
  list.add(CALL(variance(a, {1})), {x}, {i16, f16, f32, f64});
  list.add(CALL(variance(a, {-1}, {.keep_dims = true, .correction = 1})), {in({6, 350}, between(100, 101))}, {f32});
  list.add(CALL(min(a, {-1})), {spikes}, {boolean, i8, u32, i64, f16, f32}, {exact});
  list.add(CALL(max(a, {-1})), {spikes}, {boolean, i16, u64, bf16, f32, f64}, {exact});
  list.add(CALL(min(a, {1})), {in({6, 35, 12}, between(1, 2))}, {u8, i32, f64}, {exact});
  list.add(CALL(max(a, {1})), {in({6, 35, 12}, between(-2, -1))}, {i8, i64, f16}, {exact});
  list.add(CALL(argmin(a, {-1})), {spikes}, {u8, i64, f16, f32});
  list.add(CALL(argmax(a, {1})), {spikes}, {i8, u64, bf16, f32, f64});
  list.add(CALL(argmin(a, {1})), {ties}, {boolean, i32, {f32, flipped}});
  list.add(CALL(argmax(a, {0, 2}, {.keep_dims = true})), {ties}, {boolean, f32, {f32, transposed}, {f16, nhwc}});
  list.add(CALL(argmax(a)), {in({6, 35, 12}, whole(0, 300))}, {{f32, transposed}, {i32, flipped}});
  list.add(CALL(argmax(log(a * 0), {1})), {in({4, 70}, between(1, 2))});
  list.add(CALL(any(a, {-1})), {in({40, 2}, whole(0, 1))}, {boolean, i64, f16, f32});
  list.add(CALL(all(a, {0})), {in({2, 40}, whole(0, 1))}, {boolean, u8, bf16, f64});
  list.add(CALL(all(a, {-1})), {in({60, 3}, special)}, {i64, f32});
  list.add(CALL(has_nan(a)), {spikes}, {i32, f16, f32});
  list.add(CALL(has_nan(a)), {x}, {bf16, {f32, stepped}});
  list.add(CALL(has_inf(a)), {spikes}, {i64, f16, f64});
  list.add(CALL(has_inf(a)), {in({6, 35, 12}, one_nan)}, {f32});

  list.add(CALL(Tensors{sum(a, {1}), prod(a, {1}), any(a, {1}), all(a, {1}), mean(a, {1})}), {in({3, 0})}, {f32, i32});
  list.add(CALL(Tensors{max(a, {1}), argmin(a, {1}), sum(a), has_nan(a)}), {in({0, 3})});
  list.add(CALL(Tensors{sum(a), max(a), argmax(a), all(a), mean(a), variance(a)}), {in({})}, {f32, i8});
  list.add(CALL(Tensors{sum(a, {1}), argmax(a, {1}), any(a, {1})}), {in({5, 1, 3})}, {f16, u8});

  list.add(CALL(sqrt(sum(square(a - b), {-1}))), {x, in({12})}, {f16, f32});
  list.add(CALL(a / sum(abs(a), {1}, {.keep_dims = true})), {x}, {f16, f32});
  list.add(CALL(Tensors{a * 2, sum(a * 2, {-1}), max(a * 2, {-1})}), {x}, {f32, i32});
  list.add(CALL(max(sum(a, {0}), {1}) - min(a)), {x});
}

void add_shapes(CaseList& list) {
  list.begin("reduction_shapes", exact);
  const Pattern x = in({4, 9, 6, 16}, small);
  for (const Call& call : {CALL(sum(a)), CALL(sum(a, {0})), CALL(sum(a, {1})), CALL(sum(a, {3})), CALL(sum(a, {2, 3})),
                           CALL(sum(a, {0, 2})), CALL(sum(a, {3, 0, 2}, {.keep_dims = true}))}) {
    list.add(call, {x}, {f32, {f16, nhwc}, {i32, stepped}});
  }
  list.add(CALL(sum(a, {-1})), {x},
           {{f32, transposed},
            {f32, flipped},
            {f16, pitched},
            {f32, broadcast},
            {f16, misaligned},
            {f32, row_major, stepped}});
  list.add(CALL(mean(a, {2, 3}, {.keep_dims = true})), {in({3, 256, 7, 7})}, {f32, {f16, nhwc}, {f32, nhwc}}, {summed});

  // Rows for a thread, a warp and a block; then rows, columns and whole tensors that several blocks must share.
  for (const Pattern& rows : {in({3001, 3}, small), in({130, 100}, small), in({37, 1024}, small), in({9, 5003}, small),
                              in({2, 70004}, small)}) {
    list.add(CALL(sum(a, {1})), {rows}, {f32, f16});
    list.add(CALL(sum(a, {0})), {rows}, {f32, {i8, transposed}});
    list.add(CALL(argmax(a, {1})), {rows}, {f32});
  }
  list.add(CALL(sum(a, {0})), {in({40001, 3}, small)}, {f32, i64});
  list.add(CALL(sum(a, {1})), {in({2, 2500, 32}, small)}, {f32, bf16});
  list.add(CALL(argmin(a, {0})), {in({20001, 5}, whole(0, 9000))}, {f32});
  list.add(CALL(sum(a)), {in({300007}, small)}, {f32, u8, f64, {f32, misaligned}});
  list.add(CALL(sum(a)), {in({512, 512}, small)}, {f32, {f32, pitched}});
  list.add(CALL(Tensors{min(a), argmax(a)}), {in({200003}, whole(0, 50000))}, {f32, i64});
  list.add(CALL(Tensors{max(a), argmin(a)}), {in({200003}, one_nan)}, {f32});
  list.add(CALL(has_nan(a)), {in({200003}, one_nan)}, {f32, f16});
  list.add(CALL(variance(a)), {in({100003})}, {f32}, {summed});
  list.add(CALL(a - max(a, {1}, {.keep_dims = true})), {in({2, 70004}, small)}, {f32});
}

void add_lanes(CaseList& list) {
  list.begin("scans_and_sorts", exact);
  const Pattern x = in({5, 37, 6}, small);
  list.add(CALL(cumsum(a)), {x}, {boolean, i8, u32, f16, f32, {f64, flipped}});
  list.add(CALL(cumsum(a, 1)), {x}, {i64, bf16, f32, {f32, transposed}, {f32, stepped, transposed}});
  list.add(CALL(cumsum(a, 0)), {in({9, 50}, spiked)}, {f32, i64}, {summed});
  list.add(CALL(cumsum(a)), {in({3, 5003}, small)}, {f32, f16, i32});
  list.add(CALL(cumsum(a, 0)), {in({5003, 3}, small)}, {f32});
  list.add(CALL(cumsum(a)), {in({100003}, small)}, {f32, u8});
  list.add(CALL(cumsum(a)), {in({3, 0})});
  list.add(CALL(cumsum(a)), {in({3, 1})}, {i16});

  const Pattern specials = in({7, 90}, special);
  list.add(CALL(sort(a)), {specials}, {boolean, i8, u32, i64, f16, f32});
  list.add(CALL(sort(a, {.axis = 0, .descending = true})), {specials}, {u8, bf16, {f64, flipped}});
  list.add(CALL(argsort(a)), {specials}, {i16, u64, bf16, f32, f64});
  list.add(CALL(argsort(a, {.descending = true})), {specials}, {boolean, i32, i64, u16, f16, f32});
  list.add(CALL(argsort(a, {.axis = 1})), {x}, {f32, {i32, transposed}, {f16, stepped, flipped}});
  for (const Pattern& lanes : {in({3, 0}), in({3, 1}), in({700, 2}, small), in({3, 1024}, small), in({2, 2049}, spiked),
                               in({2, 5003}, small), in({40001}, spiked)}) {
    list.add(CALL(argsort(a)), {lanes}, {f32});
    list.add(CALL(argsort(a, {.descending = true})), {lanes}, {i64});
  }
  list.add(CALL(sort(a, {.axis = 0})), {in({5003, 3})}, {f32, f16});

  list.add(CALL(top_k(a, 5)), {specials}, {i32, f16, f32});
  list.add(CALL(top_k(a, 3, {.axis = 1, .largest = false})), {x}, {u8, {f32, transposed}});
  list.add(CALL(top_k(a, 0)), {x});
  list.add(CALL(top_k(a, 6)), {x});
  list.add(CALL(top_k(a, 100)), {in({2, 6001})}, {f32, bf16});
}

}  // namespace

void add_reductions(CaseList& list) {
  add_kinds(list);
  add_shapes(list);
  add_lanes(list);
}

}  // namespace rabbet::test::cases
