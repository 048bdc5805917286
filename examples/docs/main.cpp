// Runs the C++ blocks of the manual. Start it in the root of the checkout.
//   example_docs            all that this machine can run
//   example_docs portable   those that run on any device
//   example_docs gpu        those that need a GPU
#include <rabbet/device.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>

#include "sections.h"

namespace {

namespace fs = std::filesystem;

constexpr int skipped = 77;

/// A working folder for the files that blocks write, from which they still find examples/.
class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
    fs::create_directory_symlink(fs::absolute("examples"), fs::path(path_) / "examples");
    fs::current_path(path_);
  }
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

 private:
  std::string path_ = fs::temp_directory_path() / "rabbet-docs-XXXXXX";
};

}  // namespace

int main(int argc, char** argv) {
  const std::string_view only = argc > 1 ? argv[1] : "";
  if (argc > 2 || (!only.empty() && only != "portable" && only != "gpu")) {
    std::cerr << "usage: example_docs [portable|gpu]\n";
    return 2;
  }
  const bool have_gpu = rabbet::Device::best().kind() == rabbet::DeviceKind::cuda;
  const ScratchFolder folder;
  int ran = 0;
  int failed = 0;
  for (const Section& section : sections()) {
    if (only == (section.needs_gpu ? "portable" : "gpu")) continue;
    if (section.needs_gpu && !have_gpu) {
      std::cout << "== " << section.title << ": skipped, for there is no GPU\n";
      continue;
    }
    std::cout << "== " << section.title << '\n' << std::flush;
    ++ran;
    try {
      section.run();
    } catch (const std::exception& error) {
      std::cout << "FAILED: " << error.what() << '\n';
      ++failed;
    }
  }
  std::cout << ran << " sections ran, and " << failed << " failed\n";
  if (ran == 0) return skipped;
  return failed == 0 ? 0 : 1;
}
