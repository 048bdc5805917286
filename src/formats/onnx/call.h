#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "api/sizes.h"
#include "formats/onnx/graph.h"

namespace rabbet::detail::onnx {

class Walker;

using Sequence = std::vector<Tensor>;

/// What a name of the graph stands for: a tensor, a sequence, or neither. An optional is its element, if it has one.
struct Value {
  Tensor tensor;
  bool constant = false;  ///< Whether weights and shapes alone decide it.
  std::shared_ptr<const Sequence> sequence;

  bool is_present() const { return tensor.defined() || sequence != nullptr; }
};

inline Value sequence_value(Sequence items, bool constant) {
  return {{}, constant, std::make_shared<const Sequence>(std::move(items))};
}

/// One node with its inputs, as its operator sees it. It notes what the operator asks for, and `finish` refuses the
/// rest: an attribute or an input that nobody implemented can never be ignored in silence.
class Call {
 public:
  Call(const Node& node, std::vector<Value> inputs, Walker& walker);

  const Node& node() const { return node_; }
  std::int64_t opset() const { return node_.opset; }
  std::size_t input_count() const { return inputs_.size(); }
  std::size_t output_count() const { return node_.outputs.size(); }
  bool wants_output(std::size_t index) const;

  const Tensor& input(std::size_t index);
  /// Undefined if it is left out.
  Tensor optional_input(std::size_t index);
  bool has_input(std::size_t index) { return optional_input(index).defined(); }
  /// All of them, for an operator that takes one or more.
  std::vector<Tensor> inputs();
  /// Of any kind.
  const Value& value(std::size_t index);
  const Sequence& sequence(std::size_t index);
  /// For running subgraphs.
  Walker& walker() const { return walker_; }

  /// Of an input that is there.
  const Source& source(std::size_t index);
  /// The results of another operator on other inputs, with this node's attributes. Inputs may be undefined.
  std::vector<Tensor> trace_as(std::string_view domain, std::string_view type, std::int64_t opset,
                               const std::vector<Tensor>& inputs);

  bool is_constant(std::size_t index) const;
  bool all_constant() const;
  // These read an input's values now. If those depend on the model's data, that cuts the model into segments, as does
  // reading any other tensor's.
  Integers input_integers(std::size_t index);
  /// Unlike the others, it leaves the lengths among them free to vary.
  Sizes input_sizes(std::size_t index);
  std::vector<double> input_reals(std::size_t index);
  Scalar input_scalar(std::size_t index);
  /// A list that was an attribute until the opset `moved`, and has been an input since.
  std::optional<Integers> list(std::string_view name, std::int64_t moved, std::size_t index);
  std::optional<Sizes> size_list(std::string_view name, std::int64_t moved, std::size_t index);

  /// T is one of the kinds that an Attribute holds.
  template <class T>
  std::optional<T> find(std::string_view name) {
    const Attribute* attribute = consume(name);
    if (attribute == nullptr) return std::nullopt;
    if (const T* value = std::get_if<T>(&attribute->value)) return *value;
    fail("the attribute '{}' has the wrong type", name);
  }
  template <class T>
  T require(std::string_view name) {
    if (std::optional<T> value = find<T>(name)) return *std::move(value);
    fail("the attribute '{}' is missing", name);
  }
  std::int64_t integer(std::string_view name, std::int64_t otherwise) {
    return find<std::int64_t>(name).value_or(otherwise);
  }
  bool flag(std::string_view name, bool otherwise = false) { return integer(name, otherwise ? 1 : 0) != 0; }
  double real(std::string_view name, float otherwise) { return find<float>(name).value_or(otherwise); }
  /// A string that must be one of `supported`, and is the first of them by default.
  std::string_view choice(std::string_view name, std::initializer_list<std::string_view> supported);
  /// An integer of which only the default is supported.
  void only(std::string_view name, std::int64_t supported);
  /// An attribute that has no bearing on the result.
  void ignore(std::string_view name) { consume(name); }

  void finish() const;

 private:
  const Attribute* consume(std::string_view name);
  template <class Read>
  auto read_now(std::size_t index, Read read);

  const Node& node_;
  Walker& walker_;
  std::vector<Value> inputs_;
  std::vector<bool> inputs_read_;
  std::vector<bool> attributes_read_;
};

/// From the front, for an axis that may count from the end.
std::int64_t normal_axis(std::int64_t axis, std::int64_t rank);
/// Which of `rank` axes are listed. Refuses one that is listed twice.
std::vector<bool> axis_mask(const Axes& axes, std::int64_t rank);
/// first, first + 1, ... up to but without end.
Axes axis_range(std::int64_t first, std::int64_t end);
/// As a matrix whose rows are the axes before `axis`.
Tensor flatten_at(const Tensor& x, std::int64_t axis);

}  // namespace rabbet::detail::onnx
