// A protocol buffer file without the values of its large tensors. Those are read later, straight to their own memory,
// so loading holds one copy of the weights, and a bad file is refused before any is spent.
#pragma once

#include <cstdint>
#include <string>

#include "formats/file.h"

namespace rabbet::detail::onnx {

enum class MessageKind : std::uint8_t { model, function, graph, node, attribute, tensor, other };

/// The bytes of a TensorField::left_in_file, which stands for another field of the tensor.
struct LeftInFile {
  std::uint64_t field;
  std::uint64_t begin;  ///< Of its tag.
  std::uint64_t value;  ///< Of the bytes after its length.
  std::uint64_t end;
};

std::string read_outline(const formats::InputFile& file, MessageKind kind);

}  // namespace rabbet::detail::onnx
