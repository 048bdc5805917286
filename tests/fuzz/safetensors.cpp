#include <algorithm>
#include <cstring>

#include "fuzzer.h"

using namespace rabbet;

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

/// Most of the time it moves the header's stated length along with the size, so that the header can grow and shrink.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  const std::size_t new_size = LLVMFuzzerMutate(data, size, max_size);
  std::uint64_t length = 0;
  if (seed % 4 == 0 || std::min(size, new_size) < sizeof length) return new_size;
  std::memcpy(&length, data, sizeof length);
  length += new_size - size;
  std::memcpy(data, &length, sizeof length);
  return new_size;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzz::read_as_file(data, size, [](const std::string& path) {
    for (const auto& [name, tensor] : load_safetensors(path, fuzz::limits)) fuzz::touch(tensor);
  });
}
// NOLINTEND(readability-identifier-naming)
