// Loads an engine file and runs it: as it is, and with its checksums made right, so that a change gets past them.
#include "rabbet/engine.h"

#include "core/key.h"
#include "formats/engine_file.h"
#include "formats/safetensors.h"
#include "fuzzer.h"
#include "rabbet/creation.h"
#include "rabbet/onnx.h"

using namespace rabbet;
namespace formats = detail::formats;

namespace {

void run(const std::string& path) {
  inspect_engine(path);
  const Model model = load_onnx(path, fuzz::limits);
  std::vector<Tensor> arguments;
  for (const Port& port : model.inputs()) arguments.push_back(ones({2, 3}, port.dtype));
  CompileOptions options = model.options();
  options.tune = Tune::off;
  for (const Tensor& result : compile(model, options).run(arguments)) fuzz::touch(result);
}

std::string with_right_checksums(std::string_view bytes) {
  const auto file = formats::InputFile::over(bytes);
  auto [parts, metadata] = formats::read_safetensors_header(file, fuzz::limits, {"format", "version", "manifest"});
  std::string& manifest = metadata["manifest"];
  std::vector<std::pair<std::string, TensorSpec>> specs;
  std::string data;
  for (const auto& [name, place] : parts) {
    if (place.spec.dtype != DType::u8 || place.spec.shape.size() != 1) continue;
    const formats::InputFile part = file.part(place.offset, place.spec.shape[0]);
    const std::string key = '"' + name + "\":\"";
    const std::string checksum = formats::checksum_of(part);
    if (const size_t at = manifest.find(key); at != std::string::npos)
      manifest.replace(at + key.size(), checksum.size(), checksum);
    specs.emplace_back(name, place.spec);
    data += part.read(0, part.size());
  }
  metadata["checksum"] = detail::digest(manifest);
  return formats::safetensors_header(specs, metadata) + data;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) { return fuzz::prepare_to_run_models(); }

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::read_as_file(data, size, run);
  try {
    const std::string mended = with_right_checksums({reinterpret_cast<const char*>(data), size});
    fuzz::read_as_file(reinterpret_cast<const std::uint8_t*>(mended.data()), mended.size(), run);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is no safetensors file
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
