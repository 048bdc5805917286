#include "backends/cuda/generated/generate.h"

#include <algorithm>
#include <array>
#include <utility>

namespace rabbet::detail::cuda {
namespace {

/// Each `write` sets the members of a struct of fetch.cuh, and returns its type.
class FetchWriter {
 public:
  FetchWriter(Writer& writer, const Graph& graph, const Node& node, const Axes& order, int64_t vector_width)
      : writer_(writer),
        graph_(graph),
        node_(node),
        order_(order),
        place_(inverse_order(order)),
        rank_(order.size()),
        vector_width_(vector_width),
        name_(cat("fetch", &node - graph.nodes.data())) {}

  std::string declare() {
    const std::string type = std::visit([&](const auto& op) { return write(op); }, node_.op);
    return writer_.object(type, name_, members_);
  }

  bool is_vectorized() const { return is_vectorized_ && vector_width_ > 1; }

  template <class Other>
  std::string write(const Other& /*op*/) {
    fail("no kernel fetches ", Other::name);
  }

  std::string write(const Iota& /*op*/) {
    is_vectorized_ = false;
    return "Iota";
  }

  std::string write(const Gather& op) {
    // The last tile of a flat tensor may be short, and what lies past its indices must not be checked.
    const bool are_many = vector_width_ > 1 && node_.shape[order_.back()] % vector_width_ == 0 &&
                          OperandLayout{&operand(1), strides_of(1)}.is_vector(order_.back(), vector_width_);
    if (are_many) {
      set_operand("data", 0, strides_of(0));
      set_operand("indices", 1, strides_of(1));
    } else {
      vector_operand("data", 0);
      uniform_operand("indices", 1);
      varies_along(op.axis);
    }
    set("size", operand(0).shape[op.axis]);
    set("fault", writer_.patched("int*", ParamPatch::fault));
    return type(are_many ? "GatherEach" : "Gather", operand(1).dtype, rank_, place_[op.axis]);
  }

  std::string write(const Scatter& op) {
    constexpr std::array combiners{"second_op", "add_op", "multiply_op", "minimum_op", "maximum_op"};
    vector_operand("data", 0);
    uniform_operand("indices", 1);
    vector_operand("updates", 2);
    uniform_operand("order", 3);
    varies_along(op.axis);
    set("size", node_.shape[op.axis]);
    set("count", operand(1).shape[op.axis]);
    set("fault", writer_.patched("int*", ParamPatch::fault));
    return type("Scatter", operand(1).dtype, rank_, place_[op.axis], combiners.at(static_cast<size_t>(op.mode)));
  }

  std::string write(const Concat& op) {
    const size_t count = node_.operands.size();
    int64_t* const starts = &writer_.param<int64_t>("i64", name_, count);
    std::vector<Strides> strides;
    for (size_t i = 0; i < count; ++i) {
      check_vector(i, strides_of(i));
      strides.push_back(permuted(strides_of(i), order_));
      if (i > 0) starts[i] = starts[i - 1] + operand(i - 1).shape[op.axis];
      if (starts[i] % vector_width_ != 0) varies_along(op.axis);
    }
    set("starts", "p." + name_);
    set("parts", writer_.operands(node_.operands, strides));
    return type("Concat", rank_, place_[op.axis], count);
  }

  std::string write(const Pad& op) {
    constexpr std::array modes{"constant", "edge", "reflect", "wrap"};
    vector_operand("data", 0);
    int padded = 0;
    for (int64_t axis = 0; axis < rank_; ++axis) {
      if (op.before[axis] + op.after[axis] == 0) continue;
      padded |= 1 << place_[axis];
      set(cat("before[", place_[axis], ']'), op.before[axis]);
      set(cat("sizes[", place_[axis], ']'), operand(0).shape[axis]);
      varies_along(axis);
    }
    return type("Pad", rank_, padded, cat("PadMode::", modes.at(static_cast<size_t>(op.mode))));
  }

