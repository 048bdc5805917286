// An ONNX file once it is read. Names point into the file's outline, which the model keeps.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "formats/failure.h"
#include "formats/model_files.h"
#include "rabbet/onnx.h"

namespace rabbet::detail::onnx {

using formats::fail;
using formats::within;

using Integers = std::vector<std::int64_t>;

/// A value's number. Unlike its name, it is unique across a model's subgraphs and expanded functions.
using ValueId = std::size_t;
constexpr ValueId no_value = std::numeric_limits<ValueId>::max();

struct Graph;

/// Integers smaller than a byte count as i8 or u8. Only a file's own tensors hold several in a byte.
struct Packing {
  std::int64_t bits = 8;
  std::optional<Shape> shape;  ///< Of the values, if the tensor holds their packed bytes.
};

struct PackedTensor {
  Tensor bytes;
  Packing packing;
};

struct Attribute {
  std::string_view name;
  /// Empty for the kinds that no supported operator takes.
  std::variant<std::monostate, std::int64_t, float, std::string_view, Integers, std::vector<float>, Tensor,
               std::vector<std::string_view>, std::shared_ptr<const Graph>, PackedTensor>
      value;
  std::string_view reference;  ///< In a function's body: the caller's attribute that gives the value.
};

inline const std::shared_ptr<const Graph>* subgraph_of(const Attribute& attribute) {
  return std::get_if<std::shared_ptr<const Graph>>(&attribute.value);
}

struct Node {
  std::string_view name;
  std::string_view domain;  ///< Empty for ONNX's own.
  std::string_view type;
  std::string_view overload;
  std::vector<std::string_view> inputs;  ///< An optional input or output that is left out has an empty name.
  std::vector<std::string_view> outputs;
  std::vector<Attribute> attributes;

  // Linking fills in the rest.
  std::int64_t opset = 0;
  std::vector<ValueId> reads;     ///< One for each input, and then what its subgraphs take from around them.
  std::vector<ValueId> writes;    ///< One for each output.
  std::vector<ValueId> releases;  ///< The values of its graph that nothing after it needs.

  /// Names are optional, so a node may go by its first output.
  std::string_view label() const { return name.empty() && !outputs.empty() ? outputs.front() : name; }
  /// "node '/layer1/conv1' (Conv)".
  std::string description() const { return fmt::format("node '{}' ({})", label(), type); }
  /// With its domain, unless that is ONNX's own.
  std::string full_type() const { return fmt::format("{}{}{}", domain, domain.empty() ? "" : ".", type); }
};

struct Graph {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::set<std::size_t> untyped_outputs;  ///< Those that have only a name, as a user adds one to see an inner value.
  std::vector<std::pair<std::string_view, Tensor>> initializers;
  std::vector<Node> nodes;
  std::vector<Port> declared_inputs;             ///< With those that an initializer is the default of.
  std::map<std::string_view, Packing> packings;  ///< Of the inputs and initializers that are smaller than a byte.

  // Linking fills in the rest, and moves what weights alone decide to the model's sources.
  std::vector<ValueId> parameters;
  std::vector<ValueId> results;
};

/// A model's own operator. Of the body's ports only the names are known.
struct LocalFunction {
  Graph body;
  std::vector<Attribute> defaults;
  std::int64_t opset = 0;
};

/// By domain, name and overload.
using LocalFunctions = std::map<std::tuple<std::string_view, std::string_view, std::string_view>, LocalFunction>;

/// A model before it is linked.
struct Unlinked {
  Graph graph;
  LocalFunctions functions;
};

/// Where a value comes from. One that weights alone decide is made by whichever trace first asks for it, so it
/// never has to be handed from one segment to the next.
struct Source {
  std::string_view name;
  Tensor weight;
  std::shared_ptr<const Node> recipe;
  Packing packing;

  bool is_fixed() const { return weight.defined() || recipe != nullptr; }
};

/// Makes a graph as it was read the model's own: numbers the values, expands calls of functions, and sorts the nodes.
void link(ModelImpl& model, Unlinked source);
/// Puts every node after those that it reads.
void sort_nodes(Graph& graph);
/// Gives the nodes their releases.
void plan_releases(Graph& graph);

}  // namespace rabbet::detail::onnx

namespace rabbet::detail {

struct ModelImpl {
  std::string path;
  ReadLimits limits;
  std::shared_ptr<const std::string> outline;
  std::int64_t opset = 0;  ///< Of ONNX's own domain.
  bool has_weights = true;
  std::vector<std::string> files;
  std::optional<EngineInfo> engine;
  std::shared_ptr<const void> tuning;  ///< See ModelFiles.

  // Linking fills in the rest.
  std::vector<Port> optional_inputs;
  std::shared_ptr<const onnx::Unlinked> unlinked;  ///< Kept if there are optional inputs, to link again with them.
  onnx::Graph graph;
  std::vector<onnx::Source> sources;  ///< By id.
  std::deque<std::string> names;      ///< Those that expanding functions made up.
  std::vector<ModelNode> nodes;
  std::size_t weight_bytes = 0;
};

namespace onnx {
/// `name` is for later errors. The caller puts it in front of those that this throws.
std::shared_ptr<const ModelImpl> load_model(const formats::ModelFiles& files, const std::string& name,
                                            const ReadLimits& limits, bool with_weights = true);
}  // namespace onnx

}  // namespace rabbet::detail
