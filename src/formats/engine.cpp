// Building and unpacking engine files.
#include "rabbet/engine.h"

#include <filesystem>

#include "core/engine_cache.h"
#include "formats/engine_file.h"
#include "formats/failure.h"
#include "formats/onnx/graph.h"
#include "formats/safetensors.h"

namespace rabbet {

using namespace detail;
using namespace detail::formats;

namespace {

/// Makes the files that the model opens parts of the engine.
ModelFiles collecting(ModelFiles files, EngineFile& engine) {
  engine.parts.emplace(EngineFile::model_part, files.model);
  auto parts = std::make_shared<std::map<std::string, std::string>>();
  files.name_of = [&engine, parts, name_of = files.name_of, open = files.open](std::string_view location) {
    std::string name = name_of(location);
    const auto [known, is_new] = parts->try_emplace(name, fmt::format("data/{}", parts->size()));
    if (is_new) engine.parts.emplace(known->second, open(name).closed_between_uses());
    engine.locations.emplace(location, known->second);
    return name;
  };
  return files;
}

void write_file(const std::filesystem::path& path, const InputFile& content) {
  within(path.native(), [&] {
    std::error_code ignored;  // AtomicFile says what is wrong
    std::filesystem::create_directories(path.parent_path(), ignored);
    AtomicFile file(path);
    copy_file(file, content);
    file.commit();
  });
}

}  // namespace

void build_engine(const std::string& model, const std::string& out, const std::vector<std::vector<Tensor>>& examples,
                  CompileOptions options, const ReadLimits& limits) {
  if (examples.empty()) formats::fail("build_engine: it needs the arguments of at least one call");
  EngineFile engine;
  const Model loaded(within(model, [&] {
    return onnx::load_model(collecting(model_files_of(InputFile(model), model), engine), model, limits);
  }));
  for (const std::string& source : loaded.files()) {
    if (std::error_code ignored; !loaded.engine() && std::filesystem::equivalent(source, out, ignored))
      formats::fail("{}: is a file of the model, which the engine must not replace", out);
  }
  within(out, [&] { const AtomicFile trial(out); });  // so that a bad path fails before the tuning

  const Device device = options.device ? *options.device : Device::best();
  options.device = device;
  engine.info = {version(), device.properties().model, options};
  const engine_cache::Recording recording;
  const Function function = compile(loaded, options);
  for (const std::vector<Tensor>& arguments : examples) {
    function.warm_up(arguments);
    function.run(arguments);
    device.synchronize();
    std::vector<Shape>& shapes = engine.info.shapes.emplace_back();
    for (const Tensor& argument : arguments) shapes.push_back(argument.shape());
  }
  const engine_cache::Entries entries = recording.entries();
  for (const auto& [name, value] : entries) engine.parts.emplace(name, InputFile::over(value));
  within(out, [&] {
    AtomicFile file(out);
    write_engine(file, engine);
    file.commit();
  });
}

std::optional<EngineInfo> inspect_engine(const std::string& path) {
  return within(path, [&] {
    const InputFile file(path);
    return looks_like_safetensors(file) ? model_files_of(file, path, false).engine : std::nullopt;
  });
}

std::string unpack_engine(const std::string& path, const std::string& folder) {
  namespace fs = std::filesystem;
  if (std::error_code error; folder.empty() || (fs::exists(folder, error) &&
                                                !(fs::is_directory(folder, error) && fs::is_empty(folder, error))))
    formats::fail("'{}' is not an empty folder", folder);
  std::map<fs::path, InputFile> files;
  within(path, [&] {
    const InputFile file(path);
    if (!looks_like_safetensors(file)) formats::fail("is not an engine file");
    const EngineFile engine = read_engine(file, true);
    for (const auto& [location, part] : engine.locations) {
      within(location, [&] { check_location(location); });
      files.emplace(fs::path(location).lexically_normal(), engine.parts.at(part));
    }
    files.emplace("", engine.parts.at(EngineFile::model_part));
  });
  std::string name = "model.onnx";
  while (files.contains(name)) name.insert(0, "_");
  for (const auto& [location, content] : files)
    write_file(folder / (location.empty() ? fs::path(name) : location), content);
  return fs::path(folder) / name;
}

}  // namespace rabbet
