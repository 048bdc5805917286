// Attention, and the operators that feed it.
#include <algorithm>
#include <cmath>

#include "api/attention.h"
#include "formats/onnx/operators/heads.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

/// An input that may have its heads apart already, or packed with their number in an attribute.
Tensor input_heads(Call& call, std::size_t index, std::string_view count) {
  const Tensor& x = call.input(index);
  if (x.rank() != 4) return split_heads(x, call.require<std::int64_t>(count));
  call.ignore(count);
  return x;
}

struct Mask {
  Tensor bias;                ///< Added to the scores. Undefined if there is nothing to add.
  bool may_hide_row = false;  ///< Whether a query might see no key at all.
};

Mask attention_mask(Call& call, const Tensor& q, const Size& keys, const Size& past_length) {
  const Size queries = followed_dim(q, 2);
  Mask mask;
  Tensor visible;
  const auto allow_only = [&](const Tensor& pairs) { visible = visible.defined() ? visible & pairs : pairs; };

  if (Tensor given = call.optional_input(3); given.defined()) {
    // From opset 24 on, even a last axis of 1 is padded.
    const bool broadcasts = given.rank() == 0 || (call.opset() < 24 && followed_dim(given, -1) == 1);
    if (given.rank() == 0) given = unsqueeze(given, 0);
    const std::int64_t missing = broadcasts ? 0 : std::max<Size>(keys - followed_dim(given, -1), 0).pinned();
    if (given.dtype() == DType::boolean) {
      allow_only(pad_axis(given, -1, 0, missing, false));
    } else {
      mask.bias = pad_axis(cast(given, q.dtype()), -1, 0, missing, -infinity);
    }
  }
  const Tensor key = count_to(keys);
  Tensor query = positions(queries, 0, 2) + tensor_of({past_length});
  if (call.has_input(6)) {
    if (call.has_input(4)) fail("it takes nonpad_kv_seqlen or a past, but not both");
    const Tensor lengths = along(with_sizes(call.input(6), {followed_dim(q, 0)}, "nonpad_kv_seqlen"), 0, 4);
    allow_only(key < lengths);
    query = query + (lengths - tensor_of({queries}));
  }
  if (const std::int64_t left = call.integer("left_window_size", -1); left >= 0) allow_only(query - key <= left);
  mask.may_hide_row = visible.defined() || mask.bias.defined();
  if (const std::int64_t right = call.integer("right_window_size", -1); right >= 0) allow_only(key - query <= right);
  if (call.flag("is_causal")) allow_only(key <= query);

  if (visible.defined()) mask.bias = where(visible, mask.bias.defined() ? mask.bias : zeros({}, q.dtype()), -infinity);
  return mask;
}

Outputs trace_attention(Call& call) {
  const Tensor q = input_heads(call, 0, "q_num_heads");
  Tensor k = input_heads(call, 1, "kv_num_heads");
  Tensor v = input_heads(call, 2, "kv_num_heads");
  const Size new_keys = followed_dim(k, 2);
  if (call.has_input(4) || call.has_input(5)) {
    k = concat({call.input(4), k}, 2);
    v = concat({call.input(5), v}, 2);
  }
  const double scale = call.find<float>("scale").value_or(1 / std::sqrt(static_cast<double>(q.dim(3))));
  const double cap = call.real("softcap", 0);
  // Softmax is never less than f32 inside, so only a wish for f64 changes anything.
  const bool in_f64 = type_attribute(call, "softmax_precision", DType::f32) == DType::f64;

  const std::int64_t stage = call.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) fail("qk_matmul_output_mode={} is not supported", stage);

  const Tensor keys = share_heads(k, q.dim(1));
  const Tensor values = share_heads(v, q.dim(1));
  const Mask mask = attention_mask(call, q, followed_dim(k, 2), followed_dim(k, 2) - new_keys);
  Sizes of_scores = followed_shape(q);
  of_scores[3] = followed_dim(k, 2);
  if (mask.bias.defined()) formats::within("attn_mask", [&] { return expand_to(mask.bias, of_scores); });
  // A query that sees no key gives zeros. Asking the mask, and not the result, lets a real NaN through.
  const auto guarded = [&](const Tensor& rows) {
    return mask.may_hide_row ? where(any(mask.bias != -infinity, {-1}, {.keep_dims = true}), rows, 0) : rows;
  };
  const auto result = [&](const Tensor& y) { return call.input(0).rank() == 3 ? merge_heads(guarded(y)) : guarded(y); };
  if (cap <= 0 && !in_f64 && !call.wants_output(3))
    return std::vector{result(biased_attention(q, keys, values, mask.bias, scale)), k, v};

  const Tensor scores = matmul(q, transpose(keys)) * scale;
  const Tensor capped = cap > 0 ? tanh(scores / cap) * cap : scores;
  const Tensor masked = mask.bias.defined() ? capped + mask.bias : capped;
  const Tensor weights = cast(softmax(in_f64 ? cast(masked, DType::f64) : masked), q.dtype());
  const Tensor shown = stage == 3 ? guarded(weights) : std::vector{scores, capped, masked}[stage];
  return std::vector{result(cast(matmul(weights, values), q.dtype())), k, v, shown};
}

