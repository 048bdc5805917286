#include "comparison.h"

#include <cmath>
#include <functional>

#include "terminal.h"

namespace rabbet::cli {
namespace {

struct Tolerance {
  double relative;
  double absolute;
};

/// A sum's rounding error follows the size of its terms, not its own, so the absolute part scales with the whole
/// output.
Tolerance tolerance_for(DType dtype, Precision precision, double root_mean_square, const CheckFlags& flags) {
  Tolerance usual{1e-3, 1e-4};
  if (dtype == DType::f16 || precision != Precision::f32) usual = {1e-2, 2e-2};
  if (dtype == DType::bf16 || precision == Precision::bf16) usual = {5e-2, 1e-1};
  // The least difference before an 8-bit float is rounded may give its neighbour.
  const Tolerance last_place = dtype == DType::f8e4m3   ? Tolerance{0x1p-3, 0x1p-9}
                               : dtype == DType::f8e5m2 ? Tolerance{0x1p-2, 0x1p-16}
                                                        : Tolerance{0, 1e-7};
  return {flags.rtol.value_or(usual.relative + last_place.relative),
          flags.atol.value_or(usual.absolute * root_mean_square + last_place.absolute)};
}

/// Throws, with the first of them, if any pair of values does not `agree`.
template <class T, class Agree>
void require_agreement(const std::vector<T>& got, const std::vector<T>& expected, std::string_view name, Agree agree) {
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!agree(got[i], expected[i]) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return;
  fail("{}: {} of {} values differ; value {} is {}, not {}", name, wrong, got.size(), first, got[first],
       expected[first]);
}

}  // namespace

double compare(const Tensor& result, const Tensor& reference, std::string_view name, Precision precision,
               const CheckFlags& flags) {
  if (result.spec() != reference.spec())
    fail("{} is {}, not {}", name, to_string(result.spec()), to_string(reference.spec()));
  if (!is_floating(result.dtype())) {
    require_agreement(result.to_vector<std::int64_t>(), reference.to_vector<std::int64_t>(), name, std::equal_to{});
    return 0;
  }
  const std::vector<double> got = result.to_vector<double>();
  const std::vector<double> expected = reference.to_vector<double>();
  double signal = 0;
  double noise = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(expected[i])) continue;
    signal += expected[i] * expected[i];
    noise += (got[i] - expected[i]) * (got[i] - expected[i]);
  }
  const double root_mean_square = got.empty() ? 0 : std::sqrt(signal / static_cast<double>(got.size()));
  const Tolerance tolerance = tolerance_for(result.dtype(), precision, root_mean_square, flags);
  require_agreement(got, expected, name, [&](double value, double wanted) {
    if (!std::isfinite(wanted)) return value == wanted || (std::isnan(value) && std::isnan(wanted));
    return std::abs(value - wanted) <= tolerance.absolute + tolerance.relative * std::abs(wanted);
  });
  return std::sqrt(signal == 0 ? noise : noise / signal);
}

}  // namespace rabbet::cli
