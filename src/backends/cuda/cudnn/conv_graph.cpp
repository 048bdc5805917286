#include "backends/cuda/cudnn/graphs.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "graph/contraction.h"

namespace rabbet::detail::cuda {
namespace {

cudnnPointwiseMode_t mode_of(Fn fn) {
  switch (fn) {
    case Fn::sigmoid: return CUDNN_POINTWISE_SIGMOID_FWD;
    case Fn::tanh: return CUDNN_POINTWISE_TANH_FWD;
    case Fn::silu: return CUDNN_POINTWISE_SWISH_FWD;
    case Fn::gelu: return CUDNN_POINTWISE_GELU_FWD;
    case Fn::gelu_tanh: return CUDNN_POINTWISE_GELU_APPROX_TANH_FWD;
    case Fn::relu:
    case Fn::clip: return CUDNN_POINTWISE_RELU_FWD;
    default: fail("cuDNN has no ", info_of(fn).name);
  }
}

class Builder {
 public:
  explicit Builder(const Group& group)
      : group_(group),
        conv_(*group.anchor()),
        channels_last_(std::ranges::all_of(
            std::array{&group.graph.operand(conv_, 0), &group.graph.operand(conv_, 1), &group.output(0)},
            [](const Node* node) { return is_channels_last(node->shape, node->strides); })),
        next_place_(group.graph.inputs.size()) {}

  /// The precompiled fused engines match only this order: convolution, residual, bias, activation.
  Descriptor build(const LinearEpilogue& epilogue, cudnnHandle_t handle) {
    const Descriptor output = tensor(conv_.shape, group_.output(0).dtype, next_place_++, group_.output(0).alignment);
    int remaining = static_cast<int>(epilogue.residual != no_node) + static_cast<int>(epilogue.bias != no_node) +
                    static_cast<int>(epilogue.activation != nullptr);
    const auto next_value = [&] {
      return remaining-- == 0 ? output
                              : tensor(conv_.shape, compute_type(conv_.dtype), next_place_++, vector_bytes, true);
    };

    Descriptor value = convolution(next_value());
    if (epilogue.residual != no_node)
      value = pointwise(CUDNN_POINTWISE_ADD, {value, input(epilogue.residual, conv_.shape)}, next_value());
    if (epilogue.bias != no_node) {
      Shape per_channel(conv_.shape.size(), 1);
      per_channel[1] = conv_.shape[1];
      value = pointwise(CUDNN_POINTWISE_ADD, {value, input(epilogue.bias, per_channel)}, next_value());
    }
    if (const Node* activation = epilogue.activation) {
      const auto ceiling =
          activation->is(Fn::clip) ? group_.graph.literal_value(activation->operands[2]) : std::nullopt;
      pointwise(mode_of(activation->as<Elementwise>().fn), {value}, next_value(), ceiling);
    }
    return operation_graph(operations_, handle);
  }

 private:
  /// cuDNN has no 1-D convolution: it is 2-D with a height of 1.
  Shape at_least_2d(Shape values, int64_t at, int64_t filler) const {
    if (conv_.shape.size() == 3) values.insert(values.begin() + at, filler);
    return values;
  }

  /// With strides in their plain form even where a size is 1, since cuDNN reads the layout from them.
  Descriptor tensor(const Shape& logical, DType dtype, size_t place, int64_t alignment, bool is_virtual = false) const {
    const Shape shape = at_least_2d(logical, 2, 1);
    return tensor_descriptor(dtype, shape, channels_last_ ? channels_last_strides(shape) : row_major_strides(shape),
                             place, alignment)
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, is_virtual)
        .finalize();
  }

  Descriptor input(NodeId id, const Shape& shape) const {
    return tensor(shape, group_.graph[id].dtype, group_.input_index(id), group_.graph[id].alignment);
  }

  Descriptor convolution(const Descriptor& y) {
    const Window& window = conv_.is<Conv>() ? conv_.as<Conv>().window : conv_.as<ConvWeightGradient>().window;
    const Shape stride = at_least_2d(window.stride, 0, 1);
    const Descriptor geometry = Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
                                    .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(compute_type(conv_.dtype)))
                                    .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
                                    .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{std::ssize(stride)})
                                    .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, at_least_2d(window.before, 0, 0))
                                    .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, at_least_2d(window.after, 0, 0))
                                    .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, at_least_2d(window.dilation, 0, 1))
                                    .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, stride)
                                    .finalize();
    const Descriptor x = input(conv_.operands[0], group_.graph.operand(conv_, 0).shape);
    const Descriptor w = input(conv_.operands[1], group_.graph.operand(conv_, 1).shape);
    if (conv_.is<ConvWeightGradient>()) {
      Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR);
      operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, x)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, w)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, y)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, geometry);
      finalize(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA);
    } else if (conv_.as<Conv>().transposed) {  // the gradient of a plain one with respect to its input
      Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR);
      operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, x)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, w)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, y)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, geometry);
      finalize(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA);
    } else {
      Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
      operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, w)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, geometry);
      finalize(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
               CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA);
    }
    return y;
  }

  void finalize(Descriptor& operation, Descriptor::Attribute alpha, Descriptor::Attribute beta) const {
    if (conv_.dtype == DType::f64) {
      operation.set(alpha, 1.0).set(beta, 0.0).finalize();
    } else {
      operation.set(alpha, 1.0F).set(beta, 0.0F).finalize();
    }
  }

  Descriptor pointwise(cudnnPointwiseMode_t mode, const std::vector<Descriptor>& operands, const Descriptor& y,
                       std::optional<double> ceiling = {}) {
    Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    if (ceiling) function.set(CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP, *ceiling);
    function.set(CUDNN_ATTR_POINTWISE_MODE, mode)
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(compute_type(conv_.dtype)));
    Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize())
        .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, operands[0])
        .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
    if (operands.size() > 1) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, operands[1]);
    operation.finalize();
    return y;
  }

  const Group& group_;
  const Node& conv_;
  bool channels_last_;
  size_t next_place_;
  std::vector<Descriptor> operations_;
};

