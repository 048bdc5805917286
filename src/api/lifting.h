// Lets one plan serve graphs that differ only in their numbers, by making inputs of those that differ.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "api/tensor_impl.h"
#include "rabbet/compile.h"

namespace rabbet::detail {

/// A graph, apart from its literals and the short constants that its body made.
class Numbers {
 public:
  /// Its trace began at that moment.
  Numbers(const Graph& graph, std::uint64_t moment, Precision precision);

  /// Equal for graphs that differ only in these. With 16-bit floats, their magnitudes must be alike too.
  const std::string& structure() const { return structure_; }
  /// Starts from the choice that was made for an earlier graph of this structure. False if that has to grow.
  bool lift_as(const Numbers& earlier);

  /// Appends those that were chosen to the graph's inputs.
  void lift(Graph& graph) const;
  /// The arguments for those inputs.
  std::vector<Tensor> arguments(DeviceImpl& device) const;

 private:
  struct Number {
    NodeId node;
    TensorSpec spec;
    std::string bytes;
    std::vector<double> bounds;
    bool is_lifted = false;
  };

  std::string structure_;
  std::vector<Number> numbers_;
};

}  // namespace rabbet::detail
