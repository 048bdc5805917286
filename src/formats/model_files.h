// An ONNX file and its external data: in a folder, in memory, or inside an engine file.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/file.h"
#include "rabbet/engine.h"

namespace rabbet::detail::formats {

struct ModelFiles {
  InputFile model;
  /// The one name of the file at a location that the model gives. Throws if there is none that it may read.
  std::function<std::string(std::string_view location)> name_of;
  std::function<InputFile(const std::string& name)> open;
  std::optional<EngineInfo> engine = {};
  std::shared_ptr<const void> tuning = {};  ///< Keeps an engine file's choices and kernels in the process.
};

/// `path` is empty for bytes in memory. Without `is_needed_whole`, an engine file is not checked past its header.
ModelFiles model_files_of(const InputFile& file, const std::string& path, bool is_needed_whole = true);

/// The file that a model names as the location of external data, with no link left in its path.
/// A model from a stranger must not make Rabbet read, and perhaps output, any other file of the machine.
std::string external_path(const std::string& model, std::string_view location);
/// Throws unless it is a relative path that stays in its folder.
void check_location(std::string_view location);

}  // namespace rabbet::detail::formats
