#include "formats/engine_file.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/key.h"
#include "core/parallel.h"
#include "formats/failure.h"
#include "formats/safetensors.h"

namespace rabbet::detail::formats {
namespace {

using Manifest = nlohmann::json;

constexpr const char* engine_format = "rabbet-engine";
constexpr const char* engine_version = "1";
constexpr std::size_t checksum_block = 1 << 20;
constexpr std::size_t longest_manifest = 16 << 20;
constexpr std::array precision_names{"f32", "tf32", "f16", "bf16"};
constexpr std::array tune_names{"off", "quick", "full"};

template <class Choice, std::size_t Count>
Choice choice_named(const Manifest& name, const std::array<const char*, Count>& names) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  if (found == names.end()) fail("is damaged: it has the option '{}'", name.get<std::string>());
  return static_cast<Choice>(found - names.begin());
}

Manifest manifest_of(const EngineFile& engine) {
  const CompileOptions& options = engine.info.options;
  Manifest checksums;
  for (const auto& [name, part] : engine.parts) checksums[name] = checksum_of(part);
  return {{"release", engine.info.release},
          {"device", engine.info.device},
          {"options",
           {{"precision", precision_names.at(static_cast<std::size_t>(options.precision))},
            {"tune", tune_names.at(static_cast<std::size_t>(options.tune))},
            {"workspace_limit", options.workspace_limit == SIZE_MAX ? Manifest() : Manifest(options.workspace_limit)},
            {"providers", options.providers},
            {"libraries", options.libraries},
            {"keep_f32", options.keep_f32}}},
          {"shapes", engine.info.shapes},
          {"locations", engine.locations},
          {"checksums", checksums}};
}

EngineInfo info_in(const Manifest& manifest) {
  EngineInfo info{manifest.at("release").get<std::string>(), manifest.at("device").get<std::string>()};
  const Manifest& options = manifest.at("options");
  info.options.precision = choice_named<Precision>(options.at("precision"), precision_names);
  info.options.tune = choice_named<Tune>(options.at("tune"), tune_names);
  if (!options.at("workspace_limit").is_null()) options.at("workspace_limit").get_to(info.options.workspace_limit);
  options.at("providers").get_to(info.options.providers);
  options.at("libraries").get_to(info.options.libraries);
  options.at("keep_f32").get_to(info.options.keep_f32);
  manifest.at("shapes").get_to(info.shapes);
  return info;
}

Manifest checked_manifest(std::map<std::string, std::string>& metadata) {
  if (metadata["format"] != engine_format)
    fail("is a safetensors file, which holds only weights, and not an ONNX model or an engine file");
  if (metadata["version"] != engine_version) {
    fail("is an engine file of format {}, and this release reads format {}: it is damaged, or needs a later Rabbet",
         metadata["version"].substr(0, 20), engine_version);
  }
  const std::string& text = metadata["manifest"];
  if (text.size() > longest_manifest || digest(text) != metadata["checksum"])
    fail("is damaged: its manifest does not match its checksum");
  return Manifest::parse(text);
}

}  // namespace

/// By blocks, so that every core can take some.
std::string checksum_of(const InputFile& part) {
  std::vector<std::string> digests((part.size() + checksum_block - 1) / checksum_block);
  parallel_ranges(std::ssize(digests), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) digests[i] = digest(part.read(i * checksum_block, checksum_block));
  });
  std::string all;
  for (const std::string& one : digests) all += one;
  return digest(all);
}

EngineFile read_engine(const InputFile& file, bool checks_parts) {
  // The caller's limits are for the tensors inside the model.
  SafetensorsHeader header =
      read_safetensors_header(file, {.max_tensor_bytes = SIZE_MAX}, {"format", "version", "manifest", "checksum"});
  EngineFile engine;
  std::map<std::string, std::string> checksums;
  try {
    const Manifest manifest = checked_manifest(header.metadata);
    engine.info = info_in(manifest);
    manifest.at("locations").get_to(engine.locations);
    manifest.at("checksums").get_to(checksums);
  } catch (const Manifest::exception&) {
    fail("is damaged: its manifest is malformed");
  }
  for (const auto& [name, checksum] : checksums) {
    const auto place = header.tensors.find(name);
    if (place == header.tensors.end() || place->second.spec.dtype != DType::u8 || place->second.spec.shape.size() != 1)
      fail("is damaged: it lacks its part '{}'", name);
    const InputFile part = file.part(place->second.offset, place->second.spec.shape[0]);
    if (checks_parts && checksum_of(part) != checksum)
      fail("is damaged: its part '{}' does not match its checksum", name);
    engine.parts.emplace(name, part);
  }
  const auto is_missing = [&](const auto& location) { return !engine.parts.contains(location.second); };
  if (!engine.parts.contains(EngineFile::model_part) || std::ranges::any_of(engine.locations, is_missing))
    fail("is damaged: its manifest lacks a part of the model");
  return engine;
}

void write_engine(AtomicFile& file, const EngineFile& engine) {
  std::string manifest;
  try {
    manifest = manifest_of(engine).dump();
  } catch (const Manifest::exception&) {
    fail("the name of a node to keep in f32, or of a file of external data, is not UTF-8");
  }
  if (manifest.size() > longest_manifest) fail("the model has too many files of external data");
  std::vector<std::pair<std::string, TensorSpec>> specs;
  for (const auto& [name, part] : engine.parts)
    specs.emplace_back(name, TensorSpec{{static_cast<std::int64_t>(part.size())}, DType::u8});
  file.write(safetensors_header(specs, {{"format", engine_format},
                                        {"version", engine_version},
                                        {"manifest", manifest},
                                        {"checksum", digest(manifest)}}));
  for (const auto& named : engine.parts) copy_file(file, named.second);
}

void copy_file(AtomicFile& to, const InputFile& from) {
  constexpr std::size_t piece = 16 << 20;
  for (std::size_t done = 0; done < from.size(); done += piece) to.write(from.read(done, piece));
  from.check_unchanged();
}

}  // namespace rabbet::detail::formats
