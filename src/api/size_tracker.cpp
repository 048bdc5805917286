#include "api/size_tracker.h"

#include <algorithm>
#include <array>

#include "graph/evaluator.h"

namespace rabbet::detail {
namespace {

constexpr int64_t most_followed = 64;

/// Whether a value comes out of a conversion as it went in. For one that varies, that becomes a guard.
bool is_held_by(DType dtype, const Size& value) {
  if (dtype == DType::i64) return true;
  if (dtype == DType::boolean) return !value.varies() && (value == 0 || value == 1);
  if (is_floating(dtype)) return !is_narrow_float(dtype) && value > -(1 << 24) && value < 1 << 24;
  return value >= lowest_value(dtype).whole && (dtype == DType::u64 || value <= highest_value(dtype).whole);
}

std::optional<Size> quotient(const Size& a, const Size& b, bool truncates) {
  if (b <= 0) return std::nullopt;
  return truncates && a < 0 ? std::nullopt : std::optional(a / b);
}

std::optional<Size> applied(Fn fn, const Size& a, const Size& b, const Size& c) {
  const auto truth = [](bool holds) { return Size(static_cast<int>(holds)); };
  switch (fn) {
    case Fn::copy:
    case Fn::cast: return a;
    case Fn::add: return a + b;
    case Fn::subtract: return a - b;
    case Fn::multiply: return a * b;
    case Fn::negative: return -a;
    case Fn::abs: return a < 0 ? -a : a;
    case Fn::minimum: return std::min(a, b);
    case Fn::maximum: return std::max(a, b);
    case Fn::clip: return std::min(std::max(a, b), c);
    case Fn::where: return a != 0 ? b : c;
    case Fn::floor_divide:
    case Fn::trunc_divide: return quotient(a, b, fn == Fn::trunc_divide);
    case Fn::remainder:
    case Fn::fmod: {
      const std::optional<Size> whole = quotient(a, b, fn == Fn::fmod);
      return whole ? std::optional(a - *whole * b) : std::nullopt;
    }
    case Fn::equal: return truth(a == b);
    case Fn::not_equal: return truth(a != b);
    case Fn::less: return truth(a < b);
    case Fn::less_equal: return truth(a <= b);
    case Fn::greater: return truth(a > b);
    case Fn::greater_equal: return truth(a >= b);
    case Fn::logical_and: return truth(a != 0 && b != 0);
    case Fn::logical_or: return truth(a != 0 || b != 0);
    case Fn::logical_not: return truth(a == 0);
    default: return std::nullopt;
  }
}

const Size& element_of(const Sizes& values, int64_t offset) { return values[values.size() == 1 ? 0 : offset]; }

}  // namespace

void SizeTracker::catch_up(const GivenSizes* given) {
  for (auto id = static_cast<NodeId>(sizes_.shapes.size()); id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    const GivenSizes* own = id + 1 == graph_.size() ? given : nullptr;
    sizes_.shapes.push_back(result_sizes(node, sizes_.shapes, own != nullptr ? &own->shape : nullptr));
    bool varies = any_varies(sizes_.shapes.back());
    if (node.is<Slice>()) {
      sizes_.starts[id] = own != nullptr && own->start ? *own->start : node.as<Slice>().start;
      varies = varies || sizes_.starts[id].varies();
    }
    const auto is_plain = [&](NodeId operand) -> bool { return is_plain_[operand]; };
    is_plain_.push_back(!varies && !node.is<Input>() && std::ranges::all_of(node.operands, is_plain));
    if (std::optional<Sizes> values = follow(id)) set_values(id, *std::move(values));
  }
}

void SizeTracker::set_values(NodeId id, Sizes values) {
  is_plain_[id] = !any_varies(values) && !any_varies(sizes_.shapes[id]);
  sizes_.values[id] = std::move(values);
}

const Sizes* SizeTracker::values_of(NodeId id) const {
  const auto found = sizes_.values.find(id);
  return found != sizes_.values.end() ? &found->second : nullptr;
}

void SizeTracker::pin(NodeId value) {
  for (std::vector<NodeId> pending{value}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (is_plain_[id]) continue;
    is_plain_[id] = true;
    for (const Size& size : sizes_.shapes[id]) size.pinned();
    if (const Sizes* values = values_of(id)) {
      for (const Size& size : *values) size.pinned();
      continue;
    }
    if (graph_[id].is<Slice>()) sizes_.starts[id].pinned();
    pending.insert(pending.end(), graph_[id].operands.begin(), graph_[id].operands.end());
  }
}

std::optional<Sizes> SizeTracker::known(NodeId id) {
  if (const Sizes* values = values_of(id)) return *values;
  const Node& node = graph_[id];
  if (is_floating(node.dtype) || node.dtype == DType::u64) return std::nullopt;
  if (node.size() == 0) return Sizes();
  if (const Node& root = graph_[graph_.root_of(id)]; root.is<Literal>() && !sizes_.values.contains(graph_.root_of(id)))
    return Sizes{root.as<Literal>().word.value(root.dtype).whole};
  if (!is_plain_[id] || node.size() > most_followed) return std::nullopt;
  const std::optional<Tensor> constant = constants_.evaluate(id);
  if (!constant) return std::nullopt;
  const TensorImpl& elements = impl_of(*constant);
  Sizes values;
  for (int64_t i = 0; i < node.size(); ++i)
    values.emplace_back(load_value(node.dtype, elements.data + i * size_of(node.dtype)).whole);
  return values;
}

std::optional<Sizes> SizeTracker::follow(NodeId id) {
  const Node& node = graph_[id];
  const bool moves = node.role() == Role::view || node.is<Concat>() || node.is<Gather>();
  const auto is_followed = [&](NodeId operand) { return sizes_.values.contains(operand); };
  const bool maps = node.is<Elementwise>() && node.strides.empty();
  if (!moves && !maps && !node.is<Reduce>()) return std::nullopt;
  // A sum of ones may be a length too.
  if (std::ranges::none_of(node.operands, is_followed) && (!node.is<Reduce>() || is_plain_[id])) return std::nullopt;
  std::vector<Sizes> operands;
  for (const NodeId operand : node.operands) {
    std::optional<Sizes> values = known(operand);
    if (!values) return std::nullopt;
    operands.push_back(*std::move(values));
  }
  if (node.size() == 0) return std::nullopt;
  if (node.is<Reduce>()) return reduced(node, operands[0]);
  const bool is_uniform = std::ranges::all_of(operands, [](const Sizes& values) { return values.size() == 1; });
  if (is_uniform && node.role() == Role::view) return operands[0];
  if (is_uniform && maps) return mapped({node.op, {}, node.dtype}, operands);

  const auto varies = [&](NodeId value) { return any_varies(sizes_.shapes[value]); };
  if (node.size() > most_followed || varies(id) || std::ranges::any_of(node.operands, varies) ||
      (node.is<Slice>() && sizes_.starts[id].varies()) || (node.is<Gather>() && any_varies(operands[1]))) {
    return std::nullopt;
  }
  return moves ? moved(node, operands) : mapped(node, operands);
}

/// The evaluator moves the elements' numbers in their place.
std::optional<Sizes> SizeTracker::moved(const Node& node, const std::vector<Sizes>& operands) const {
  Group group;
  Node alone{node.op, {}, DType::i64, node.shape};
  for (const NodeId id : node.operands) {
    const Shape& shape = graph_[id].shape;
    alone.operands.push_back(group.graph.append({Input{}, {}, DType::i64, shape, row_major_strides(shape)}));
  }
  const NodeId result = group.graph.append(std::move(alone));
  const int64_t count = std::ssize(operands);
  Evaluator evaluator(group, [&](size_t input, int64_t offset) -> Value {
    return {node.is<Gather>() && input == 1 ? element_of(operands[1], offset).example()
                                            : offset * count + static_cast<int64_t>(input)};
  });
  Sizes values;
  for (int64_t i = 0; i < node.size(); ++i) {
    const int64_t source = evaluator.at(result, Evaluator::index_at(i, node.shape)).whole;
    values.push_back(element_of(operands[source % count], source / count));
  }
  return values;
}

std::optional<Sizes> SizeTracker::mapped(const Node& node, const std::vector<Sizes>& operands) const {
  const auto& op = node.as<Elementwise>();
  if (is_floating(op.operand_type) && !node.is(Fn::cast)) return std::nullopt;
  Sizes values;
  for (int64_t i = 0; i < node.size(); ++i) {
    Sizes elements(3);
    for (size_t k = 0; k < operands.size(); ++k) {
      const Shape& shape = node.operands.empty() ? node.shape : graph_.operand(node, k).shape;
      const Strides strides = broadcast_strides(shape, row_major_strides(shape), node.shape.size());
      elements[k] = element_of(operands[k], Evaluator::offset_of(Evaluator::index_at(i, node.shape), strides));
      if (op.operand_type == DType::boolean) elements[k] = static_cast<int>(elements[k] != 0);
      if (!is_held_by(op.operand_type, elements[k])) return std::nullopt;
    }
    const std::optional<Size> value = applied(op.fn, elements[0], elements[1], elements[2]);
    if (!value || !is_held_by(node.dtype, *value)) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

std::optional<Sizes> SizeTracker::reduced(const Node& node, const Sizes& operand) const {
  const auto& op = node.as<Reduce>();
  const Size terms = product_of(permuted(sizes_.shapes[node.operands[0]], op.axes));
  if (is_floating(node.dtype) || op.finds_position() || terms < 1 || (operand.size() > 1 && node.size() > 1))
    return std::nullopt;
  if (operand.size() == 1 && op.kind == Reduction::prod && !terms.is(1)) return std::nullopt;
  constexpr std::array combiners{Fn::add,  Fn::multiply, Fn::minimum,    Fn::maximum,
                                 Fn::copy, Fn::copy,     Fn::logical_or, Fn::logical_and};
  Size total = node.dtype == DType::boolean ? static_cast<int>(operand[0] != 0) : operand[0];
  if (operand.size() == 1 && op.kind == Reduction::sum) total = total * terms;
  for (const Size& value : std::span(operand).subspan(1))
    total = applied(combiners.at(static_cast<size_t>(op.kind)), total, value, 0).value_or(0);
  return is_held_by(node.dtype, total) ? std::optional(Sizes{total}) : std::nullopt;
}

}  // namespace rabbet::detail
