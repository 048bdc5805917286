#pragma once

#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <type_traits>

namespace rabbet::detail::onnx {

/// Bytes that are no protocol buffer, or not the one expected.
class Malformed : public protozero::exception {};

/// Walks the fields of one protocol buffer message, whose numbers `Field` names.
/// protozero only asserts a field's wire type; here a wrong one throws, as the other kinds of damage do.
template <class Field>
class Message {
 public:
  explicit Message(std::string_view bytes) : reader_(bytes.data(), bytes.size()) {}

  /// Moves to the next field, past the current one if it was not read.
  bool next() {
    if (unread_) reader_.skip();
    unread_ = reader_.next();
    return unread_;
  }

  Field field() const { return static_cast<Field>(reader_.tag()); }

  std::string_view bytes() {
    const protozero::data_view view = read(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }

  template <class T>
  T number() {
    if constexpr (std::is_same_v<T, float>) {
      return read(Wire::fixed32).get_float();
    } else if constexpr (std::is_same_v<T, double>) {
      return read(Wire::fixed64).get_double();
    } else {
      return read(Wire::varint).get_int64();
    }
  }

  /// Calls `visit` on each number of a repeated field, packed or not.
  template <class T, class Visit>
  void each(Visit visit) {
    if (reader_.wire_type() != Wire::length_delimited) {
      visit(number<T>());
    } else if constexpr (std::is_same_v<T, float>) {
      for (const T value : read(Wire::length_delimited).get_packed_float()) visit(value);
    } else if constexpr (std::is_same_v<T, double>) {
      for (const T value : read(Wire::length_delimited).get_packed_double()) visit(value);
    } else {
      for (const T value : read(Wire::length_delimited).get_packed_int64()) visit(value);
    }
  }

 private:
  using Wire = protozero::pbf_wire_type;

  protozero::pbf_reader& read(Wire expected) {
    if (reader_.wire_type() != expected) throw Malformed();
    unread_ = false;
    return reader_;
  }

  protozero::pbf_reader reader_;
  bool unread_ = false;
};

}  // namespace rabbet::detail::onnx
