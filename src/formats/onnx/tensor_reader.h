#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "formats/onnx/graph.h"

namespace rabbet::detail::onnx {

/// For a number of TensorProto.DataType. Refuses the types that Rabbet lacks by name.
DType dtype_from_onnx(std::int64_t code);

/// Turns the TensorProtos of one file into tensors, and maps each of its external data files once.
class TensorReader {
 public:
  TensorReader(std::string path, std::shared_ptr<const formats::MappedFile> file, const ReadLimits& limits)
      : path_(std::move(path)), file_(std::move(file)), limits_(limits) {}

  /// The tensor's name, and its values.
  std::pair<std::string_view, Tensor> read(std::string_view message);

 private:
  struct Description;
  static Description describe(std::string_view bytes);
  Tensor read_external(const Description& description, const TensorSpec& spec, std::size_t needed);

  std::string path_;
  std::shared_ptr<const formats::MappedFile> file_;
  ReadLimits limits_;
  std::map<std::string_view, std::shared_ptr<const formats::MappedFile>> external_files_;
};

}  // namespace rabbet::detail::onnx
