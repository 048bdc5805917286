// The decoder's attention of com.microsoft, and its rotary embedding.
#include <algorithm>
#include <cmath>

#include "api/attention.h"
#include "formats/onnx/operators/heads.h"

namespace rabbet::detail::onnx {
namespace {

/// `places` is [batch, length]. A negative one is out of range here, and does not count from the end.
Tensor rotated_at(const Tensor& x, const Tensor& places, const Tensor& cosines, const Tensor& sines, bool interleaved) {
  with_shape(sines, with_rank(cosines, 2, "cos_cache").shape(), "sin_cache");
  const Tensor rows = where(places < 0, cosines.dim(0), cast(places, DType::i64));
  return rotated(x, take(cosines, rows), take(sines, rows), interleaved);
}

Outputs trace_microsoft_rotary_embedding(Call& call) {
  call.only("is_packed_batching", 0);
  if (call.real("scale", 1) != 1) fail("a scale other than 1 is not supported");
  const Tensor& given = call.input(0);
  const Tensor cosines = with_rank(call.input(2), 2, "cos_cache");
  const std::int64_t width = 2 * positive(cosines.dim(1), "count of angles");
  const std::int64_t stated_heads = call.integer("num_heads", 0);
  if (const std::int64_t stated = call.integer("rotary_embedding_dim", 0); stated != 0 && stated != width)
    fail("rotary_embedding_dim={} does not fit its cos_cache {}", stated, to_string(cosines.shape()));
  const Tensor x =
      given.rank() == 4 ? given : split_heads(given, stated_heads > 0 ? stated_heads : given.dim(-1) / width);
  Tensor places = call.input(1);
  if (places.rank() < 2) places = reshape(places, {}) + positions(followed_dim(x, 2), 1, 2);  // a start
  const Tensor y =
      rotated_at(x, with_rank(places, 2, "position_ids"), cosines, call.input(3), call.flag("interleaved"));
  return given.rank() == 4 ? y : merge_heads(y);
}

/// Where the new tokens go in the cache.
class Slots {
 public:
  Slots(Call& call, const Tensor& q, const Size& held) : tokens_(followed_dim(q, 2)), held_(held) {
    const Sizes total = call.input_sizes(6);
    if (total.size() != 1 || total[0] < tokens_)
      fail("its total_sequence_length should be one number, of at least the {} new tokens", tokens_.example());
    total_ = total[0];
    const Tensor last = with_sizes(reshape(call.input(5), {-1}), {followed_dim(q, 0)}, "seqlens_k");
    if (total_ == tokens_) {
      start_ = 0;
    } else if (total_ == held_ + tokens_ && assume(last == tensor_of({total_ - 1}))) {
      start_ = held_;
    } else {
      // The look-up reports a length that lies outside the cache.
      const Tensor start = cast(last, DType::i64) + tensor_of({1 - tokens_});
      starts_ = along(take(count_to(total_ - tokens_ + 1), where(start < 0, tensor_of({total_}), start)), 0, 4);
    }
  }

  const Size& total() const { return total_; }

  /// [batch, 1, tokens, 1], where the batch may be 1.
  Tensor places() const { return positions(tokens_, 2, 4) + (start_ ? tensor_of({*start_}) : starts_); }

  Tensor present(const Tensor& past, const Tensor& rows) const {
    if (held_ == 0 && start_) return rows;
    if (start_ && *start_ == held_) return concat({past, rows}, 2);
    if (start_) return held_ > tokens_ ? concat({rows, slice_between(past, 2, tokens_, {})}, 2) : rows;
    Sizes added = followed_shape(rows);
    added[2] = std::max<Size>(total_ - held_, 0);
    const Tensor blank = expand_to(zeros({}, rows.dtype()), added);
    const Tensor old = held_ == 0 ? blank : concat({past, blank}, 2);
    const Tensor token = positions(followed_dim(old, 2), 2, 4) - starts_;
    const Tensor last = tensor_of({tokens_ - 1});
    return where((token >= 0) & (token <= last), gather(rows, clip(token, 0, last), 2), old);
  }

  /// What attention may read of a cache. A stale slot may hold anything.
  Tensor live(const Tensor& present) const {
    const Tensor front = slice_between(present, 2, 0, total_);
    return start_ ? front : where(positions(total_, 2, 4) < starts_ + tensor_of({tokens_}), front, 0);
  }

  /// Undefined if every query sees every key.
  Tensor visible(std::int64_t window) const {
    const Tensor behind = places() - positions(total_, 3, 4);
    if (window > 0) return (behind >= 0) & (behind < window);
    return start_ && tokens_.is(1) ? Tensor() : behind >= 0;
  }

