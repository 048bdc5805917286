// The header of a safetensors file, for the formats that are built on it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/file.h"
#include "rabbet/io.h"

namespace rabbet::detail::formats {

struct SafetensorsHeader {
  struct Place {
    TensorSpec spec;
    std::size_t offset;  ///< In the file.
  };
  std::map<std::string, Place> tensors;
  std::map<std::string, std::string> metadata;
};

/// Whether the file starts as one does, and as no ONNX file could.
bool looks_like_safetensors(const InputFile& file);
/// Every tensor lies within the file. Of the metadata it keeps only the `wanted` keys.
SafetensorsHeader read_safetensors_header(const InputFile& file, const ReadLimits& limits,
                                          const std::vector<std::string_view>& wanted = {});
/// All that comes before the tensors' bytes, which must follow in this order.
std::string safetensors_header(const std::vector<std::pair<std::string, TensorSpec>>& tensors,
                               const std::map<std::string, std::string>& metadata = {});

}  // namespace rabbet::detail::formats
