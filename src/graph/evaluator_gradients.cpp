// The meaning of the composites that gradients are made of.
#include <cmath>
#include <optional>

#include "graph/evaluator.h"

namespace rabbet::detail {
namespace {

/// The pixel that a window has at a tap, along one spatial axis. It may be padding.
int64_t pixel_at(const Window& window, size_t i, int64_t place, int64_t tap) {
  return place * window.stride[i] + tap * window.dilation[i] - window.before[i];
}

}  // namespace

Value Evaluator::pool_position(const Node& node, const Index& index) {
  const Pool& op = node.as<PoolPosition>().pool;
  const Node& image = graph_.operand(node, 0);
  std::optional<double> largest;
  Value best;
  Index tap{};
  int64_t position = 0;
  do {
    Index source = index;
    bool inside = true;
    for (size_t i = 0; i < op.size.size(); ++i) {
      source[i + 2] = pixel_at(op.window, i, index[i + 2], tap[i]);
      inside = inside && source[i + 2] >= 0 && source[i + 2] < image.shape[i + 2];
    }
    if (inside) {
      const double value = to_double(at(node.operands[0], source), image.dtype);
      if (!largest || (!std::isnan(*largest) && !(value <= *largest))) largest = value, best.whole = position;
    }
    ++position;
  } while (next_index(tap, op.size));
  return best;
}

Value Evaluator::unpool(const Node& node, const Index& index) {
  const auto& op = node.as<Unpool>();
  const Shape& windows = graph_.operand(node, 0).shape;
  double sum = 0;
  Index tap{};
  int64_t position = 0;
  do {
    Index source = index;
    bool is_held = true;
    for (size_t i = 0; i < op.size.size(); ++i) {
      const int64_t distance = index[i + 2] - pixel_at(op.window, i, 0, tap[i]);
      source[i + 2] = distance / op.window.stride[i];
      is_held = is_held && distance >= 0 && distance % op.window.stride[i] == 0 && source[i + 2] < windows[i + 2];
    }
    if (is_held && (node.operands.size() == 1 || at(node.operands[1], source).whole == position))
      sum += at(node.operands[0], source).real;
    ++position;
  } while (next_index(tap, op.size));
  return {.real = sum};
}

Value Evaluator::conv_weight_gradient(const Node& node, const Index& index) {
  const auto& op = node.as<ConvWeightGradient>();
  const Shape& image = graph_.operand(node, 0).shape;
  const Shape& result = graph_.operand(node, 1).shape;
  const Strides& image_strides = states_[node.operands[0]].strides;
  const Strides& result_strides = states_[node.operands[1]].strides;
  Index pixel{0, index[0] / (node.shape[0] / op.groups) * node.shape[1] + index[1]};
  Index place{0, index[0]};
  Value sum;
  do {
    bool inside = true;
    for (size_t i = 0; i < op.filter.size(); ++i) {
      pixel[i + 2] = pixel_at(op.window, i, place[i + 2], index[i + 2]);
      inside = inside && pixel[i + 2] >= 0 && pixel[i + 2] < image[i + 2];
    }
    if (inside) {
      sum = dot(node, sum, image[0], {offset_of(pixel, image_strides), offset_of(place, result_strides)},
                {image_strides[0], result_strides[0]});
    }
  } while (next_index(std::span(place).subspan(2), std::span(result).subspan(2)));
  return sum;
}

}  // namespace rabbet::detail
