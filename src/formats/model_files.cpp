#include "formats/model_files.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "api/backends.h"
#include "core/engine_cache.h"
#include "formats/engine_file.h"
#include "formats/failure.h"
#include "formats/safetensors.h"

namespace rabbet::detail::formats {
namespace {

namespace fs = std::filesystem;

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first == folder.end();
}

/// A link to a model leaves its data behind, so each folder on the way to the real file is the model's.
std::vector<fs::path> folders_of(fs::path model) {
  constexpr std::size_t most_links = 40;
  std::vector<fs::path> folders;
  for (std::error_code error; !error && folders.size() < most_links;) {
    const fs::path folder = fs::canonical(fs::absolute(model, error).parent_path(), error);
    if (error) break;
    folders.push_back(folder);
    model = folder / fs::read_symlink(model, error);
  }
  return folders;
}

/// The Hugging Face cache links the files of REPOSITORY/snapshots/REVISION into REPOSITORY/blobs, or into a blobs
/// beside all repositories. Either may be sharded into folders named by two hex digits.
std::vector<fs::path> blob_stores_of(const fs::path& folder) {
  if (folder.filename().string().size() == 2 && folder.parent_path().filename() == "blobs")
    return {folder.parent_path()};
  for (fs::path above = folder.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    const std::string repository = above.parent_path().filename();
    const auto is_of_kind = [&](std::string_view kind) { return repository.starts_with(kind); };
    if (above.filename() == "snapshots" &&
        (is_of_kind("models--") || is_of_kind("datasets--") || is_of_kind("spaces--")))
      return {above.parent_path() / "blobs", above.parent_path().parent_path() / "blobs"};
  }
  return {};
}

bool is_provider(const std::string& name) {
  return std::ranges::any_of(std::array{DeviceKind::cuda, DeviceKind::cpu}, [&](DeviceKind kind) {
    return std::ranges::count(providers_for(kind), name, &Provider::name) > 0;
  });
}

ModelFiles files_in_engine(const InputFile& file, bool is_needed_whole) {
  const auto engine = std::make_shared<EngineFile>(read_engine(file, is_needed_whole));
  const auto name_of = [engine](std::string_view location) {
    const auto found = engine->locations.find(std::string(location));
    if (found == engine->locations.end()) fail("the engine file does not hold it");
    return found->second;
  };
  ModelFiles files{engine->parts.at(EngineFile::model_part), name_of,
                   [engine](const std::string& name) { return engine->parts.at(name); }, engine->info};
  // Another release or build may have other providers, and the file must still open.
  std::erase_if(files.engine->options.providers, std::not_fn(is_provider));
  if (!is_needed_whole || engine->info.release != version()) return files;
  engine_cache::Entries entries;
  for (const auto& [name, part] : engine->parts) {
    if (name.starts_with("choices/") || name.starts_with("kernels/")) entries[name] = part.read(0, part.size());
  }
  files.tuning = engine_cache::adopt(engine->info.device, std::move(entries));
  return files;
}

}  // namespace

ModelFiles model_files_of(const InputFile& file, const std::string& path, bool is_needed_whole) {
  if (looks_like_safetensors(file)) return files_in_engine(file, is_needed_whole);
  const auto name_of = [path](std::string_view location) {
    if (path.empty()) fail("a model that is given as bytes cannot have any: give its path");
    return external_path(path, location);
  };
  return {file, name_of, [](const std::string& name) { return InputFile(name); }};
}

void check_location(std::string_view location) {
  if (location.empty() || location.find('\0') != std::string_view::npos) fail("that is not a file name");
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.is_absolute() || *relative.begin() == "..") fail("that is outside the model's folder");
}

std::string external_path(const std::string& model, std::string_view location) {
  check_location(location);
  const fs::path relative = fs::path(location).lexically_normal();
  const std::vector<fs::path> folders = folders_of(model);
  std::error_code error = std::make_error_code(std::errc::no_such_file_or_directory);
  fs::path file;
  for (auto folder = folders.begin(); error && folder != folders.end(); ++folder)
    file = fs::canonical(*folder / relative, error);
  if (error) fail("cannot open: {}", error.message());

  const auto holds_file = [&](const fs::path& folder) { return is_inside(file, folder); };
  for (const fs::path& folder : folders) {
    if (holds_file(folder) || std::ranges::any_of(blob_stores_of(folder), holds_file)) return file.string();
  }
  fail("that links outside the model's folder");
}

}  // namespace rabbet::detail::formats
