#include "fuzzer.h"

using namespace rabbet;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzz::read_as_file(data, size, [](const std::string& path) { fuzz::touch(load_npy(path, fuzz::limits)); });
}
