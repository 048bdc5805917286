// What the program shows to scripts. The JSON library is slow to compile, so it stays behind these.
#pragma once

#include <string>

#include "measurement.h"
#include "profile.h"
#include "rabbet/explanation.h"
#include "rabbet/onnx.h"

namespace rabbet::cli {

struct Row;

// Lines of a folder's table.
std::string json_line(const std::string& file, std::size_t index, const Row& row,
                      const std::vector<std::string>& names);
std::string json_line(const std::string& file, const std::string& error);

std::string to_json(const Measurement& measurement);
std::string to_json(const Explanation& explanation);
std::string to_json(const Model& model);
std::string to_json(const Profile& profile);
/// The same on one line.
std::string to_compact_json(const Profile& profile);
/// In Chrome's trace event format.
std::string to_trace(const Profile& profile);

}  // namespace rabbet::cli
