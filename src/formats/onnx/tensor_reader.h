#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/model_files.h"
#include "formats/onnx/graph.h"
#include "formats/onnx/outline.h"

namespace rabbet::detail::onnx {

struct ElementType {
  DType dtype;
  std::int64_t bits = 8;  ///< Fewer for the integers that are smaller than a byte, and for no other type.
  bool operator==(const ElementType&) const = default;
};

/// For a number of TensorProto.DataType. Refuses the types that Rabbet lacks by name.
ElementType element_type(std::int64_t code);
/// Also refuses those that are smaller than a byte.
DType dtype_from_onnx(std::int64_t code);
bool is_supported_type(std::int64_t code);

/// Turns the TensorProtos in one file's outline into read-only tensors.
class TensorReader {
 public:
  /// Without `reads_values`, the tensors only have their shapes and types, and take no memory.
  TensorReader(const formats::ModelFiles& files, const ReadLimits& limits, bool reads_values = true)
      : files_(files), file_(files.model), limits_(limits), reads_values_(reads_values) {}

  struct Stored {
    std::string_view name;
    Tensor tensor;  ///< It may have no values until `finish`.
    Packing packing;
  };

  Stored read(std::string_view message);
  /// Reads the values that are still in files, and gives the names of the external ones.
  std::vector<std::string> finish();

 private:
  struct Description;
  /// The tensors that one file has yet to fill, by their offset and their type. Tied weights are one tensor.
  struct Claims {
    formats::InputFile::Stamp stamp;
    std::size_t size;
    std::size_t bytes = 0;
    std::map<std::pair<std::size_t, std::string>, Tensor> tensors;
  };

  static Description describe(std::string_view bytes);
  Tensor read_inline(std::string_view message, const Description& description, const TensorSpec& spec,
                     std::size_t needed);
  Tensor read_external(const Description& description, const TensorSpec& spec, std::size_t needed);
  LeftInFile place_of(std::string_view field) const;
  Tensor reserve(const TensorSpec& spec) const;
  Tensor claim(Claims& claims, std::size_t offset, const TensorSpec& spec, std::size_t needed) const;

  const formats::ModelFiles& files_;
  const formats::InputFile& file_;
  ReadLimits limits_;
  bool reads_values_;
  Claims own_{file_.stamp(), file_.size()};
  /// These are closed between uses, since a model may have more of them than a process may keep open.
  std::map<std::string, Claims> external_;
  std::map<std::string_view, Claims*> locations_;
};

}  // namespace rabbet::detail::onnx
