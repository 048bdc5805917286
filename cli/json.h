// What the program shows to scripts. The JSON library is slow to compile, so it stays behind these.
#pragma once

#include <string>

#include "measurement.h"
#include "rabbet/explanation.h"
#include "rabbet/onnx.h"

namespace rabbet::cli {

/// Quoted and escaped.
std::string json_string(const std::string& text);
std::string to_json(const Measurement& measurement);
std::string to_json(const Explanation& explanation);
std::string to_json(const Model& model);

}  // namespace rabbet::cli
