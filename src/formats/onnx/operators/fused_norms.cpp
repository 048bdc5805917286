// The norms of com.microsoft, with the sums before them.
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

/// Of the input plus a residual and a bias. The sum is a result too.
template <bool centres>
Outputs trace_skip_norm(Call& call) {
  // The bias first, so that it can join the GEMM before it.
  const Tensor bias = call.optional_input(centres ? 4 : 3);
  const Tensor sum = (bias.defined() ? call.input(0) + bias : call.input(0)) + call.input(1);
  with_sizes(call.input(0), followed_shape(sum), "input");
  const NormOptions options{call.input(2), centres ? call.optional_input(3) : Tensor(), call.real("epsilon", 1e-12F)};
  std::vector outputs{centres ? layer_norm(sum, options) : rms_norm(sum, options), Tensor(), Tensor(), sum};
  if (!call.wants_output(1) && !call.wants_output(2)) return outputs;
  const auto mean_of = [](const Tensor& x) { return mean(to_compute(x), {-1}, {.keep_dims = true}); };
  outputs[1] = centres ? mean_of(sum) : zeros({}, DType::f32) * mean_of(sum);
  outputs[2] = rsqrt(mean_of(square(sum - outputs[1])) + options.epsilon);
  return outputs;
}

Outputs trace_embed_layer_norm(Call& call) {
  const Tensor ids = with_rank(call.input(0), 2, "input_ids");
  Tensor sum = take(with_rank(call.input(2), 2, "word_embedding"), ids);
  if (call.has_input(1) != call.has_input(4)) fail("segment_ids and segment_embedding come only together");
  if (call.has_input(1)) sum = sum + take(call.input(4), with_sizes(call.input(1), followed_shape(ids), "segment_ids"));
  const Tensor table = with_rank(call.input(3), 2, "position_embedding");
  const Size length = followed_dim(ids, 1);
  if (!call.has_input(8) && length > table.dim(0))
    fail("{} tokens are past the model's {} positions", length.example(), table.dim(0));
  sum = sum + (call.has_input(8) ? take(table, call.input(8)) : slice_between(table, 0, 0, length));

  call.ignore("mask_index_type");  // it says whether anything reads the lengths
  const Tensor lengths = call.has_input(7)
                             ? rabbet::sum(with_sizes(call.input(7), followed_shape(ids), "mask") == 1, {1})
                             : expand_to(zeros({}, DType::i32), {followed_dim(ids, 0)});
  return std::vector{layer_norm(sum, {call.input(5), call.input(6), call.real("epsilon", 1e-12F)}),
                     cast(lengths, DType::i32), sum};
}

Tensor group_normalized(Call& call, const Tensor& x) {
  const auto activation = call.require<std::int64_t>("activation");
  if (activation != 0 && activation != 1) fail("activation={} is not supported", activation);
  const bool is_last = call.flag("channels_last", true);
  const Tensor y = group_norm(is_last ? channels_to_front(x) : x, call.require<std::int64_t>("groups"),
                              {call.input(1), call.input(2), call.real("epsilon", 1e-5F)});
  const Tensor result = cast(activation == 1 ? silu(y) : y, x.dtype());
  return is_last ? channels_to_back(result) : result;
}

Outputs trace_fused_group_norm(Call& call) { return group_normalized(call, with_rank(call.input(0), 4, "input")); }

/// The skip may have one value for each image and channel.
Outputs trace_skip_group_norm(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const std::int64_t channels = call.flag("channels_last", true) ? 3 : 1;
  Tensor skip = call.input(3);
  if (skip.rank() == 2) skip = channels == 3 ? unsqueeze(unsqueeze(skip, 1), 1) : unsqueeze(unsqueeze(skip, 2), 2);
  const Tensor sum = (call.has_input(4) ? x + along(call.input(4), channels, 4) : x) + with_rank(skip, 4, "skip");
  with_sizes(x, followed_shape(sum), "input");
  return std::vector{group_normalized(call, sum), sum};
}

constexpr Operator fused_norm_table[] = {
    {"com.microsoft.EmbedLayerNormalization", 0, trace_embed_layer_norm},
    {"com.microsoft.GroupNorm", 0, trace_fused_group_norm},
    {"com.microsoft.SkipGroupNorm", 0, trace_skip_group_norm},
    {"com.microsoft.SkipLayerNormalization", 0, trace_skip_norm<true>},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 0, trace_skip_norm<false>},
};

}  // namespace

Operators fused_norm_operators() { return fused_norm_table; }

}  // namespace rabbet::detail::onnx
