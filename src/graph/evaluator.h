#pragma once

#include <array>
#include <functional>
#include <unordered_map>
#include <vector>

#include "graph/group.h"

namespace rabbet::detail {

/// The meaning of a group: plain loops and wide accumulators, one element at a time. It is the oracle for every kernel,
/// and cheap to ask for a few elements of a large result. Not thread-safe, and not for several results.
class Evaluator {
 public:
  using Index = std::array<int64_t, max_rank>;
  /// Reads an input at an offset, in elements, from its first element.
  using Reader = std::function<Value(size_t input, int64_t offset)>;

  Evaluator(const Group& group, Reader read);

  /// One element of a node. Axes of size 1 ignore their index. Throws if it meets a bad index.
  Value at(NodeId id, const Index& index);

  static Index index_at(int64_t position, const Shape& shape);
  static int64_t offset_of(const Index& index, const Strides& strides);

 private:
  struct State {
    Strides strides;  ///< In memory for an input, else row-major; 0 where the size is 1.
    size_t input = 0;
    int64_t last_position = -1;  ///< Values with several readers are asked for the same element in a row.
    Value last_value;
    std::unordered_map<int64_t, Value> known;  ///< The results of operations on whole rows, and what products read.
  };

  /// An operand at its reader's index, converted.
  Value operand(const Node& reader, size_t i, const Index& index, DType as);
  /// An index operand's value, wrapped and checked.
  int64_t position_along(const Node& reader, const Index& index, int64_t axis);
  /// At an offset by the strides in its state.
  Value read(NodeId id, int64_t offset);
  Value compute(NodeId id, const Index& index);

  Value elementwise(const Node& node, const Index& index);
  Value reduce(const Node& node, Index index);
  void scan_lane(NodeId id, Index index);
  void sort_lane(NodeId id, Index index);
  Value permute(const Node& node, const Index& index);
  Value scatter(const Node& node, const Index& index);
  Value concat(const Node& node, Index index);
  Value append(const Node& node, Index index);
  Value pad(const Node& node, Index index);
  Value pool(const Node& node, const Index& index);
  Value pool_position(const Node& node, const Index& index);
  Value unpool(const Node& node, const Index& index);
  Value conv_weight_gradient(const Node& node, const Index& index);
  Value matmul(const Node& node, const Index& index);
  Value conv(const Node& node, const Index& index);
  /// Of the packed weights that are a node's operands from `first` on.
  double weight(const Node& node, size_t first, BlockFormat format, int64_t row, int64_t k);
  Value packed_matmul(const Node& node, Index index);
  void attend_row(NodeId id, Index index);
  void recur_row(NodeId id, int64_t row, int64_t direction);
  Value fft(const Node& node, Index index);
  /// The sum of `count` products of the node's two operands.
  Value dot(const Node& node, Value sum, int64_t count, std::array<int64_t, 2> offsets, std::array<int64_t, 2> steps);

  const Graph& graph_;
  Reader read_;
  std::vector<bool> rounded_;
  std::vector<State> states_;
};

/// One row of elementwise.def on values of the compute type `type`. Floats are worked in f64.
Value apply_fn(Fn fn, DType type, Value a, Value b = {}, Value c = {});

}  // namespace rabbet::detail
