#include "formats/onnx/outline.h"

#include <algorithm>
#include <protozero/pbf_writer.hpp>

#include "formats/onnx/fields.h"
#include "formats/onnx/message.h"

namespace rabbet::detail::onnx {
namespace {

constexpr std::size_t largest_copied_field = 1024;
constexpr std::size_t window_bytes = 16 << 10;
/// Messages below this are copied whole, which bounds the recursion.
constexpr int deepest_outline = 32;

template <class... Fields>
bool is_among(std::uint32_t number, Fields... fields) {
  return ((number == static_cast<std::uint32_t>(fields)) || ...);
}

/// Of the message in a field, if that may lead to a tensor.
MessageKind kind_inside(MessageKind outer, std::uint32_t field) {
  using enum MessageKind;
  if (outer == model && is_among(field, ModelField::graph)) return graph;
  if (outer == model && is_among(field, ModelField::functions)) return function;
  if (outer == function && is_among(field, FunctionField::node)) return node;
  if (outer == graph && is_among(field, GraphField::node)) return node;
  if (outer == graph && is_among(field, GraphField::initializer)) return tensor;
  if (outer == node && is_among(field, NodeField::attribute)) return attribute;
  if (outer == attribute && is_among(field, AttributeField::t)) return tensor;
  if (outer == attribute && is_among(field, AttributeField::g)) return graph;
  return other;
}

bool holds_values(std::uint32_t field) {
  using enum TensorField;
  return is_among(field, raw_data, float_data, double_data, int32_data, int64_data, uint64_data);
}

class Outliner {
 public:
  explicit Outliner(const formats::InputFile& file) : file_(file) {}

  std::string message(MessageKind kind, std::size_t begin, std::size_t end, int depth) {
    std::string outline;
    while (begin < end) {
      const LeftInFile place = field_at(begin, end);
      const auto field = static_cast<std::uint32_t>(place.field);
      const bool is_large = place.end - place.value > largest_copied_field && depth < deepest_outline;
      if (is_large && kind == MessageKind::tensor && holds_values(field)) {
        protozero::pbf_writer(outline).add_bytes(static_cast<std::uint32_t>(TensorField::left_in_file),
                                                 reinterpret_cast<const char*>(&place), sizeof place);
      } else if (is_large && kind_inside(kind, field) != MessageKind::other) {
        protozero::pbf_writer(outline).add_bytes(field,
                                                 message(kind_inside(kind, field), place.value, place.end, depth + 1));
      } else {
        if ((place.end - place.value) >> 32 != 0) throw Malformed();  // only tensors' values may pass protobuf's limit
        outline += bytes_at(begin, place.end - begin);
      }
      begin = place.end;
    }
    return outline;
  }

 private:
  /// Until the next call.
  std::string_view bytes_at(std::size_t offset, std::size_t count) {
    if (offset < window_offset_ || offset + count > window_offset_ + window_.size()) {
      window_ = file_.read(offset, std::max(count, window_bytes));
      window_offset_ = offset;
    }
    return std::string_view(window_).substr(offset - window_offset_, count);
  }

  LeftInFile field_at(std::size_t begin, std::size_t end) {
    using Wire = protozero::pbf_wire_type;
    const std::string_view head = bytes_at(begin, std::min(end - begin, 2UL * protozero::max_varint_length));
    const char* next = head.data();
    const auto varint = [&] { return protozero::decode_varint(&next, head.data() + head.size()); };
    const std::uint64_t tag = varint();
    std::uint64_t length = 0;
    switch (static_cast<Wire>(tag & 7)) {
      case Wire::varint: varint(); break;
      case Wire::fixed32: length = 4; break;
      case Wire::fixed64: length = 8; break;
      case Wire::length_delimited: length = varint(); break;
      default: throw Malformed();
    }
    const std::size_t value = begin + (next - head.data());
    if (tag >> 3 == 0 || tag >> 32 != 0 || length > end - value) throw Malformed();
    return {tag >> 3, begin, value, value + length};
  }

  const formats::InputFile& file_;
  std::string window_;
  std::size_t window_offset_ = 0;
};

}  // namespace

std::string read_outline(const formats::InputFile& file, MessageKind kind) {
  return Outliner(file).message(kind, 0, file.size(), 0);
}

}  // namespace rabbet::detail::onnx
