// A classifier's scores as names and probabilities.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet::cli {

/// The lines of a text file, trimmed, in any of the usual encodings and line endings. Blank ones are kept.
std::vector<std::string> read_lines(const std::string& path);

/// One name a class, from the lines of the file at `path`. Throws unless they add up to `classes`.
std::vector<std::string> class_names(std::vector<std::string> lines, std::int64_t classes, const std::string& path);

/// Floats shaped [classes] or [batch, classes], perhaps with more axes of size 1, as [batch, classes]. Else undefined.
Tensor as_scores(const Tensor& output);
/// The same, but throws for an output of any other kind.
Tensor scores_of(const std::string& name, const Tensor& output);

constexpr std::int64_t default_top = 5;

struct Likelihood {
  std::size_t index;
  std::string label;  ///< Empty for a class without a name.
  double probability;
};

/// The `top` likeliest classes of one row of scores. An error starts with the title.
std::vector<Likelihood> likeliest(std::string_view title, const Tensor& scores, std::int64_t top,
                                  const std::vector<std::string>& names);

/// Prints those under the title. Classes without a name go by their number.
void print_classes(std::string_view title, const Tensor& scores, std::int64_t top,
                   const std::vector<std::string>& names);

}  // namespace rabbet::cli
