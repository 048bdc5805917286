#include "backends/cuda/generated/fetch.h"

#include <algorithm>
#include <array>
#include <utility>

namespace rabbet::detail::cuda {
namespace {

/// Each `write` adds one struct's words in the order of fetch.cuh, and returns its type.
class FetchWriter {
 public:
  FetchWriter(Writer& writer, const Graph& graph, const Node& node, const Axes& order, int64_t lanes)
      : writer_(writer),
        graph_(graph),
        node_(node),
        order_(order),
        place_(inverse_order(order)),
        rank_(order.size()),
        lanes_(lanes) {}

  bool lanes_alike() const { return lanes_alike_ && lanes_ > 1; }

  template <class Other>
  std::string write(const Other& /*op*/) {
    fail("no kernel fetches ", Other::name);
  }

  std::string write(const Iota& /*op*/) {
    lanes_alike_ = false;
    writer_.words({0});
    return "Iota";
  }

  std::string write(const Gather& op) {
    vector_operand(0, strides_of(0));
    uniform_operand(1, strides_of(1));
    varies_along(op.axis);
    writer_.words({operand(0).shape[op.axis]});
    writer_.slot(Program::Slot::fault);
    return type("Gather", operand(1).dtype, rank_, place_[op.axis]);
  }

  std::string write(const Scatter& op) {
    constexpr std::array combiners{"second_op", "add_op", "multiply_op", "minimum_op", "maximum_op"};
    vector_operand(0, strides_of(0));
    uniform_operand(1, strides_of(1));
    vector_operand(2, strides_of(2));
    uniform_operand(3, strides_of(3));
    varies_along(op.axis);
    writer_.words({node_.shape[op.axis], operand(1).shape[op.axis]});
    writer_.slot(Program::Slot::fault);
    return type("Scatter", operand(1).dtype, rank_, place_[op.axis], combiners.at(static_cast<size_t>(op.mode)));
  }

  std::string write(const Concat& op) {
    std::vector<int64_t> starts;
    int64_t start = 0;
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      vector_operand(i, strides_of(i));
      if (start % lanes_ != 0) varies_along(op.axis);
      starts.push_back(start);
      start += operand(i).shape[op.axis];
    }
    writer_.words(starts);
    return type("Concat", rank_, place_[op.axis], starts.size());
  }

  std::string write(const Pad& op) {
    constexpr std::array modes{"constant", "edge", "reflect", "wrap"};
    vector_operand(0, strides_of(0));
    writer_.words(permuted(op.before, order_));
    writer_.words(permuted(operand(0).shape, order_));
    int padded = 0;
    for (int64_t axis = 0; axis < rank_; ++axis) {
      if (op.before[axis] + op.after[axis] == 0) continue;
      padded |= 1 << place_[axis];
      varies_along(axis);
    }
    return type("Pad", rank_, padded, cat("PadMode::", modes.at(static_cast<size_t>(op.mode))));
  }

  std::string write(const Pool& op) {
    constexpr std::array kinds{"max", "average", "padded_average"};
    Strides planes = strides_of(0);
    check_vector(0, planes);
    std::fill(planes.begin() + 2, planes.end(), 0);
    writer_.operand(node_.operands[0], permuted(planes, order_));
    const std::string axes = window_axes(op.size, op.window, Strides(rank_), element_count(op.size) <= 27);
    return type("Pool", rank_, cat("Pooling::", kinds.at(static_cast<size_t>(op.kind))), axes);
  }

  std::string write(const MatMul& /*op*/) {
    Strides a = strides_of(0);
    Strides b = strides_of(1);
    check_vector(1, b);
    const std::vector<int64_t> sum{operand(0).shape.back(), std::exchange(a[rank_ - 1], 0),
                                   std::exchange(b[rank_ - 2], 0)};
    if (order_.back() != rank_ - 1) lanes_alike_ = false;
    writer_.operand(node_.operands[0], permuted(a, order_));
    writer_.operand(node_.operands[1], permuted(b, order_));
    writer_.words(sum);
    return type("MatMul", rank_);
  }