Outputs trace_rotary_embedding(Call& call) {
  const Tensor x = input_heads(call, 0, "num_heads");
  const std::int64_t stated = call.integer("rotary_embedding_dim", 0);
  const std::int64_t width = stated == 0 ? x.dim(3) : stated;
  if (width < 0 || width % 2 != 0 || width > x.dim(3)) fail("it cannot rotate {} of {} values", width, x.dim(3));
  const auto angles = [&](std::size_t index) {
    const Tensor rows = call.has_input(3) ? take(call.input(index), call.input(3)) : call.input(index);
    if (with_rank(rows, 3, "cache").dim(2) < width / 2)
      fail("its cache {} has too few angles", to_string(rows.shape()));
    return slice(rows, 2, 0, width / 2);
  };
  const Tensor y = rotated(x, angles(1), angles(2), call.flag("interleaved"));
  return call.input(0).rank() == 3 ? merge_heads(y) : y;
}

/// The state of a head is a [key size, value size] matrix that each token decays, corrects and adds to.
Outputs trace_linear_attention(Call& call) {
  call.ignore("chunk_size");
  const std::string_view rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const auto key_heads = call.require<std::int64_t>("kv_num_heads");
  const std::int64_t stated_heads = call.integer("v_num_heads", 0);
  const std::int64_t heads = stated_heads == 0 ? key_heads : stated_heads;
  const Tensor v = split_heads(to_compute(call.input(2)), heads);
  const Tensor k = share_heads(split_heads(to_compute(call.input(1)), key_heads), heads);
  Tensor q = split_heads(to_compute(call.input(0)), call.require<std::int64_t>("q_num_heads"));
  q = share_heads(q, std::max(q.dim(1), heads));
  const double scale = call.real("scale", 0);
  q = q * (scale == 0 ? 1 / std::sqrt(static_cast<double>(q.dim(3))) : scale);
  const Tensor decay = rule.starts_with("gated") ? exp(split_heads(to_compute(call.input(4)), heads)) : Tensor();
  const Tensor rate = rule.ends_with("delta") ? split_heads(call.input(5), call.input(5).dim(-1)) : Tensor();

  const Shape shape{v.dim(0), heads, k.dim(3), v.dim(3)};
  const DType state_type = call.input(call.has_input(3) ? 3 : 0).dtype();
  Tensor state = call.has_input(3) ? to_compute(with_shape(call.input(3), shape, "past_state")) : zeros(shape);
  call.walker().expect_unrolled(q.dim(2), 1);
  std::vector<Tensor> outputs;
  std::vector<Tensor> states;
  for (std::int64_t time = 0; time < q.dim(2); ++time) {
    const auto row = [&](const Tensor& x) { return slice(x, 2, time, time + 1); };
    if (decay.defined()) state = state * transpose(row(decay));
    const Tensor update = rate.defined() ? row(rate) * (row(v) - matmul(row(k), state)) : row(v);
    state = state + transpose(row(k)) * update;
    outputs.push_back(matmul(row(q), share_heads(state, q.dim(1))));
    states.push_back(state);
  }
  const Tensor y = outputs.empty() ? zeros({q.dim(0), q.dim(1), 0, v.dim(3)}) : concat(outputs, 2);
  const Tensor history = states.empty() ? slice(unsqueeze(state, 1), 1, 0, 0) : stack(states, 1);
  return std::vector{cast(merge_heads(y), call.input(0).dtype()), cast(state, state_type), cast(history, state_type)};
}

constexpr Operator attention_table[] = {
    {"Attention", 23, trace_attention},
    {"LinearAttention", 27, trace_linear_attention},
    {"RotaryEmbedding", 23, trace_rotary_embedding},
};

}  // namespace

Operators attention_operators() { return attention_table; }

}  // namespace rabbet::detail::onnx