std::optional<LinearEpilogue> cudnn_epilogue(const Group& group) {
  if (group.anchored_by<ConvWeightGradient>()) return LinearEpilogue{};
  std::vector activations{Fn::relu, Fn::clip, Fn::sigmoid, Fn::tanh, Fn::silu, Fn::gelu, Fn::gelu_tanh};
  // cuDNN approximates all but the first two, with an error that only a 16-bit result hides.
  if (!is_16bit_float(group.output(0).dtype)) activations.resize(2);
  const std::optional<LinearEpilogue> epilogue = linear_epilogue(group, activations);
  if (!epilogue || epilogue->activation == nullptr || !epilogue->activation->is(Fn::clip)) return epilogue;
  const std::vector<NodeId>& bounds = epilogue->activation->operands;
  const bool is_capped_relu = group.graph.literal_value(bounds[1]) == 0.0 && group.graph.literal_value(bounds[2]) > 0.0;
  return is_capped_relu ? epilogue : std::nullopt;
}

/// Whether a transposed convolution's strides step over some of its results, which no tap then reaches.
bool leaves_gaps(const Conv& op, const Shape& filter) {
  for (size_t axis = 0; op.transposed && axis < op.window.stride.size(); ++axis) {
    const int64_t stride = op.window.stride[axis];
    if (filter[axis + 2] < stride || std::gcd(op.window.dilation[axis], stride) > 1) return true;
  }
  return false;
}

}  // namespace

Fit conv_fit(const Group& group) {
  const Node& conv = *group.anchor();
  const bool is_wide = widens(conv.op);
  if (is_wide && !is_bare_library_product(group)) return Fit::declined(std::string(bare_products_only));
  // Asked for sums in i32, its first engine writes saturated bytes.
  if (!is_floating(conv.dtype)) return Fit::declined(cat("it has no ", conv.dtype, " convolution"));
  const std::optional<LinearEpilogue> epilogue = cudnn_epilogue(group);
  if (!epilogue) return Fit::declined("it fuses only a bias, a residual and a common activation");
  // Its fused depthwise kernels are some 15 times slower than its plain ones.
  const Conv op = conv.is<Conv>() ? conv.as<Conv>() : Conv{};
  const bool depthwise = op.groups > 1 && group.graph.operand(conv, 1).shape[1] == 1;
  if (!epilogue->is_empty() && (conv.dtype == DType::f64 || op.transposed || depthwise))
    return Fit::declined("it fuses nothing into this kind of convolution");
  if (leaves_gaps(op, group.graph.operand(conv, 1).shape))
    return Fit::declined("it lets a NaN into the gaps between the strides");

  const std::array tensors{&group.graph.operand(conv, 0), &group.graph.operand(conv, 1), &group.output(0)};
  const auto all_are = [&](auto has_layout) {
    return std::ranges::all_of(tensors, [&](const Node* node) { return has_layout(node->shape, node->strides); });
  };
  if (!all_are(is_channels_last) && !all_are(is_row_major)) return Fit::declined("its tensors need one dense layout");
  if (std::ranges::any_of(tensors, [](const Node* node) { return is_too_large(node->shape, node->strides); }))
    return Fit::declined("a tensor has too many elements");
  for (const std::vector<NodeId>* operands : {&group.graph.inputs, &group.graph.outputs}) {
    for (const NodeId id : *operands) {
      if (!is_wide && group.graph[id].dtype != conv.dtype) return Fit::declined("its tensors need one dtype");
      if (group.graph[id].alignment < vector_bytes) return Fit::declined("its tensors need 16-byte alignment");
    }
  }
  const size_t roles =
      2 + static_cast<size_t>(epilogue->bias != no_node) + static_cast<size_t>(epilogue->residual != no_node);
  if (group.graph.inputs.size() != roles) return Fit::declined("a tensor may appear only once");
  return {};
}

Descriptor conv_graph(const Group& group, cudnnHandle_t handle) {
  return Builder(group).build(cudnn_epilogue(group).value_or(LinearEpilogue{}), handle);
}

}  // namespace rabbet::detail::cuda
