#include "quantize.h"

#include <nlohmann/json.hpp>

#include "python.h"

namespace rabbet::cli {
namespace {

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
  std::vector<std::string> words{keywords(request, flags), json ? "json" : "text", request.model, flags.out};
  words.insert(words.end(), request.files.begin(), request.files.end());
  hand_over("quantize", "onnx", "rabbet._quantization.command", "main(*sys.argv[1:])", words);
}

}  // namespace rabbet::cli
