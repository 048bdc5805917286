// A graph as it was written, with all that it takes to run it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/text.h"
#include "graph/graph.h"
#include "rabbet/compile.h"
#include "support/tensors.h"

namespace rabbet::test::graphs {

using namespace detail;

struct Sample {
  std::uint64_t seed = 0;
  Graph graph;
  Tensors arguments;  ///< On the CPU.
  Precision precision = Precision::f32;
  std::map<size_t, size_t> writes;  ///< From an argument to the output that is written to it, and not returned.
};

/// The same seed gives the same sample everywhere.
Sample random_sample(std::uint64_t seed);
Sample sample_of(const Function::Body& body, const Tensors& arguments, Precision precision = Precision::f32);

/// A function that records the sample's graph, and makes its writes.
Function::Body body_of(const Sample& sample);

/// The tensor that a Constant node stands for.
Tensor constant_of(const Node& node);
/// A copy with the same strides and alignment.
Tensor copy_in_place(const Tensor& tensor, Device device);

/// One line a node, with the values of small arguments and constants.
std::string describe(const Sample& sample);

}  // namespace rabbet::test::graphs
