#include "classes.h"

#include <utf8.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <numeric>

#include "rabbet/views.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

/// Windows PowerShell redirects into UTF-16.
std::string from_utf16(std::string_view bytes, const std::string& path) {
  std::u16string units(bytes.size() / 2, 0);
  std::memcpy(units.data(), bytes.data(), 2 * units.size());
  if (units[0] != 0xfeff)
    std::ranges::transform(units, units.begin(), [](char16_t unit) { return __builtin_bswap16(unit); });
  try {
    return utf8::utf16to8(units);
  } catch (const utf8::exception&) {
    fail("{}: is not valid UTF-16: save the file as UTF-8", path);
  }
}

std::string read_text(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) fail("{}: is a folder, not a file", path);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("{}: cannot open: {}", path, std::generic_category().message(errno));
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = from_utf16(text, path);
  if (utf8::starts_with_bom(text)) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) fail("{}: is not a text file", path);
  if (const auto bad = utf8::find_invalid(text.begin(), text.end()); bad != text.end())
    fail("{}: line {} is not UTF-8: save the file in that encoding", path, std::count(text.begin(), bad, '\n') + 1);
  return text;
}

std::string_view trimmed(std::string_view line) {
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  return line.substr(0, line.find_last_not_of(" \t") + 1);
}

/// The scores themselves if the model ends in a softmax, else their softmax.
std::vector<double> probabilities(std::vector<double> scores) {
  const auto total = [&] { return std::accumulate(scores.begin(), scores.end(), 0.0); };
  const auto [least, most] = std::ranges::minmax(scores);
  if (least >= 0 && std::abs(total() - 1) < 1e-2) return scores;
  for (double& score : scores) score = std::exp(score - most);
  const double sum = total();
  for (double& score : scores) score /= sum;
  return scores;
}

}  // namespace

std::vector<std::string> read_lines(const std::string& path) {
  const std::string text = read_text(path);
  std::vector<std::string> lines;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    lines.emplace_back(trimmed(line));
    rest.remove_prefix(line.size());
    if (rest.starts_with('\r')) rest.remove_prefix(1);
    if (rest.starts_with('\n')) rest.remove_prefix(1);
  }
  return lines;
}

std::vector<std::string> class_names(std::vector<std::string> lines, std::int64_t classes, const std::string& path) {
  while (!lines.empty() && lines.back().empty()) lines.pop_back();
  // Blank lines are classes without a name only if the count says so.
  if (std::ssize(lines) != classes) std::erase(lines, "");
  if (std::ssize(lines) != classes)
    fail("{}: has {} labels, but the model scores {} classes", path, lines.size(), classes);
  return lines;
}

Tensor as_scores(const Tensor& output) {
  if (!is_floating(output.dtype()) || output.rank() == 0 || output.size() == 0) return {};
  const std::int64_t batch = output.rank() == 1 ? 1 : output.dim(0);
  const std::int64_t classes = output.size() / batch;
  const bool on_one_axis = std::count(output.shape().begin() + (output.rank() > 1), output.shape().end(), classes) == 1;
  return classes > 1 && on_one_axis ? reshape(output, {batch, classes}) : Tensor();
}

Tensor scores_of(const std::string& name, const Tensor& output) {
  Tensor scores = as_scores(output);
  if (scores.defined()) return scores;
  fail("output '{}' is {}, not a row of class scores for each input", name, to_string(output.spec()));
}

std::vector<Likelihood> likeliest(std::string_view title, const Tensor& scores, std::int64_t top,
                                  const std::vector<std::string>& names) {
  const std::vector<double> values = scores.to_vector<double>();
  const std::vector<double> chances = probabilities(values);
  if (std::ranges::any_of(chances, [](double chance) { return std::isnan(chance); })) {
    fail("{}: the model's scores hold NaN or infinity", title);
  }
  std::vector<std::size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t index) { return values[index]; });
  order.resize(std::min<std::size_t>(top, order.size()));

  std::vector<Likelihood> classes;
  for (const std::size_t index : order) classes.push_back({index, names.empty() ? "" : names[index], chances[index]});
  return classes;
}

void print_classes(std::string_view title, const Tensor& scores, std::int64_t top,
                   const std::vector<std::string>& names) {
  const std::vector<Likelihood> classes = likeliest(title, scores, top, names);
  fmt::print("{}\n", printable(title));
  for (const auto& [index, label, probability] : classes)
    fmt::print("{:8.2f}%  {}\n", 100 * probability, label.empty() ? fmt::format("class {}", index) : printable(label));
}

}  // namespace rabbet::cli