  std::string write(const Pool& op) {
    constexpr std::array kinds{"max", "average", "padded_average"};
    set_planes("planes", 0);
    const std::string axes = window_axes(op.size, op.window, Strides(rank_), element_count(op.size) <= 27);
    return type("Pool", rank_, cat("Pooling::", kinds.at(static_cast<size_t>(op.kind))), axes);
  }

  std::string write(const PoolPosition& op) {
    set_planes("planes", 0);
    const std::string axes =
        window_axes(op.pool.size, op.pool.window, Strides(rank_), element_count(op.pool.size) <= 27);
    return type("PoolPosition", node_.dtype, rank_, axes);
  }

  std::string write(const Unpool& op) {
    const bool has_positions = node_.operands.size() > 1;
    set_planes("planes", 0);
    if (has_positions) set_planes("positions", 1);
    std::vector<std::string> types(3 - op.size.size(), "Covering<-1, 1, 1, 1>");
    for (size_t i = 0; i < op.size.size(); ++i) {
      varies_along(static_cast<int64_t>(i) + 2);
      const std::string axis = cat("axes[", types.size(), "].");
      set(axis + "windows", operand(0).shape[i + 2]);
      set(axis + "before", op.window.before[i]);
      set(axis + "step", strides_of(0)[i + 2]);
      if (has_positions) set(axis + "position_step", strides_of(1)[i + 2]);
      types.push_back(instance("Covering", place_[i + 2], op.size[i], op.window.stride[i], op.window.dilation[i]));
    }
    return type("Unpool", has_positions ? cat(operand(1).dtype) : "void", rank_, join(types, ", "));
  }

  std::string write(const ConvWeightGradient& op) {
    is_vectorized_ = false;
    set("image", writer_.operand(node_.operands[0], {strides_of(0)[0], strides_of(0)[1]}));
    set("gradient", writer_.operand(node_.operands[1], {strides_of(1)[0], strides_of(1)[1]}));
    set("images", operand(0).shape[0]);
    set("inputs_per_group", node_.shape[1]);
    set("outputs_per_group", writer_.divmod(node_.shape[0] / op.groups));
    const Shape& places = operand(1).shape;
    return type("ConvWeightGradient", rank_, place_[0], place_[1],
                window_axes({places.begin() + 2, places.end()}, op.window, strides_of(1), false));
  }

  std::string write(const MatMul& /*op*/) {
    Strides a = strides_of(0);
    Strides b = strides_of(1);
    check_vector(1, b);
    set("length", operand(0).shape.back());
    set("a_step", std::exchange(a[rank_ - 1], 0));
    set("b_step", std::exchange(b[rank_ - 2], 0));
    if (order_.back() != rank_ - 1) is_vectorized_ = false;
    set_operand("a", 0, a);
    set_operand("b", 1, b);
    return type("MatMul", operand(1).dtype, compute_type(node_.dtype), rank_);
  }

  std::string write(const Conv& op) {
    is_vectorized_ = false;
    const Strides image = strides_of(0);
    const Strides weight = strides_of(1);
    Strides batch(rank_);
    batch[0] = image[0];
    set_operand("images", 0, batch);
    set("weight", writer_.operand(node_.operands[1], {}));
    const int64_t inputs = operand(0).shape[1] / op.groups;
    const int64_t outputs = node_.shape[1] / op.groups;
    set("inputs_per_group", inputs);
    set("image_input_step", image[1]);
    set("weight_input_step", weight[op.transposed ? 0 : 1]);
    set("weight_output_step", weight[op.transposed ? 1 : 0]);
    set("weight_group_step", weight[0] * (op.transposed ? inputs : outputs));
    set("outputs_per_group", writer_.divmod(outputs));
    const Shape& filter = operand(1).shape;
    return type("Conv", operand(1).dtype, compute_type(node_.dtype), rank_, place_[1], op.transposed,
                window_axes({filter.begin() + 2, filter.end()}, op.window, weight, false));
  }