  std::string write(const Conv& op) {
    lanes_alike_ = false;
    const Strides image = strides_of(0);
    const Strides weight = strides_of(1);
    Strides batch(rank_);
    batch[0] = image[0];
    writer_.operand(node_.operands[0], permuted(batch, order_));
    writer_.operand(node_.operands[1], {});
    const int64_t inputs = operand(0).shape[1] / op.groups;
    const int64_t outputs = node_.shape[1] / op.groups;
    writer_.words({inputs, image[1], weight[op.transposed ? 0 : 1], weight[op.transposed ? 1 : 0],
                   weight[0] * (op.transposed ? inputs : outputs)});
    writer_.divisor(outputs);
    const Shape& filter = operand(1).shape;
    return type("Conv", rank_, place_[1], spelled(op.transposed),
                window_axes({filter.begin() + 2, filter.end()}, op.window, weight, false));
  }

 private:
  const Node& operand(size_t i) const { return graph_.operand(node_, i); }
  Strides strides_of(size_t i) const { return broadcast_strides(operand(i).shape, operand(i).strides, rank_); }

  template <class... Arguments>
  std::string type(std::string_view name, const Arguments&... arguments) const {
    return cat(name, '<', join(std::array{cat(operand(0).dtype), cat(arguments)...}, ", "), '>');
  }

  void varies_along(int64_t axis) { lanes_alike_ = lanes_alike_ && axis != order_.back(); }

  void check_vector(size_t i, const Strides& strides) {
    lanes_alike_ = lanes_alike_ && OperandLayout{&operand(i), strides}.is_vector(order_.back(), lanes_);
  }

  void vector_operand(size_t i, const Strides& strides) {
    check_vector(i, strides);
    writer_.operand(node_.operands[i], permuted(strides, order_));
  }

  /// One that all lanes must share.
  void uniform_operand(size_t i, const Strides& strides) {
    lanes_alike_ = lanes_alike_ && strides[order_.back()] == 0;
    writer_.operand(node_.operands[i], permuted(strides, order_));
  }

  /// Adds the words of three WindowAxis structs, and returns their Spatial types.
  std::string window_axes(const Shape& taps, const Window& window, const Strides& filter_strides, bool unrolled) {
    std::vector<std::string> types;
    for (size_t missing = taps.size(); missing < 3; ++missing) {
      writer_.words({1, 1, 1, 1, 0, 0, 0, 0});
      types.emplace_back("Spatial<-1, 1>");
    }
    for (size_t i = 0; i < taps.size(); ++i) {
      varies_along(static_cast<int64_t>(i) + 2);
      writer_.words({taps[i], operand(0).shape[i + 2], window.stride[i], window.dilation[i], window.before[i],
                     window.after[i], strides_of(0)[i + 2], filter_strides[i + 2]});
      types.push_back(cat("Spatial<", place_[i + 2], ", ", unrolled ? taps[i] : 0, '>'));
    }
    return join(types, ", ");
  }

  Writer& writer_;
  const Graph& graph_;
  const Node& node_;
  const Axes& order_;
  Axes place_;  ///< The kernel's number for each of the node's axes.
  int64_t rank_;
  int64_t lanes_;
  bool lanes_alike_ = true;
};

}  // namespace

std::string write_fetch(Writer& writer, const Graph& graph, NodeId id, const Axes& order, int64_t lanes) {
  const Node& node = graph[id];
  FetchWriter fetch(writer, graph, node, order, lanes);
  const std::string type = std::visit([&](const auto& op) { return fetch.write(op); }, node.op);
  const std::string fill = node.is<Pad>() ? ", " + writer.value_as(node.operands[1], node.dtype) : "";
  return cat("tile.template fetch<", spelled(fetch.lanes_alike()), ">(", writer.field(type, cat("fetch", id)), fill,
             ')');
}

bool wants_one_lane(const Node& node, int64_t axis) { return node.is<Conv>() || (node.is<Pool>() && axis >= 2); }

}  // namespace rabbet::detail::cuda
