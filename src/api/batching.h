// The proof that rows may share a call. It never looks at sample values: a model may mix its rows only now and then.
//
// Some rows of the batch's results are followed back through its graph, which shows what they are computed from. That
// must be those rows of the arguments alone, by the formula that a call with only those rows traces.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "graph/graph.h"

namespace rabbet::detail {

/// Equal for graphs that compute their outputs in the same way. Constants that were made after `moment` count by their
/// contents, since each trace makes its own.
std::string formula_of(Graph graph, std::uint64_t moment);

/// The same for any `rows` neighbours among the `batch` rows of every input and output. Nothing if they may depend on
/// other rows, or on where they stand.
std::optional<std::string> formula_of_rows(Graph graph, std::uint64_t moment, int64_t batch, int64_t rows);

}  // namespace rabbet::detail