 private:
  Size tokens_;
  Size held_;
  Size total_;
  std::optional<Size> start_;  ///< If all rows have the same,
  Tensor starts_;              ///< and else [batch, 1, 1, 1].
};

/// The queries, the keys and the values, which may come packed in the first input.
std::vector<Tensor> projections(Call& call) {
  const std::int64_t heads = positive(call.require<std::int64_t>("num_heads"), "num_heads");
  const std::int64_t groups = positive(call.require<std::int64_t>("kv_num_heads"), "kv_num_heads");
  if (call.has_input(1) || call.has_input(2))
    return {split_heads(call.input(0), heads), split_heads(call.input(1), groups), split_heads(call.input(2), groups)};
  if (std::max(heads, groups) > call.input(0).dim(-1))
    fail("its input {} has too few values for its heads", to_string(call.input(0).shape()));
  return split(split_heads(call.input(0), heads + 2 * groups), {heads, groups, groups}, 1);
}

Outputs trace_grouped_query_attention(Call& call) {
  if (call.integer("smooth_softmax", 0) == 1) fail("smooth_softmax=1 is not supported");
  // onnxruntime fills in these defaults.
  call.only("qk_output", 0);
  call.only("causal", 1);
  call.only("sliding_window_cache", 0);
  call.choice("k_quant_type", {"NONE"});
  call.choice("v_quant_type", {"NONE"});
  call.ignore("qk_norm_epsilon");  // its norms' weights are refused
  const std::int64_t window = call.integer("local_window_size", -1);
  if (window == 0 || window < -1) fail("local_window_size={} must be positive, or -1", window);
  const std::vector<Tensor> projected = projections(call);
  auto [q, k, v] = std::tuple(projected[0], projected[1], projected[2]);
  const bool has_past = call.has_input(3) || call.has_input(4);
  const Size held = has_past ? followed_dim(with_rank(call.input(3), 4, "past_key"), 2) : 0;
  for (const std::size_t i : {3, 4}) {
    Sizes shape = followed_shape(projected[i - 2]);
    shape[2] = held;
    if (has_past && (held > 0 || followed_dim(call.input(i), 2) != 0))
      with_sizes(call.input(i), shape, i == 3 ? "past_key" : "past_value");
  }
  const Slots slots(call, q, held);

  const bool interleaved = call.flag("rotary_interleaved");
  const auto [cosines, sines, given_places] =
      std::tuple(call.optional_input(7), call.optional_input(8), call.optional_input(9));
  if (call.flag("do_rotary")) {
    if (slots.total() > call.input(7).dim(0))
      fail("{} tokens are past the model's {} positions", slots.total().example(), cosines.dim(0));
    // A prompt's position ids are one start.
    const Tensor places = !given_places.defined() ? squeeze(squeeze(slots.places(), 3), 1)
                          : slots.total() == followed_dim(q, 2)
                              ? select(reshape(given_places, {-1}), 0, 0) + positions(slots.total(), 1, 2)
                              : with_rank(given_places, 2, "position_ids");
    for (Tensor* x : {&q, &k}) *x = rotated_at(*x, places, cosines, call.input(8), interleaved);
  }
  const Tensor present_k = slots.present(call.optional_input(3), k);
  const Tensor present_v = slots.present(call.optional_input(4), v);
  const Tensor keys = share_heads(slots.live(present_k), q.dim(1));
  const Tensor values = share_heads(slots.live(present_v), q.dim(1));

  Tensor bias = call.has_input(10) ? slice_between(with_rank(call.input(10), 4, "attention_bias"), 3, 0, slots.total())
                                   : Tensor();
  if (const Tensor visible = slots.visible(window); visible.defined())
    bias = where(visible, bias.defined() ? bias : zeros({}, q.dtype()), -infinity);
  const double stated = call.real("scale", 0);
  const double scale = stated != 0 ? stated : 1 / std::sqrt(static_cast<double>(q.dim(3)));
  const double cap = call.real("softcap", 0);
  if (cap <= 0) return std::vector{merge_heads(biased_attention(q, keys, values, bias, scale)), present_k, present_v};
  const Tensor capped = tanh(matmul(q, transpose(keys)) * (scale / cap)) * cap;
  return std::vector{merge_heads(matmul(softmax(bias.defined() ? capped + bias : capped), values)), present_k,
                     present_v};
}

constexpr Operator grouped_query_table[] = {
    {"com.microsoft.GroupQueryAttention", 0, trace_grouped_query_attention},
    {"com.microsoft.RotaryEmbedding", 0, trace_microsoft_rotary_embedding},
};

}  // namespace

Operators grouped_query_operators() { return grouped_query_table; }

}  // namespace rabbet::detail::onnx
