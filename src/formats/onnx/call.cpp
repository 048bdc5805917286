#include "formats/onnx/call.h"

#include <algorithm>
#include <numeric>

#include "formats/onnx/registry.h"
#include "formats/onnx/walker.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

/// Lists hold axes, sizes or the parts of a split. A longer one is a mistake, and costly to evaluate.
constexpr std::int64_t longest_list = 1 << 20;

}  // namespace

Call::Call(const Node& node, std::vector<Value> inputs, Walker& walker)
    : node_(node),
      walker_(walker),
      inputs_(std::move(inputs)),
      inputs_read_(inputs_.size()),
      attributes_read_(node.attributes.size()) {}

bool Call::wants_output(std::size_t index) const { return index < output_count() && !node_.outputs[index].empty(); }

const Value& Call::value(std::size_t index) {
  static const Value left_out{{}, true};
  if (index >= inputs_.size()) return left_out;
  inputs_read_[index] = true;
  return inputs_[index];
}

const Sequence& Call::sequence(std::size_t index) {
  if (!value(index).sequence) fail("input {} should be a sequence", index);
  return *inputs_[index].sequence;
}

Tensor Call::optional_input(std::size_t index) {
  if (value(index).sequence) fail("'{}' should be a tensor, but is a sequence", node_.inputs[index]);
  return value(index).tensor;
}

const Tensor& Call::input(std::size_t index) {
  if (!has_input(index)) fail("input {} is missing", index);
  return inputs_[index].tensor;
}

std::vector<Tensor> Call::inputs() {
  std::vector<Tensor> tensors{input(0)};
  for (std::size_t index = 1; index < inputs_.size(); ++index) tensors.push_back(input(index));
  return tensors;
}

const Source& Call::source(std::size_t index) {
  input(index);
  return walker_.model().sources[node_.reads[index]];
}

std::vector<Tensor> Call::trace_as(std::string_view domain, std::string_view type, std::int64_t opset,
                                   const std::vector<Tensor>& inputs) {
  Node other{.domain = domain, .type = type, .outputs = node_.outputs, .attributes = node_.attributes, .opset = opset};
  other.inputs.resize(inputs.size());
  std::vector<Value> values(inputs.size());
  std::ranges::transform(inputs, values.begin(), [](const Tensor& input) { return Value{input}; });
  Call call(other, std::move(values), walker_);
  call.attributes_read_ = attributes_read_;
  std::vector<Tensor> results = find_operator(other, opset)->trace(call).tensors;
  attributes_read_ = call.attributes_read_;
  return results;
}

bool Call::is_constant(std::size_t index) const { return index < inputs_.size() && inputs_[index].constant; }
bool Call::all_constant() const { return std::ranges::all_of(inputs_, &Value::constant); }

template <class Read>
auto Call::read_now(std::size_t index, Read read) {
  const Tensor& tensor = input(index);
  try {
    return read(tensor);
  } catch (const NeedsValues& need) {
    throw NeedsValues(fmt::format("the values of '{}' depend on the model's inputs", node_.inputs[index]),
                      need.arguments);
  }
}

Integers Call::input_integers(std::size_t index) {
  Integers integers;
  for (const Size& size : input_sizes(index)) integers.push_back(size.pinned());
  return integers;
}

Sizes Call::input_sizes(std::size_t index) {
  const Tensor& tensor = input(index);
  if (!is_integer(tensor.dtype()) || tensor.size() > longest_list)
    fail("'{}' should be a short list of integers, but is {}", node_.inputs[index], to_string(tensor.spec()));
  if (tensor.size() == 0) return {};
  return read_now(index, sizes_in);
}

std::vector<double> Call::input_reals(std::size_t index) {
  if (const Tensor& tensor = input(index); tensor.size() > longest_list)
    fail("'{}' should be a short list of numbers, but is {}", node_.inputs[index], to_string(tensor.spec()));
  return read_now(index, [](const Tensor& values) { return values.to_vector<double>(); });
}

Scalar Call::input_scalar(std::size_t index) {
  if (const Tensor& tensor = input(index); tensor.size() != 1)
    fail("'{}' should be one number, but is {}", node_.inputs[index], to_string(tensor.spec()));
  return read_now(index, [](const Tensor& value) -> Scalar {
    if (is_floating(value.dtype())) return value.item<double>();
    if (value.dtype() == DType::boolean) return value.item<bool>();
    if (value.dtype() == DType::u64) return value.item<std::uint64_t>();
    return value.item<std::int64_t>();
  });
}

std::optional<Integers> Call::list(std::string_view name, std::int64_t moved, std::size_t index) {
  if (opset() < moved) return find<Integers>(name);
  return has_input(index) ? std::optional(input_integers(index)) : std::nullopt;
}

std::optional<Sizes> Call::size_list(std::string_view name, std::int64_t moved, std::size_t index) {
  if (opset() >= moved) return has_input(index) ? std::optional(input_sizes(index)) : std::nullopt;
  const std::optional<Integers> given = find<Integers>(name);
  return given ? std::optional(as_sizes(*given)) : std::nullopt;
}

const Attribute* Call::consume(std::string_view name) {
  const auto found = std::ranges::find(node_.attributes, name, &Attribute::name);
  if (found == node_.attributes.end()) return nullptr;
  attributes_read_[found - node_.attributes.begin()] = true;
  return &*found;
}

std::string_view Call::choice(std::string_view name, std::initializer_list<std::string_view> supported) {
  const std::string_view value = find<std::string_view>(name).value_or(*supported.begin());
  if (std::ranges::find(supported, value) == supported.end()) fail("{}='{}' is not supported", name, value);
  return value;
}

void Call::only(std::string_view name, std::int64_t supported) {
  if (const std::int64_t value = integer(name, supported); value != supported)
    fail("{}={} is not supported", name, value);
}

void Call::finish() const {
  for (std::size_t i = 0; i < attributes_read_.size(); ++i) {
    if (!attributes_read_[i])
      fail("the attribute '{}' is not supported in opset {}", node_.attributes[i].name, opset());
  }
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_read_[i] || !inputs_[i].is_present()) continue;
    fail("input {} ('{}') is not supported in opset {}", i, node_.inputs[i], opset());
  }
}

std::int64_t normal_axis(std::int64_t axis, std::int64_t rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for {} axes", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

std::vector<bool> axis_mask(const Axes& axes, std::int64_t rank) {
  std::vector<bool> mask(rank);
  for (const std::int64_t axis : axes) {
    if (mask[normal_axis(axis, rank)]) fail("the axes {} name one axis twice", to_string(axes));
    mask[normal_axis(axis, rank)] = true;
  }
  return mask;
}

Axes axis_range(std::int64_t first, std::int64_t end) {
  Axes axes(std::max<std::int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Tensor flatten_at(const Tensor& x, std::int64_t axis) {
  const Sizes shape = followed_shape(x);
  const auto cut = shape.begin() + (axis == x.rank() ? axis : normal_axis(axis, x.rank()));
  return reshape_to(x, {product_of({shape.begin(), cut}), product_of({cut, shape.end()})});
}

}  // namespace rabbet::detail::onnx
