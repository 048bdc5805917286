// The operations of nn.h.
#include "ops/case_list.h"

namespace rabbet::test::cases {
namespace {

void add_convolutions(CaseList& list) {
  list.begin("conv", summed);
  const Pattern odd = in({2, 3, 11, 9});
  const Pattern odd_filter = in({5, 3, 3, 2});
  const Pattern x = in({2, 16, 9, 8});
  const Pattern filter = in({8, 16, 3, 3});
  const std::initializer_list<Variant> usual{f32, {f16, nhwc}};
  list.add(
      CALL(conv(a, b)), {odd, odd_filter},
      {f16, bf16, f32, f64, i8, i32, {f32, nhwc}, {f32, transposed}, {f32, stepped}, {f16, flipped}, {f32, broadcast}});
  list.add(CALL(conv(a, b, {.padding = 1})), {x, filter},
           {f16,
            f32,
            {bf16, nhwc},
            {f16, nhwc},
            {f32, nhwc},
            {f64, nhwc},
            {f16, misaligned, misaligned},
            {f32, misaligned, misaligned},
            {f32, row_major, nhwc},
            {f16, nhwc, pitched}});
  list.add(CALL(conv(a, b, {.padding = 1})), {x, in({8, 16, 3, 3}, row_major, captured)},
           {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(conv(a, b)), {odd, in({5, 3, 3, 2}, f16)}, {u8, f32});
  list.add(CALL(conv(a, b, {.stride = 2, .padding = 3})), {in({1, 3, 20, 20}), in({16, 3, 7, 7}, captured)},
           {f16, f32});
  list.add(CALL(conv(a, b, {.stride = {2, 3}, .padding = {1, 0}})), {x, filter}, usual);
  list.add(CALL(conv(a, b, {.stride = 2, .padding = {0, 2, 1, 0}})), {x, filter}, {f32, f64, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.padding = 4})), {odd, odd_filter}, usual);
  list.add(CALL(conv(a, b, {.padding = 2, .dilation = {2, 3}})), {x, filter}, usual);
  list.add(CALL(conv(a, b, {.padding = 1, .flip = true})), {odd, odd_filter}, {f32, f64, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.padding = 1, .groups = 2})), {x, in({16, 8, 3, 3})}, {f32, f64, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.groups = 3})), {in({2, 6, 7, 7}), in({9, 2, 2, 2})}, usual);
  list.add(CALL(conv(a, b, {.padding = 1, .groups = 16})), {x, in({16, 1, 3, 3})}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(conv(a, b, {.stride = 2, .padding = 3, .groups = 16})), {x, in({16, 1, 7, 7}, captured)}, usual);
  list.add(CALL(conv(a, b, {.groups = 3})), {odd, in({6, 1, 3, 3})}, usual);
  list.add(CALL(conv(a, b)), {x, in({24, 16, 1, 1})}, {f32, {f16, nhwc}, {f32, nhwc}, {f64, nhwc}});
  list.add(CALL(conv(a, b, {.stride = 2})), {x, in({24, 16, 1, 1})}, usual);
  list.add(CALL(conv(a, b)), {in({3, 16, 1, 1}), in({8, 16, 1, 1})}, usual);
  list.add(CALL(conv(a, b)), {in({1, 1, 5, 5}), in({1, 1, 5, 5})}, usual);
  list.add(CALL(conv(a, b)), {in({0, 3, 11, 9}), odd_filter});
  list.add(CALL(conv(a, b)), {in({2, 0, 4, 4}), in({3, 0, 2, 2})});

  list.add(CALL(conv(a, b)), {in({2, 8, 33}), in({16, 8, 5})}, {f32, f64, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.stride = 2, .padding = {3, 0}, .dilation = 2, .groups = 2})),
           {in({2, 6, 33}), in({4, 3, 3})}, usual);
  list.add(CALL(conv(a, b, {.padding = 1})), {in({1, 8, 4, 5, 6}), in({8, 8, 3, 3, 3})}, {f32, f64, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.stride = {1, 2, 2}, .padding = {1, 0, 1, 0, 1, 2}, .dilation = {2, 1, 1}, .groups = 2})),
           {in({2, 4, 5, 6, 7}), in({6, 2, 2, 3, 2})}, usual);

  list.add(CALL(conv(a, b, {.transposed = true})), {odd, in({3, 5, 3, 2})}, {f32, f64, i32, {f16, nhwc}});
  list.add(CALL(conv(a, b, {.stride = 2, .padding = 1, .transposed = true, .output_padding = 1})),
           {x, in({16, 8, 3, 3}, captured)}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(conv(a, b, {.stride = 3, .transposed = true})), {odd, in({3, 2, 2, 2})}, usual);
  list.add(CALL(conv(a, b,
                     {.stride = {2, 1},
                      .padding = {0, 2, 1, 0},
                      .dilation = {1, 2},
                      .groups = 2,
                      .flip = true,
                      .transposed = true,
                      .output_padding = {0, 1}})),
           {in({2, 4, 5, 6}), in({4, 3, 3, 3})}, usual);
  list.add(CALL(conv(a, b, {.stride = 2, .padding = 1, .transposed = true})), {in({2, 8, 9}), in({8, 8, 4})}, usual);
  list.add(CALL(conv(a, b, {.stride = 2, .transposed = true})), {in({1, 4, 3, 4, 3}), in({4, 2, 2, 3, 2})}, usual);
}

