#include "graph/ops.h"

#include <algorithm>
#include <array>

#include "core/key.h"

namespace rabbet::detail {

Role role_of(const Op& op) {
  return std::visit([](const auto& primitive) { return primitive.role; }, op);
}

std::string_view name_of(Reduction kind) {
  constexpr std::array names{"sum", "prod", "min", "max", "argmin", "argmax", "any", "all"};
  return names.at(static_cast<size_t>(kind));
}

std::string_view name_of(const Op& op) {
  if (const auto* elementwise = std::get_if<Elementwise>(&op)) return info_of(elementwise->fn).name;
  if (const auto* reduce = std::get_if<Reduce>(&op)) return name_of(reduce->kind);
  if (const auto* pool = std::get_if<Pool>(&op)) return pool->kind == Pooling::max ? "max_pool" : "average_pool";
  if (const auto* softmax = std::get_if<Softmax>(&op)) return softmax->logarithm ? "log_softmax" : "softmax";
  if (const auto* norm = std::get_if<Norm>(&op))
    return std::array{"layer_norm", "rms_norm", "group_norm", "batch_norm", "batch_norm"}.at(norm->kind);
  if (const auto* custom = std::get_if<Custom>(&op)) return custom->routine->name;
  return std::visit([](const auto& primitive) { return primitive.name; }, op);
}

bool widens(const Op& op) {
  if (const auto* conv = std::get_if<Conv>(&op)) return conv->widens;
  return std::holds_alternative<MatMul>(op) && std::get<MatMul>(op).widens;
}

bool is_quantized(const Op& op) {
  return widens(op) || std::holds_alternative<PackedMatMul>(op) || std::holds_alternative<Unpack>(op);
}

void add_to_key(Key& key, const Op& op) {
  std::visit([&](const auto& primitive) { key.add(static_cast<std::uint8_t>(op.index()), primitive); }, op);
}

std::optional<ViewLayout> view_layout(const Op& view, const Shape& operand_shape, const Strides& operand_strides) {
  if (const auto* permute = std::get_if<Permute>(&view)) return ViewLayout{permuted(operand_strides, permute->order)};
  if (const auto* broadcast = std::get_if<Broadcast>(&view))
    return ViewLayout{broadcast_strides(operand_shape, operand_strides, broadcast->shape.size())};
  if (const auto* slice = std::get_if<Slice>(&view)) {
    ViewLayout layout{operand_strides, slice->count == 0 ? 0 : slice->start * operand_strides[slice->axis]};
    layout.strides[slice->axis] *= slice->step;
    return layout;
  }
  std::optional<Strides> strides = reshape_strides(operand_shape, operand_strides, std::get<Reshape>(view).shape);
  if (!strides) return std::nullopt;
  return ViewLayout{std::move(*strides)};
}

int64_t padded_source(int64_t position, int64_t size, PadMode mode) {
  if (position >= 0 && position < size) return position;
  switch (mode) {
    case PadMode::constant: break;
    case PadMode::edge: return std::clamp<int64_t>(position, 0, size - 1);
    case PadMode::wrap: return (position % size + size) % size;
    case PadMode::reflect: {
      const int64_t period = std::max<int64_t>(2 * size - 2, 1);
      const int64_t phase = std::abs(position) % period;
      return phase < size ? phase : period - phase;
    }
  }
  return -1;
}

}  // namespace rabbet::detail
