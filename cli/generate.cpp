// `rabbet generate`: from token ids to token ids.
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <utility>

#include "commands.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

/// "1,2,3", or with spaces and brackets as Python prints a list.
std::vector<std::int64_t> parse_tokens(const std::string& text) {
  constexpr std::string_view separators = ", \t\r\n[]";
  std::vector<std::int64_t> tokens;
  for (std::size_t at = text.find_first_not_of(separators); at != std::string::npos;
       at = text.find_first_not_of(separators, at)) {
    const auto [stop, error] = std::from_chars(text.data() + at, text.data() + text.size(), tokens.emplace_back());
    at = stop - text.data();
    if (error != std::errc{} || (at < text.size() && separators.find(text[at]) == std::string_view::npos))
      tokens.clear();
    if (tokens.empty()) break;
  }
  if (tokens.empty() || text.find(",,") != std::string::npos)
    throw BadUsage(fmt::format("'{}' is neither a list of token ids, such as 1,2,3, nor a .npy file", text));
  return tokens;
}

/// Pads them on the left, and sets the mask.
Tensor batch_of(const std::vector<std::string>& prompts, const ReadLimits& limits, GenerateOptions& options) {
  if (prompts.size() == 1 && prompts[0].ends_with(".npy")) return load_npy(prompts[0], limits);
  std::vector<std::vector<std::int64_t>> rows;
  std::size_t longest = 0;
  for (const std::string& prompt : prompts) longest = std::max(longest, rows.emplace_back(parse_tokens(prompt)).size());
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> mask;
  for (const std::vector<std::int64_t>& row : rows) {
    for (std::vector<std::int64_t>* padded : {&ids, &mask}) padded->insert(padded->end(), longest - row.size(), 0);
    ids.insert(ids.end(), row.begin(), row.end());
    mask.insert(mask.end(), row.size(), 1);
  }
  const Shape shape{std::ssize(rows), static_cast<std::int64_t>(longest)};
  options.attention_mask = from_host(mask, shape);
  return from_host(ids, shape);
}

std::pair<std::string, std::string> split_at_equals(const std::string& flag, const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) throw BadUsage(fmt::format("{}: '{}' has no '='", flag, text));
  return {text.substr(0, equals), text.substr(equals + 1)};
}

}  // namespace

int generate(const Request& request, const GenerateFlags& flags) {
  GenerateOptions options = flags.options;
  DecoderNames names = flags.names;
  const Tensor ids = batch_of(flags.prompts, request.settings.limits, options);
  for (const std::string& pair : flags.cache) names.cache.insert(split_at_equals("--cache", pair));
  for (const std::string& pair : request.files) {
    const auto [name, path] = split_at_equals("--input", pair);
    options.inputs[name] = load_npy(path, request.settings.limits);
  }
  const Model model = load_onnx(request.model, request.settings.limits);
  CompileOptions settings = request.settings.compile;
  settings.device = devices_named(request.settings.device).front();
  const Decoder decoder(model, settings, names);

  // One row is printed as it comes.
  std::vector<std::string> lines;
  std::vector<bool> has_ended;
  TokenStream stream = decoder.generate_stream(ids, options);
  for (const char* separator = ""; const std::optional<Tensor> step = stream.next(); separator = ",") {
    const std::vector<std::int64_t> tokens = step->to_vector<std::int64_t>();
    lines.resize(tokens.size());
    has_ended.resize(tokens.size());
    for (std::size_t row = 0; row < tokens.size(); ++row) {
      if (!has_ended[row]) lines[row] += separator + std::to_string(tokens[row]);
      has_ended[row] = has_ended[row] || std::ranges::count(options.stop_tokens, tokens[row]) > 0;
    }
    if (lines.size() > 1) continue;
    std::fputs(std::exchange(lines[0], {}).c_str(), stdout);
    if (std::fflush(stdout) != 0) break;
  }
  for (const std::string& line : lines) std::puts(line.c_str());
  return exit_done;
}

}  // namespace rabbet::cli