void add_fused_convolutions(CaseList& list) {
  list.begin("conv_epilogues", summed);
  const Pattern x = in({2, 16, 8, 8});
  const Pattern filter = in({16, 16, 3, 3}, between(-0.2, 0.2), captured);
  const Pattern pointwise = in({16, 16, 1, 1}, between(-0.5, 0.5), captured);
  const Pattern bias = in({16, 1, 1}, captured);
  const Pattern channels = in({16}, between(0.5, 2), captured);
  const std::initializer_list<Variant> usual{f32, {f16, nhwc}};
  list.add(CALL(conv(a, b) + c), {x, filter, bias}, {f32, f64, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(relu(conv(a, b, {.padding = 1}) + c)), {x, filter, bias},
           {f32, {f16, nhwc}, {bf16, nhwc}, {f32, nhwc}});
  list.add(CALL(relu(conv(a, b, {.padding = 1}) + c + d)), {x, filter, bias, x}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(relu(a + (c + conv(a, b)))), {x, pointwise, bias}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(relu(conv(a, b) + c)), {in({2, 16, 8, 8}, one_nan), pointwise, bias}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(relu(conv(a, b) + c)), {in({2, 3, 7, 9}), in({5, 3, 3, 3}), in({5, 1, 1})}, usual);
  list.add(CALL(clip(conv(a, b, {.padding = 1, .groups = 16}) + c, 0, 6)), {x, in({16, 1, 3, 3}, captured), bias},
           usual);
  list.add(CALL(relu(conv(a, b, {.stride = 2, .transposed = true}) + c)), {x, filter, bias}, usual);
  list.add(CALL(silu(conv(a, b) + c)), {x, filter, bias}, usual);
  list.add(CALL(gelu(conv(a, b) + c)), {x, pointwise, bias}, usual);
  list.add(CALL(c - conv(a, b)), {x, filter, in({2, 1, 6, 1})}, usual);
  list.add(CALL(Tensors{conv(a, b) + c, relu(conv(a, b) + c)}), {x, filter, bias}, usual);
  list.add(CALL(relu(batch_norm(conv(a, b), c, d, {.scale = e, .bias = c}))), {x, filter, channels, channels, channels},
           {f32, f64});
  list.add(CALL(batch_norm(conv(a, b, {.transposed = true}), c, d)), {x, filter, channels, channels});
  for (const Precision precision : {Precision::f32, Precision::tf32, Precision::f16, Precision::bf16}) {
    list.add(CALL(mean(relu(conv(max_pool(relu(conv(a, b, {.padding = 1}) + d), 2), c) + d), {2, 3})),
             {in({2, 3, 12, 12}), in({16, 3, 3, 3}, captured), filter, bias}, {f32}, {.precision = precision});
  }

  const Pattern y = in({2, 16, 6, 6});
  list.add(CALL((conv_accumulate(a, b, c, 2, 0.5), a)), {y, x, filter}, {f32, f64, {f16, nhwc}, {f32, stepped}},
           {.writes = Writes::argument, .meaning = CALL(2 * conv(b, c) + 0.5 * a)});
  list.add(CALL((conv_accumulate(a, a, b, 1, 1, {.padding = 1}), a)), {x, filter}, usual,
           {.writes = Writes::argument, .meaning = CALL(conv(a, b, {.padding = 1}) + a)});
  list.add(CALL((conv_accumulate(a, b, c, -1, 0), a)), {in({2, 16, 6, 6}, spiked), x, filter}, usual,
           {.writes = Writes::argument, .meaning = CALL(-conv(b, c))});
}

void add_windows(CaseList& list) {
  list.begin("pools", summed);
  const Pattern odd = in({2, 3, 11, 9});
  const Pattern x = in({2, 16, 12, 12});
  const std::initializer_list<Variant> usual{f32, {f16, nhwc}};
  list.add(CALL(max_pool(a, 2)), {odd},
           {boolean, i8, u8, i64, bf16, f32, f64, {f32, transposed}, {f32, flipped}, {f16, stepped}}, {exact});
  list.add(CALL(max_pool(a, 3, {.stride = 2, .padding = 1})), {in({2, 16, 12, 12}, between(-2, -1))},
           {f32, {f16, nhwc}, {f32, nhwc}, {i8, nhwc}, {f16, misaligned}, {f16, nhwc, row_major}}, {exact});
  list.add(CALL(max_pool(a, 3, {.stride = 2, .padding = 1})), {in({2, 16, 12, 12}, spiked)},
           {f32, {f32, nhwc}, {f16, nhwc}}, {exact});
  list.add(CALL(max_pool(a, {3, 2}, {.stride = {1, 2}, .padding = {1, 0, 2, 1}, .dilation = {2, 1}})), {odd}, usual,
           {exact});
  list.add(CALL(max_pool(a, 3, {.stride = 2, .ceil_mode = true})), {x}, usual, {exact});
  list.add(CALL(max_pool(a, 2, {.padding = 1, .ceil_mode = true})), {odd}, usual, {exact});
  list.add(CALL(max_pool(a, 4, {.stride = 3})), {in({2, 8, 33})}, usual, {exact});
  list.add(CALL(max_pool(a, {2, 3, 2}, {.padding = 1})), {in({2, 8, 4, 7, 5})}, usual, {exact});
  list.add(CALL(max_pool(a, 2)), {in({0, 3, 4, 4})});
  list.add(CALL(relu(max_pool(a, 2) + b)), {x, in({16, 1, 1})}, usual);

  list.add(CALL(average_pool(a, 2)), {odd}, {f16, bf16, f32, f64, {f32, flipped}});
  list.add(CALL(average_pool(a, 3, {.stride = 1, .padding = 1})), {x}, {f32, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(average_pool(a, 3, {.stride = 2, .padding = 1, .count_padding = true})), {x}, usual);
  list.add(CALL(average_pool(a, 3, {.stride = 2, .padding = 1, .ceil_mode = true})), {x}, usual);
  list.add(CALL(average_pool(a, 3, {.stride = 2, .padding = 1, .ceil_mode = true, .count_padding = true})), {x}, usual);
  list.add(CALL(average_pool(a, {2, 3}, {.padding = {1, 0, 0, 2}, .dilation = 2})), {odd}, usual);
  list.add(CALL(average_pool(a, 12)), {x}, usual);
  list.add(CALL(average_pool(a, 2)), {in({2, 16, 12, 12}, spiked)}, usual);
  list.add(CALL(average_pool(a, 5, {.stride = 2, .padding = 2})), {in({2, 8, 33})}, usual);
  list.add(CALL(average_pool(a, 2, {.ceil_mode = true})), {in({2, 8, 4, 7, 5})}, usual);

  list.begin("resize", summed);
  list.add(CALL(resize(a, 24, {.mode = Interpolation::nearest})), {x}, {f32, {f16, nhwc}}, {exact});
  list.add(CALL(resize(a, {7, 20}, {.mode = Interpolation::nearest})), {odd}, {u8, {i64, flipped}}, {exact});
  list.add(CALL(resize(a, {7, 20}, {.mode = Interpolation::nearest, .align_corners = true})), {odd}, {f32}, {exact});
  list.add(CALL(resize(a, 24)), {x}, usual);
  list.add(CALL(resize(a, {7, 20})), {odd}, {f64, {f32, transposed}});
  list.add(CALL(resize(a, {1, 20}, {.align_corners = true})), {odd});
  list.add(CALL(resize(a, {11, 9})), {odd}, {f32}, {exact});
  list.add(CALL(resize(a, 50)), {in({2, 3, 17})}, {bf16});
  list.add(CALL(resize(a, {6, 3, 8})), {in({1, 2, 4, 7, 5})});
  list.add(CALL(resize(a, {7, 20}, {.mode = Interpolation::cubic})), {odd}, usual);
  list.add(CALL(resize(a, {15, 4}, {.mode = Interpolation::cubic, .align_corners = true})), {odd}, {f64});
}

void add_normalizations(CaseList& list) {
  list.begin("norms", summed);
  const Pattern x = in({3, 10, 64});
  const Pattern image = in({2, 12, 5, 8});
  const Pattern channels = in({12}, between(0.5, 2));
  list.add(CALL(softmax(a)), {x},
           {f16, bf16, f32, f64, {f32, transposed}, {f32, flipped}, {f16, misaligned, misaligned}});
  list.add(CALL(softmax(a, 1)), {image}, {f32, {f16, nhwc}});
  list.add(CALL(softmax(a, 0)), {in({300, 7})});
  list.add(CALL(softmax(a)), {in({30, 13}, spiked)}, {f16, f32});
  list.add(CALL(softmax(a)), {in({5, 100}, between(900, 910))}, {f16, f32});
  list.add(CALL(softmax(a)), {in({0, 4})});
  list.add(CALL(softmax(where(b, a * 0.5, -60000))), {x, in({10, 64}, boolean)}, {f16, f32});
  list.add(CALL(log_softmax(a)), {in({3, 10, 64}, between(-60, 60))}, {f16, f32, f64});
  list.add(CALL(log_softmax(a, 1)), {image}, {bf16, f32});
  for (const Pattern& rows : {in({5, 1}), in({700, 3}), in({9, 1000}), in({3, 8192}), in({2, 20011}), in({1, 70004})}) {
    list.add(CALL(softmax(a)), {rows}, {f32});
    list.add(CALL(layer_norm(a)), {rows}, {f16});
  }

  list.add(CALL(layer_norm(a, {.scale = b, .bias = c})), {x, in({64}, captured), in({64}, captured)},
           {f16, bf16, f32, f64, {f32, transposed}, {f32, stepped}});
  list.add(CALL(layer_norm(a, {.bias = b, .epsilon = 0.1}, 1)), {image, in({5, 8})}, {f32, {f16, nhwc}});
  list.add(CALL(layer_norm(a)), {in({4, 77}, between(20, 22))}, {f16, f32});
  list.add(CALL(Tensors{a + b, layer_norm(a + b, {.scale = c})}), {x, x, in({64})}, {f16, f32});
  list.add(CALL(rms_norm(a, {.scale = b})), {x, in({64})}, {f16, bf16, f32, f64});
  list.add(CALL(rms_norm(a, {.epsilon = 0.1}, -2)), {in({3, 7, 9}, between(-400, 400))}, {f16, {f32, flipped}});
  list.add(CALL(group_norm(a, 3, {.scale = b, .bias = c})), {image, channels, channels},
           {f32, f64, {f16, nhwc}, {f32, nhwc}});
  list.add(CALL(group_norm(a, 12)), {image}, {bf16, f32});
  list.add(CALL(group_norm(a, 1, {.epsilon = 0.1})), {in({4, 12})});
  list.add(CALL(batch_norm(a, b, c, {.scale = d, .bias = e})), {image, channels, channels, channels, channels},
           {f32, f64, {f16, nhwc}});
  list.add(CALL(batch_norm(a, b, c, {.epsilon = 0.1})), {in({4, 12}), in({12}, f32), in({12}, f32, between(0, 1))},
           {f16, f32});
  list.add(CALL(batch_norm_training(a, {}, {}, {.scale = b, .bias = c})), {image, channels, channels},
           {f32, f64, {bf16, nhwc}, {f32, nhwc}});
  list.add(CALL(batch_norm_training(a, {}, {}, {.epsilon = 0.1})), {in({70, 12}, between(20, 22))}, {f16, f32});
}

void add_attention(CaseList& list) {
  list.begin("attention", summed);
  const Pattern queries = in({2, 3, 9, 64}, between(-1, 1));
  const Pattern keys = in({2, 3, 13, 64}, between(-1, 1));
  const Pattern values = in({2, 3, 13, 64}, between(1, 2));
  list.add(CALL(attention(a, b, c)), {queries, keys, values}, {f32, f16, bf16, f64, {f32, transposed}});
  list.add(CALL(attention(a, b, c, {.causal = true, .scale = 0.2})), {queries, keys, values}, {f16, f32});
  list.add(CALL(attention(a, b, c, {.mask = d})), {queries, keys, values, in({2, 1, 9, 13})}, {f16, f32});
  list.add(CALL(attention(a, b, c, {.mask = d, .causal = true})), {queries, keys, values, in({2, 3, 1, 13}, boolean)},
           {f16, f32});
  list.add(CALL(attention(a, b, c)), {in({2, 3, 5, 7}), in({2, 1, 4, 7}), in({4, 3})});
}

void add_training(CaseList& list) {
  list.begin("losses", summed);
  const Pattern logits = in({3, 7, 10}, between(-30, 30));
  const Pattern labels = in({3, 7}, i64, whole(-2, 9));
  list.add(CALL(cross_entropy(a, b)), {logits, labels}, {f32, f16, f64, {f32, transposed}});
  list.add(CALL(cross_entropy(a, b, {.smoothing = 0.1, .keep_rows = true})), {logits, labels}, {f16, f32});
  list.add(CALL(cross_entropy(a, b)), {in({2, 70001}), in({2}, i32, whole(66000, 70000))});
  list.add(CALL(cross_entropy(a, b)), {logits, in({3, 7}, i8, whole(-2, -1))});

  list.begin("dropout", rounded);
  const Pattern seed = in({}, i64, whole(-1000, 1000));
  list.add(CALL(dropout(a, 0.3, b)), {in({3, 7, 33}), seed}, {f32, f16, bf16, f64, {f32, transposed}});
  list.add(CALL(dropout(a, 0.5, b)), {in({30, 13}, spiked), in({1}, u8)});
  list.add(CALL(Tensors{dropout(a, 0, b), dropout(a, 1, b)}), {in({30, 13}, spiked), seed});
  list.add(CALL(derive_seed(a, 3)), {in({}, whole(1, 100))}, {u64, i32}, {exact});
}

}  // namespace

void add_layers(CaseList& list) {
  add_convolutions(list);
  add_fused_convolutions(list);
  add_windows(list);
  add_normalizations(list);
  add_attention(list);
  add_training(list);
}

}  // namespace rabbet::test::cases
