#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "api/tensor_impl.h"

namespace rabbet::detail {

/// Works out a growing graph's shape arithmetic in plain loops, each node once. A plan would take far longer to build.
class SmallConstants {
 public:
  explicit SmallConstants(const Graph& graph) : graph_(graph) {}

  /// A CPU tensor. Nothing if the value depends on an input, or on anything large.
  std::optional<Tensor> evaluate(NodeId value);

 private:
  using Elements = std::vector<Value>;  ///< Row-major.

  bool is_easy(const Node& node) const;
  Elements compute(const Node& node) const;
  Elements interpret(const Node& node) const;

  const Graph& graph_;
  std::unordered_map<NodeId, Elements> known_;
};

}  // namespace rabbet::detail
