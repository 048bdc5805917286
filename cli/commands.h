// What the command line says, and the commands that act on it. Each returns the exit status, or throws.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rabbet/generate.h"
#include "rabbet/image.h"
#include "rabbet/onnx.h"

namespace rabbet::cli {

constexpr int exit_done = 0;
constexpr int exit_failed = 1;
constexpr int exit_bad_usage = 2;

constexpr std::array<std::pair<std::string_view, Precision>, 4> precisions{
    {{"f32", Precision::f32}, {"tf32", Precision::tf32}, {"f16", Precision::f16}, {"bf16", Precision::bf16}}};

inline std::string_view name_of(Precision precision) {
  return precisions.at(static_cast<std::size_t>(precision)).first;
}

/// The flags of every command that runs a model.
struct Settings {
  std::string device = "auto";
  CompileOptions compile;
  ReadLimits limits;
};

/// The model decides the rest of PreprocessOptions.
struct ImageFlags {
  Shape size;  ///< Height and width, or empty.
  PreprocessOptions preprocess;
  bool bgr = false;
};

/// A --shape flag.
struct NamedShape {
  std::string name;  ///< Empty if it binds by its position.
  Shape shape;
};

/// A model, and what stands for its inputs.
struct Request {
  std::string model;
  std::vector<std::string> files;  ///< Each is [NAME=]FILE.
  std::vector<NamedShape> shapes;
  ImageFlags images;
  Settings settings;
  std::vector<std::string> default_files;  ///< See load_model_with_defaults.
};

enum class TableFormat : std::uint8_t { by_name, csv, json_lines };

struct GenerateFlags {
  std::vector<std::string> prompts;
  GenerateOptions options;
  DecoderNames names;
  std::vector<std::string> cache;  ///< Each is INPUT=OUTPUT.
};

struct RunFlags {
  std::string out;
  std::optional<std::int64_t> top;
  std::string labels;
  // For a folder.
  std::optional<std::int64_t> batch;
  TableFormat format = TableFormat::by_name;
};

struct CheckFlags {
  std::vector<std::string> paths;  ///< Folders or, with `against`, a model and its files.
  std::string against;             ///< A device or a precision.
  std::optional<double> rtol;
  std::optional<double> atol;
};

/// The files to write. Either may be empty.
struct ProfileFlags {
  std::string html;
  std::string trace;
};

int run(Request request, const RunFlags& flags);
/// What `run` does if its one file is a folder.
int run_folder(const Model& model, const Request& request, const RunFlags& flags);
int generate(const Request& request, const GenerateFlags& flags);
int bench(const Request& request, bool json);
/// With a `target`, predicts the plan and touches no device.
int explain(const Request& request, const std::string& target, bool json);
int profile(const Request& request, const ProfileFlags& flags, bool json);
int check(const Settings& settings, const CheckFlags& flags);
/// What `check` does with --against.
int check_against(Request request, const CheckFlags& flags);
int build(Request request, const std::string& out);
int inspect(const Request& request, bool json);
void print_engine(const EngineInfo& engine);
int devices();

}  // namespace rabbet::cli
