// Attention and MultiHeadAttention of com.microsoft.
#include <cmath>

#include "api/attention.h"
#include "formats/onnx/operators/heads.h"

namespace rabbet::detail::onnx {
namespace {

/// The keys that a mask of any of its forms keeps, to broadcast over [batch, heads, queries, keys].
Tensor kept_by(const Tensor& mask, const Size& batch, const Size& past, const Size& queries, const Size& keys) {
  if (mask.rank() == 2) return unsqueeze(unsqueeze(mask > 0, 1), 1);
  if (mask.rank() == 3) return unsqueeze(mask > 0, 1);
  if (mask.rank() == 4) return slice_between(slice_between(mask, 2, past, past + queries), 3, 0, keys) > 0;
  const Size count = followed_dim(with_rank(mask, 1, "mask"), 0);
  if (count != batch && count != 2 * batch && count != 3 * batch + 2)
    fail("its mask {} should hold a length for each of {} rows", to_string(mask.shape()), batch.example());
  // The ends, and then the starts. The longest form adds only running sums.
  Tensor before_end = positions(keys, 3, 4) < along(slice_between(mask, 0, 0, batch), 0, 4);
  if (count != 2 * batch) return before_end;
  return before_end & (positions(keys, 3, 4) >= along(slice_between(mask, 0, batch, {}), 0, 4));
}

struct Attending {
  Tensor q, k, v;
  Tensor mask, bias;
  Size past;  ///< How many of the keys come from a cache.
};

Tensor attended(Call& call, const Attending& in) {
  const auto& [q, k, v, mask, given_bias, past] = in;
  const Size queries = followed_dim(q, 2);
  const Size keys = followed_dim(k, 2);
  const double filter = call.real("mask_filter_value", -10000);
  Tensor bias;
  if (mask.defined())
    bias = where(kept_by(mask, followed_dim(q, 0), past, queries, keys), zeros({}, DType::f32), filter);
  if (call.flag("unidirectional") && queries > 1) {
    const Tensor is_behind = positions(keys, 3, 4) <= positions(queries, 2, 4) + tensor_of({past});
    bias = where(is_behind, bias.defined() ? bias : zeros({}, DType::f32), -infinity);
  }
  if (given_bias.defined()) bias = bias.defined() ? bias + with_rank(given_bias, 4, "attention_bias") : given_bias;
  const double scale = call.real("scale", 0);
  return merge_heads(
      biased_attention(q, k, v, bias, scale != 0 ? scale : 1 / std::sqrt(static_cast<double>(q.dim(3)))));
}

/// With its own projection. Its cache is one tensor of keys and values.
Outputs trace_packed_attention(Call& call) {
  for (const std::string_view name : {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"})
    call.only(name, 0);
  const auto heads = call.require<std::int64_t>("num_heads");
  const Tensor weights = with_rank(call.input(1), 2, "weights");
  const Integers widths = call.find<Integers>("qkv_hidden_sizes").value_or(Integers(3, weights.dim(1) / 3));
  if (widths.size() != 3) fail("its qkv_hidden_sizes {} should be three numbers", to_string(widths));
  Tensor all = matmul(with_rank(call.input(0), 3, "input"), weights);
  if (call.has_input(2)) all = all + with_shape(call.input(2), {weights.dim(1)}, "bias");
  const std::vector<Tensor> parts = split(all, widths, 2);
  Attending in{split_heads(parts[0], heads), split_heads(parts[1], heads), split_heads(parts[2], heads),
               call.optional_input(3), call.optional_input(5)};
  if (!call.has_input(4) && !call.wants_output(1)) return attended(call, in);

  Tensor present = stack({in.k, in.v}, 0);
  if (call.has_input(4)) {
    in.past = followed_dim(with_rank(call.input(4), 5, "past"), 3);
    present = concat({call.input(4), present}, 3);
    in.k = select(present, 0, 0);
    in.v = select(present, 0, 1);
  }
  return std::vector{attended(call, in), present};
}

/// The queries, the keys and the values, with their biases. They may be packed head by head, or be apart already.
std::vector<Tensor> heads_of(Call& call) {
  const auto heads = call.require<std::int64_t>("num_heads");
  std::vector<Tensor> parts;
  for (std::size_t i = 0; parts.size() < 3; ++i) {
    const Tensor& given = call.input(i);
    if (given.rank() != 5) {
      parts.push_back(given);
      continue;
    }
    with_sizes(given, {followed_dim(given, 0), followed_dim(given, 1), heads, 3 - std::ssize(parts), given.dim(4)},
               "packed input");
    for (std::int64_t part = 0; part < given.dim(3); ++part)
      parts.push_back(merge_heads(transpose(select(given, 3, part), 1, 2)));
  }
  std::vector<std::int64_t> widths;
  for (const Tensor& part : parts) widths.push_back(part.dim(-1) * (part.rank() == 4 ? part.dim(1) : 1));
  const std::vector<Tensor> biases =
      call.has_input(3) ? split(with_rank(call.input(3), 1, "bias"), widths, 0) : std::vector<Tensor>{};
  for (std::size_t i = 0; i < 3; ++i) {
    if (i > 0 && parts[i].rank() == 4) continue;  // a cache of cross-attention, which has its bias
    parts[i] = split_heads(biases.empty() ? parts[i] : parts[i] + biases[i], heads);
  }
  return parts;
}

Outputs trace_multi_head_attention(Call& call) {
  if (call.wants_output(3)) fail("its scores are not supported as an output");
  const std::vector<Tensor> parts = heads_of(call);
  Attending in{parts[0], parts[1], parts[2], call.optional_input(4), call.optional_input(5)};
  if (call.has_input(6) || call.has_input(7)) {
    in.past = followed_dim(with_rank(call.input(6), 4, "past_key"), 2);
    in.k = concat({call.input(6), in.k}, 2);
    in.v = concat({call.input(7), in.v}, 2);
  }
  return std::vector{attended(call, in), in.k, in.v};
}

constexpr Operator multi_head_table[] = {
    {"com.microsoft.Attention", 0, trace_packed_attention},
    {"com.microsoft.MultiHeadAttention", 0, trace_multi_head_attention},
};

}  // namespace

Operators multi_head_operators() { return multi_head_table; }

}  // namespace rabbet::detail::onnx
