// An ONNX file once it is read. Names point into the mapped file, which the model keeps.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "formats/failure.h"
#include "formats/file.h"
#include "rabbet/onnx.h"

namespace rabbet::detail::onnx {

using formats::fail;
using formats::text;
using formats::within;

using Integers = std::vector<std::int64_t>;

struct Graph;

struct Attribute {
  std::string_view name;
  /// Empty for the kinds that no supported operator takes.
  std::variant<std::monostate, std::int64_t, float, std::string_view, Integers, std::vector<float>, Tensor,
               std::vector<std::string_view>, std::shared_ptr<const Graph>>
      value;
};

struct Node {
  std::string_view name;
  std::string_view domain;  ///< Empty for ONNX's own.
  std::string_view type;
  std::vector<std::string_view> inputs;  ///< An optional input or output that is left out has an empty name.
  std::vector<std::string_view> outputs;
  std::vector<Attribute> attributes;

  /// Names are optional, so a node may go by its first output.
  std::string_view label() const { return name.empty() && !outputs.empty() ? outputs.front() : name; }
  /// "node '/layer1/conv1' (Conv)".
  std::string description() const { return text("node '", label(), "' (", type, ")"); }
};

struct Graph {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<std::pair<std::string_view, Tensor>> initializers;
  std::vector<Node> nodes;
};

/// Checks that each value has one source, and puts every node after those that it reads.
void sort_nodes(Graph& graph);

}  // namespace rabbet::detail::onnx

namespace rabbet::detail {

struct ModelImpl {
  std::string path;
  ReadLimits limits;
  std::shared_ptr<const formats::MappedFile> file;
  std::int64_t opset = 0;  ///< Of ONNX's own domain.
  onnx::Graph graph;
};

}  // namespace rabbet::detail
