// What the fuzzers share. A rabbet::Error is a right answer to any input; libFuzzer reports everything else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "rabbet/device.h"
#include "rabbet/error.h"
#include "rabbet/io.h"

namespace rabbet::fuzz {

/// So small that whatever stays within them is quick.
constexpr ReadLimits limits{.max_tensor_bytes = 16 << 10, .max_nodes = 200, .max_loop_trips = 20};

/// No cache on disk, and little memory.
inline int prepare_to_run_models() {
  ::setenv("RABBET_CACHE_DIR", "", /*overwrite=*/1);
  Device::cpu().set_memory_limit(std::size_t{64} << 20);
  return 0;
}

/// The input as a file. It is alone in its folder, which is where a model looks for external data.
class InputFile {
 public:
  InputFile() {
    if (::mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot make " + folder_);
  }
  ~InputFile() { std::filesystem::remove_all(folder_); }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  std::string write(const std::uint8_t* data, std::size_t size) const {
    std::string path = folder_ + "/input";
    std::filesystem::remove(path);
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
    if (!file.flush()) throw std::runtime_error("cannot write " + path);
    return path;
  }

 private:
  std::string folder_ = std::filesystem::temp_directory_path() / "rabbet-fuzz-XXXXXX";
};

/// Gives `read` the path of a file that holds the input.
template <class Read>
int read_as_file(const std::uint8_t* data, std::size_t size, Read read) {
  static const InputFile file;
  try {
    read(file.write(data, size));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal
  }
  return 0;
}

/// Shows the sanitizer a tensor that reaches past its memory.
inline void touch(const Tensor& tensor) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(tensor.size()) * size_of(tensor.dtype()));
  tensor.to_bytes(bytes);
}

}  // namespace rabbet::fuzz
