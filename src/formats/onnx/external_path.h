#pragma once

#include <string>
#include <string_view>

namespace rabbet::detail::onnx {

/// The file that a model names as the location of external data, with no link left in its path.
/// A model from a stranger must not make Rabbet read, and perhaps output, any other file of the machine.
std::string external_path(const std::string& model, std::string_view location);

}  // namespace rabbet::detail::onnx
