// The graph as it was written, one node at a time, by the evaluator behind the `reference` provider. No pass runs.
#pragma once

#include "graphs/range.h"

namespace rabbet::test::graphs {

/// A value's elements, in row-major order.
using Ranges = std::vector<Range>;

/// For each node. Throws if an index is out of range.
std::vector<Ranges> expected_values(const Sample& sample);

/// A tensor's elements, in row-major order.
std::vector<Value> elements_of(const Tensor& tensor);

}  // namespace rabbet::test::graphs