 private:
  const Node& operand(size_t i) const { return graph_.operand(node_, i); }
  Strides strides_of(size_t i) const { return broadcast_strides(operand(i).shape, operand(i).strides, rank_); }

  template <class... Arguments>
  std::string type(std::string_view name, const Arguments&... arguments) const {
    return instance(name, operand(0).dtype, arguments...);
  }

  void varies_along(int64_t axis) { is_vectorized_ = is_vectorized_ && axis != order_.back(); }

  void check_vector(size_t i, const Strides& strides) {
    is_vectorized_ = is_vectorized_ && OperandLayout{&operand(i), strides}.is_vector(order_.back(), vector_width_);
  }

  void set(std::string member, std::string value) { members_.emplace_back(std::move(member), std::move(value)); }
  void set(std::string member, int64_t value) { set(std::move(member), writer_.integer(value)); }
  void set_operand(const char* member, size_t i, const Strides& strides) {
    set(member, writer_.operand(node_.operands[i], permuted(strides, order_)));
  }

  void vector_operand(const char* member, size_t i) {
    check_vector(i, strides_of(i));
    set_operand(member, i, strides_of(i));
  }

  /// An image, with no strides on its spatial axes.
  void set_planes(const char* member, size_t i) {
    Strides planes = strides_of(i);
    check_vector(i, planes);
    std::fill(planes.begin() + 2, planes.end(), 0);
    set_operand(member, i, planes);
  }

  /// One that a vector's elements must share.
  void uniform_operand(const char* member, size_t i) {
    is_vectorized_ = is_vectorized_ && strides_of(i)[order_.back()] == 0;
    set_operand(member, i, strides_of(i));
  }

  /// Sets the last of three WindowAxis structs, and returns the Spatial types of all.
  std::string window_axes(const Shape& taps, const Window& window, const Strides& filter_strides, bool unrolled) {
    std::vector<std::string> types(3 - taps.size(), "Spatial<-1, 1>");
    for (size_t i = 0; i < taps.size(); ++i) {
      varies_along(static_cast<int64_t>(i) + 2);
      for (const auto& [member, value] : {std::pair("taps", taps[i]),
                                          {"image_size", operand(0).shape[i + 2]},
                                          {"stride", window.stride[i]},
                                          {"dilation", window.dilation[i]},
                                          {"before", window.before[i]},
                                          {"after", window.after[i]},
                                          {"image_step", strides_of(0)[i + 2]},
                                          {"filter_step", filter_strides[i + 2]}})
        set(cat("axes[", types.size(), "].", member), value);
      types.push_back(instance("Spatial", place_[i + 2], unrolled ? taps[i] : 0));
    }
    return join(types, ", ");
  }

  Writer& writer_;
  const Graph& graph_;
  const Node& node_;
  const Axes& order_;
  Axes place_;  ///< The kernel's number for each of the node's axes.
  int64_t rank_;
  int64_t vector_width_;
  std::string name_;
  Writer::Members members_;
  bool is_vectorized_ = true;
};

}  // namespace

std::string write_fetch(Writer& writer, const Graph& graph, NodeId id, const Axes& order, int64_t vector_width) {
  const Node& node = graph[id];
  FetchWriter fetch(writer, graph, node, order, vector_width);
  const std::string name = fetch.declare();
  const std::string fill = node.is<Pad>() ? ", " + writer.value_as(node.operands[1], node.dtype) : "";
  return cat("tile.template fetch<", fetch.is_vectorized(), ">(", name, fill, ')');
}

bool wants_one_element(const Node& node, int64_t axis) {
  const bool pools = node.is<Pool>() || node.is<PoolPosition>() || node.is<Unpool>();
  return node.is<Conv>() || node.is<ConvWeightGradient>() || (pools && axis >= 2);
}

}  // namespace rabbet::detail::cuda
