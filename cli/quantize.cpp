#include "quantize.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "terminal.h"

namespace rabbet::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* script = R"(
import sys
try:
    from rabbet._quantization.command import main
except ImportError as error:
    sys.exit(f"rabbet: quantize needs Rabbet's Python package, which {sys.executable} cannot import ({error}): "
             "install the wheel with its [onnx] extra, or name another interpreter in RABBET_PYTHON")
sys.exit(main(*sys.argv[1:]))
)";

/// In a build folder, the package lies beside the program, with the name of the interpreter that it was built for.
std::string find_interpreter() {
  std::string interpreter = "python3";
  std::error_code ignored;
  const fs::path built = fs::read_symlink("/proc/self/exe", ignored).parent_path() / "python";
  if (std::ifstream file(built / "interpreter"); file && std::getline(file, interpreter)) {
    const char* others = std::getenv("PYTHONPATH");
    ::setenv("PYTHONPATH", (others && *others ? fmt::format("{}:{}", built.native(), others) : built.native()).c_str(),
             1);
  }
  const char* named = std::getenv("RABBET_PYTHON");
  return named && *named ? named : interpreter;
}

nlohmann::json image_options(const ImageFlags& images) {
  const PreprocessOptions& options = images.preprocess;
  const char* const resample = options.mode == Interpolation::nearest ? "nearest"
                               : options.mode == Interpolation::cubic ? "cubic"
                                                                      : "linear";
  return {{"size", images.size}, {"crop", options.crop},   {"stretch", options.stretch}, {"resample", resample},
          {"bgr", images.bgr},   {"white", options.white}, {"mean", options.mean},       {"std", options.deviation}};
}

/// The keyword arguments of rabbet.quantize.
std::string keywords(const Request& request, const QuantizeFlags& flags) {
  const ReadLimits& limits = request.settings.limits;
  nlohmann::json words{{"to", flags.to},
                       {"keep", flags.keep},
                       {"outputs", flags.outputs},
                       {"measure", !flags.no_measure},
                       {"symmetric", flags.symmetric},
                       {"images", image_options(request.images)},
                       {"device", request.settings.device == "all" ? "auto" : request.settings.device},
                       {"limits",
                        {{"max_tensor_bytes", limits.max_tensor_bytes},
                         {"max_image_pixels", limits.max_image_pixels},
                         {"max_nodes", limits.max_nodes},
                         {"max_nesting", limits.max_nesting},
                         {"max_rank", limits.max_rank},
                         {"max_loop_trips", limits.max_loop_trips}}}};
  if (flags.max_error) words["max_error"] = *flags.max_error;
  return words.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void quantize(const Request& request, const QuantizeFlags& flags, bool json) {
  // Paths are words of their own, since they need not be UTF-8 and one word has a limited length.
  std::vector<std::string> words{find_interpreter(),     "-c",          script,   keywords(request, flags),
                                 json ? "json" : "text", request.model, flags.out};
  words.insert(words.end(), request.files.begin(), request.files.end());
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  ::setenv("PYTHONSAFEPATH", "1", 1);  // or a file in the current folder could stand in for a module
  ::execvp(arguments.front(), arguments.data());
  fail("quantize needs Python, and cannot start {}: {}; name an interpreter in RABBET_PYTHON", words.front(),
       std::generic_category().message(errno));
}

}  // namespace rabbet::cli
