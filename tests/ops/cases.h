// The one list of operation cases. The tests beside it run it on every device and provider against `reference`, and
// tests/python/test_reference.py checks `reference` on it against NumPy.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "ops/operands.h"
#include "plan/provider.h"
#include "rabbet/rabbet.h"
#include "support/tensors.h"

namespace rabbet::test {

/// An expression of the tensors a to e, and its text.
struct Call {
  std::string_view text;
  Tensors (*evaluate)(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& d, const Tensor& e,
                      Device device) = nullptr;

  Tensors operator()(Tensors arguments, Device device) const;
};

/// How near a float must be. Other types are always exact.
enum class Accuracy : std::uint8_t {
  exact,
  rounded,  ///< Within a few roundings of itself.
  summed,   ///< Within a few roundings of a typical result, since terms may cancel.
};

enum class Writes : std::uint8_t {
  nothing,
  argument,
  view,  ///< `compile` refuses this, so the case runs only eagerly.
};

struct Case {
  std::string_view family;
  Call call;
  Call meaning;  ///< Gives the expected results and writes nothing. Mostly `call` itself.
  std::vector<Argument> arguments;
  Layout output = Layout::row_major;  ///< Of the buffers that it is bound to.
  Accuracy accuracy = Accuracy::summed;
  Writes writes = Writes::nothing;
  Precision precision = Precision::f32;
};

const std::vector<Case>& all_cases();
std::vector<std::string> case_families();

/// "sum(a, {1}) of f16[5,7] transposed".
std::string to_string(const Case& item);

/// What `reference` gives for the case's meaning, from row-major arguments.
std::vector<Array> expected_results(const Case& item);

/// The case as traced, with its arguments' layouts. Of one that writes a view, its meaning.
detail::Graph graph_of(const Case& item);
/// Plans the case with no device. Every group goes through `accepts` of these providers, so a wrapper there sees them.
Explanation predict(const Case& item, const detail::Target& target, const detail::Providers& providers,
                    const std::vector<std::string>& preferred = {});

}  // namespace rabbet::test
