// The operations, with keyword arguments in place of the option structs.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "call.h"
#include "rabbet/fft.h"
#include "rabbet/gradients.h"
#include "rabbet/linalg.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"
#include "rabbet/views.h"

namespace rabbet::python {
namespace {

using std::int64_t;
using In = const Tensor&;
using Each = const Integers&;
using Over = const std::optional<Integers>&;

/// Named functions of one signature.
template <class... Parameters>
using Table = std::initializer_list<std::pair<const char*, Tensor (*)(Parameters...)>>;
#define OP(name) {#name, rabbet::name}

template <class... Parameters, class... Extra>
void define(nb::module_& module, Table<Parameters...> table, const Extra&... extra) {
  for (const auto& [name, function] : table) module.def(name, converting(function), extra...);
}

void bind_elementwise(nb::module_& module) {
  const auto out = "out"_a = nb::none();
  const nb::kw_only named;
  // clang-format off
  define(module, Table<In, In>{
      OP(isnan), OP(isinf), OP(isfinite), OP(logical_not), OP(bitwise_not), OP(negative), OP(abs), OP(sign), OP(square),
      OP(floor), OP(ceil), OP(trunc), OP(round), OP(reciprocal), OP(sqrt), OP(rsqrt), OP(exp), OP(expm1), OP(log),
      OP(log1p), OP(log2), OP(log10), OP(sin), OP(cos), OP(tan), OP(asin), OP(acos), OP(atan), OP(sinh), OP(cosh),
      OP(tanh), OP(asinh), OP(acosh), OP(atanh), OP(erf), OP(relu), OP(sigmoid), OP(silu), OP(gelu), OP(gelu_tanh),
      OP(softplus), OP(hard_sigmoid), OP(hard_swish)}, "x"_a, named, out);
  define(module, Table<Operand, Operand, In>{
      OP(add), OP(subtract), OP(multiply), OP(divide), OP(floor_divide), OP(trunc_divide), OP(remainder), OP(fmod),
      OP(pow), OP(minimum), OP(maximum), OP(atan2), OP(equal), OP(not_equal), OP(less), OP(less_equal), OP(greater),
      OP(greater_equal), OP(logical_and), OP(logical_or), OP(logical_xor), OP(bitwise_and), OP(bitwise_or),
      OP(bitwise_xor), OP(left_shift), OP(right_shift)}, "a"_a, "b"_a, named, out);
  // clang-format on
  module.def("fma", converting(rabbet::fma), "a"_a, "b"_a, "c"_a, named, out);
  module.def("clip", converting(clip), "x"_a, "low"_a, "high"_a, named, out);
  module.def("where", converting(where), "condition"_a, "if_true"_a, "if_false"_a, named, out);
  module.def("leaky_relu", converting(leaky_relu), "x"_a, "slope"_a = 0.01, named, out);
  module.def("elu", converting(elu), "x"_a, "alpha"_a = 1.0, named, out);
  module.def("cast", converting(cast), "x"_a, "dtype"_a);
}

/// To the engine, no axes means all of them. So to reduce nothing, it reduces a new axis of size 1.
template <class Options>
Tensor reduce_over(Tensor (*reduction)(In, const Axes&, const Options&), In x, Over axes, Options options) {
  if (!axes || !axes->empty()) return reduction(x, axes.value_or(Axes()), options);
  options.keep_dims = false;
  return reduction(unsqueeze(x, 0), {0}, options);
}

template <Tensor (*reduction)(In, const Axes&, const ReduceOptions&)>
Tensor reduce(In x, Over axes, bool keep_dims) {
  return reduce_over(reduction, x, axes, {keep_dims});
}
#define REDUCTION(name) {#name, reduce<rabbet::name>}

void bind_reductions(nb::module_& module) {
  const nb::kw_only named;
  const auto axes = "axis"_a = nb::none();
  const auto last_axis = "axis"_a = -1;
  define(module,
         Table<In, Over, bool>{REDUCTION(sum), REDUCTION(prod), REDUCTION(mean), REDUCTION(min), REDUCTION(max),
                               REDUCTION(argmin), REDUCTION(argmax), REDUCTION(any), REDUCTION(all)},
         "x"_a, axes, named, "keepdims"_a = false);
  module.def("variance", converting(+[](In x, Over over, bool keep_dims, double correction) {
               return reduce_over(variance, x, over, {keep_dims, correction});
             }),
             "x"_a, axes, named, "keepdims"_a = false, "correction"_a = 0.0);
  define(module, Table<In>{OP(has_nan), OP(has_inf)}, "x"_a);
  define(module, Table<In, int64_t>{OP(cumsum), OP(softmax), OP(log_softmax)}, "x"_a, last_axis);
  define(module,
         Table<In, int64_t, bool>{{"sort", [](In x, int64_t axis, bool down) { return sort(x, {axis, down}); }},
                                  {"argsort", [](In x, int64_t axis, bool down) { return argsort(x, {axis, down}); }}},
         "x"_a, last_axis, named, "descending"_a = false);
  module.def("top_k", converting(+[](In x, int64_t k, int64_t axis, bool largest) {
               const TopK top = top_k(x, k, {axis, largest});
               return std::pair(top.values, top.indices);
             }),
             "x"_a, "k"_a, last_axis, named, "largest"_a = true, "The values and their indices.");
}

Tensor positions_in(In x, const HeldOperand& indices) { return indices.as_tensor(indices.number.dtype(), x.device()); }

void bind_views(nb::module_& module) {
  const auto first_axis = "axis"_a = 0;
  define(module, Table<In, Each>{OP(reshape), OP(broadcast_to)}, "x"_a, "shape"_a);
  define(module, Table<In, int64_t>{OP(squeeze), OP(unsqueeze), OP(flip)}, "x"_a, "axis"_a);
  define(module, Table<In>{OP(clone), OP(contiguous), OP(channels_last)}, "x"_a);
  define(module, Table<const Tensors&, int64_t>{OP(concat), OP(stack)}, "parts"_a, first_axis);
  module.def("permute", converting(permute), "x"_a, "order"_a);
  module.def("transpose", converting(transpose), "x"_a, "a"_a = -2, "b"_a = -1);
  module.def("slice", converting(slice), "x"_a, "axis"_a, "start"_a.none(), "stop"_a.none(), "step"_a = 1);
  module.def("select", converting(rabbet::select), "x"_a, "axis"_a, "index"_a);
  module.def("split", converting(split), "x"_a, "sizes"_a, first_axis);
  module.def("take", converting(+[](In x, const HeldOperand& indices, int64_t axis) {
               return take(x, positions_in(x, indices), axis);
             }),
             "x"_a, "indices"_a, first_axis);
  module.def("gather", converting(gather), "x"_a, "indices"_a, "axis"_a);
  module.def("pad", converting(+[](In x, Each before, Each after, const std::string& mode, Scalar value) {
               return pad(x, before, after,
                          {choice<PadMode>("mode", mode, {"constant", "edge", "reflect", "wrap"}), value});
             }),
             "x"_a, "before"_a, "after"_a, nb::kw_only(), "mode"_a = "constant", "value"_a = 0);
  module.def("scatter",
             converting(+[](In x, In indices, const HeldOperand& updates, int64_t axis, const std::string& mode) {
               return scatter(x, indices, updates.as_tensor(x.dtype(), x.device()), axis,
                              choice<ScatterMode>("mode", mode, {"replace", "add", "multiply", "minimum", "maximum"}));
             }),
             "x"_a, "indices"_a, "updates"_a, "axis"_a, nb::kw_only(), "mode"_a = "replace");
}

void bind_linear_algebra(nb::module_& module) {
  define(module, Table<In, In>{OP(matmul), OP(matvec), OP(dot), OP(outer)}, "a"_a, "b"_a);
  module.def("svd", converting(+[](In x) {
               const Svd parts = svd(x);
               return std::tuple(parts.u, parts.s, parts.vt);
             }),
             "x"_a, "The thin decomposition: u, s and vt.");
  define(module, Table<In>{OP(fft), OP(ifft)}, "x"_a,
         "Of [..., n, 2], whose last axis holds the real and imaginary parts.");
  define(module, Table<In>{OP(rfft)}, "x"_a, "Real [..., n] gives the bins [..., n // 2 + 1, 2].");
  module.def("irfft", converting(+[](In x, std::optional<std::int64_t> n) { return irfft(x, n); }), "x"_a,
             "n"_a = nb::none(), "Bins [..., m, 2] give real [..., n], where n is 2 * (m - 1) by default.");
}

/// Defines `function`, whose last parameter is a ConvOptions.
template <auto function, class... Leading, class... Names>
void define_convolution(nb::module_& module, const char* name, const Names&... names) {
  const auto flat = +[](Leading... leading, Each stride, Each padding, Each dilation, int64_t groups, bool flip,
                        bool transposed, Each output_padding) {
    return function(leading..., {stride, padding, dilation, groups, flip, transposed, output_padding});
  };
  module.def(name, converting(flat), names..., nb::kw_only(), "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1,
             "groups"_a = 1, "flip"_a = false, "transposed"_a = false, "output_padding"_a = 0);
}

template <Tensor (*pooling)(In, const PerAxis&, const PoolOptions&)>
Tensor pool(In x, Each window, Each stride, Each padding, Each dilation, bool ceil_mode, bool count_padding) {
  return pooling(x, window, {stride, padding, dilation, ceil_mode, count_padding});
}

template <Tensor (*norm)(In, const NormOptions&, int64_t)>
Tensor normalize(In x, In scale, In bias, double epsilon, int64_t first_axis) {
  return norm(x, {scale, bias, epsilon}, first_axis);
}

void bind_layers(nb::module_& module) {
  const nb::kw_only named;
  define_convolution<conv, In, In>(module, "conv", "x"_a, "weight"_a);
  define_convolution<conv_shape, Each, Each>(module, "conv_shape", "x"_a, "weight"_a);
  define_convolution<conv_accumulate, In, In, In, double, double>(module, "conv_accumulate", "y"_a, "x"_a, "weight"_a,
                                                                  "alpha"_a, "beta"_a);
  define(
      module,
      Table<In, Each, Each, Each, Each, bool, bool>{{"max_pool", pool<max_pool>}, {"average_pool", pool<average_pool>}},
      "x"_a, "window"_a, named, "stride"_a = nb::none(), "padding"_a = 0, "dilation"_a = 1, "ceil_mode"_a = false,
      "count_padding"_a = false);
  module.def("resize", converting(+[](In x, Each size, const std::string& mode, bool align_corners) {
               return resize(x, size,
                             {choice<Interpolation>("mode", mode, {"nearest", "linear", "cubic"}), align_corners});
             }),
             "x"_a, "size"_a, named, "mode"_a = "linear", "align_corners"_a = false);

  const auto scale = "scale"_a = nb::none();
  const auto bias = "bias"_a = nb::none();
  const auto epsilon = "epsilon"_a = NormOptions().epsilon;
  define(module,
         Table<In, In, In, double, int64_t>{{"layer_norm", normalize<layer_norm>}, {"rms_norm", normalize<rms_norm>}},
         "x"_a, named, scale, bias, epsilon, "first_axis"_a = -1);
  module.def("group_norm", converting(+[](In x, int64_t groups, In factor, In shift, double small) {
               return group_norm(x, groups, {factor, shift, small});
             }),
             "x"_a, "groups"_a, named, scale, bias, epsilon);
  module.def("batch_norm", converting(+[](In x, In centre, In spread, In factor, In shift, double small) {
               return batch_norm(x, centre, spread, {factor, shift, small});
             }),
             "x"_a, "mean"_a, "variance"_a, named, scale, bias, epsilon);
  module.def("batch_norm_training",
             converting(+[](In x, In centre, In spread, In factor, In shift, double small, double momentum) {
               return batch_norm_training(x, centre, spread, {factor, shift, small}, momentum);
             }),
             "x"_a, "mean"_a = nb::none(), "variance"_a = nb::none(), named, scale, bias, epsilon, "momentum"_a = 0.1);
  module.def("attention", converting(+[](In q, In k, In v, In mask, bool causal, std::optional<double> factor) {
               return attention(q, k, v, {mask, causal, factor});
             }),
             "q"_a, "k"_a, "v"_a, named, "mask"_a = nb::none(), "causal"_a = false, "scale"_a = nb::none());
  module.def("cross_entropy", converting(+[](In logits, In labels, double smoothing, bool keep_rows) {
               return cross_entropy(logits, labels, {smoothing, keep_rows});
             }),
             "logits"_a, "labels"_a, named, "smoothing"_a = 0.0, "keep_rows"_a = false);
  module.def("dropout", converting(+[](In x, double probability, const HeldOperand& seed) {
               return dropout(x, probability, seed.as_tensor(DType::u64, x.device()));
             }),
             "x"_a, "probability"_a, "seed"_a);
  module.def("derive_seed", converting(derive_seed), "seed"_a, "index"_a);
  module.def("stop_gradient", converting(stop_gradient), "x"_a);
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_elementwise(module);
  bind_reductions(module);
  bind_views(module);
  bind_linear_algebra(module);
  bind_layers(module);
  bind_tracing(module);
}

}  // namespace rabbet::python
