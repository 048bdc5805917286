// The engine file's format: see docs/engines.md.
#pragma once

#include <map>
#include <string>

#include "atomic_file.h"
#include "formats/file.h"
#include "rabbet/engine.h"

namespace rabbet::detail::formats {

struct EngineFile {
  static constexpr const char* model_part = "model";

  EngineInfo info;
  std::map<std::string, InputFile> parts;
  std::map<std::string, std::string> locations;  ///< The part that holds each file of external data.
};

std::string checksum_of(const InputFile& part);
/// With `checks_parts`, it reads the whole file to find any damage.
EngineFile read_engine(const InputFile& file, bool checks_parts);
void write_engine(AtomicFile& file, const EngineFile& engine);
void copy_file(AtomicFile& to, const InputFile& from);

}  // namespace rabbet::detail::formats
