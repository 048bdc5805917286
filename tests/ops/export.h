// The tests in the suite DISABLED_Export write files for tests/python, which runs them and names the folder.
#pragma once

#include <cstdlib>
#include <fstream>
#include <string>

#include "support/support.h"

namespace rabbet::test {

inline std::ofstream export_file(const std::string& name) {
  const char* folder = std::getenv("RABBET_EXPORT_DIR");
  return std::ofstream(std::string(folder != nullptr ? folder : ".") + '/' + name, std::ios::binary);
}

}  // namespace rabbet::test
