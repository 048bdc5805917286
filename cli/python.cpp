#include "python.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "terminal.h"

namespace rabbet::cli {
namespace {

constexpr std::string_view script = R"(
import sys
try:
    from {0} import main
except ImportError as error:
    sys.exit(f"rabbet: {1} needs Rabbet's Python package, which {{sys.executable}} cannot import ({{error}}): "
             "install the wheel with its [{2}] extra, or name another interpreter in RABBET_PYTHON")
sys.exit({3})
)";

/// In a build folder, the package lies beside the program, with the name of the interpreter that it was built for.
std::string find_interpreter() {
  std::string interpreter = "python3";
  std::error_code ignored;
  const std::filesystem::path built = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "python";
  if (std::ifstream file(built / "interpreter"); file && std::getline(file, interpreter)) {
    const char* others = std::getenv("PYTHONPATH");
    ::setenv("PYTHONPATH", (others && *others ? fmt::format("{}:{}", built.native(), others) : built.native()).c_str(),
             1);
  }
  const char* named = std::getenv("RABBET_PYTHON");
  return named && *named ? named : interpreter;
}

}  // namespace

void hand_over(const std::string& command, const std::string& extra, const std::string& module, const std::string& call,
               const std::vector<std::string>& words) {
  std::vector<std::string> line{find_interpreter(), "-c", fmt::format(script, module, command, extra, call)};
  line.insert(line.end(), words.begin(), words.end());
  std::vector<char*> arguments;
  for (std::string& word : line) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  ::setenv("PYTHONSAFEPATH", "1", 1);  // or a file in the current folder could stand in for a module
  ::execvp(arguments.front(), arguments.data());
  fail("{} needs Python, and cannot start {}: {}; name an interpreter in RABBET_PYTHON", command, line.front(),
       std::generic_category().message(errno));
}

}  // namespace rabbet::cli
