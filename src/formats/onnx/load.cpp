// From the bytes of onnx.proto's messages to a Graph.
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "formats/limits.h"
#include "formats/onnx/editing.h"
#include "formats/onnx/fields.h"
#include "formats/onnx/graph.h"
#include "formats/onnx/message.h"
#include "formats/onnx/packing.h"
#include "formats/onnx/registry.h"
#include "formats/onnx/tensor_reader.h"
#include "formats/signature.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

template <class Field>
std::optional<std::string_view> find_bytes(std::string_view bytes, Field field) {
  for (Message<Field> message(bytes); message.next();) {
    if (message.field() == field) return message.bytes();
  }
  return std::nullopt;
}

template <class Field>
std::optional<std::int64_t> find_integer(std::string_view bytes, Field field) {
  for (Message<Field> message(bytes); message.next();) {
    if (message.field() == field) return message.template number<std::int64_t>();
  }
  return std::nullopt;
}

/// ONNX's own domain has two spellings.
std::string_view plain_domain(std::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

/// Sets `version` if the import is of ONNX's own domain.
void read_opset(std::string_view import, std::int64_t& version) {
  if (plain_domain(find_bytes(import, OpsetField::domain).value_or("")).empty())
    version = find_integer(import, OpsetField::version).value_or(0);
}

template <class T>
std::vector<T> read_numbers(std::string_view bytes, AttributeField field) {
  std::vector<T> numbers;
  for (Message<AttributeField> message(bytes); message.next();) {
    if (message.field() == field) message.each<T>([&](T number) { numbers.push_back(number); });
  }
  return numbers;
}

/// Notes it if a graph's input is smaller than a byte.
void note_packing(Graph& graph, std::string_view input) {
  const auto tensor = find_bytes(find_bytes(input, ValueInfoField::type).value_or(""), TypeField::tensor_type);
  const std::int64_t code = find_integer(tensor.value_or(""), TensorTypeField::elem_type).value_or(0);
  if (is_supported_type(code) && element_type(code).bits < 8)
    graph.packings[find_bytes(input, ValueInfoField::name).value_or("")] = {element_type(code).bits};
}

class GraphReader {
 public:
  /// It lists the tensors in `sites`, unless that is null.
  GraphReader(const ReadLimits& limits, TensorReader& tensors, TensorSites* sites)
      : limits_(limits), tensors_(tensors), sites_(sites) {}

  Graph read_graph(std::string_view bytes, std::size_t depth) {
    if (depth > limits_.max_nesting)
      formats::fail_past_limit("max_nesting", "subgraphs are nested more than {} deep", limits_.max_nesting);
    count_nodes(bytes, GraphField::node);
    Graph graph;
    std::vector<std::string_view> inputs;
    std::vector<std::string_view> initializers;
    for (Message<GraphField> message(bytes); message.next();) {
      switch (message.field()) {
        case GraphField::node: graph.nodes.push_back(read_node(message.bytes(), depth)); break;
        case GraphField::initializer: initializers.push_back(message.bytes()); break;
        case GraphField::input: inputs.push_back(message.bytes()); break;
        case GraphField::output: add_output(graph, message.bytes(), depth); break;
        case GraphField::sparse_initializer: fail("sparse initializers are not supported");
        default: break;
      }
    }
    const Defaults defaults = add_initializers(graph, initializers);
    for (const std::string_view input : inputs) {
      const auto found = defaults.find(find_bytes(input, ValueInfoField::name).value_or(""));
      if (found == defaults.end()) {
        graph.declared_inputs.push_back(graph.inputs.emplace_back(read_port(input, "input", depth)));
        note_packing(graph, input);
      } else if (found->second.defined()) {
        graph.declared_inputs.push_back(read_optional_input(input, found->first, found->second));
      }
    }
    return graph;
  }

  /// `opset` is the model's.
  void read_function(std::string_view bytes, std::int64_t opset, LocalFunctions& functions) {
    const Node identity{.name = find_bytes(bytes, FunctionField::name).value_or(""), .type = "function"};
    count_nodes(bytes, FunctionField::node);
    LocalFunction function{.opset = opset};
    for (Message<FunctionField> message(bytes); message.next();) {
      switch (message.field()) {
        case FunctionField::input: function.body.inputs.push_back({std::string(message.bytes())}); break;
        case FunctionField::output: function.body.outputs.push_back({std::string(message.bytes())}); break;
        case FunctionField::node: function.body.nodes.push_back(read_node(message.bytes(), 0)); break;
        case FunctionField::opset_import: read_opset(message.bytes(), function.opset); break;
        case FunctionField::attribute_proto:
          function.defaults.push_back(read_attribute(message.bytes(), identity, 0));
          break;
        default: break;
      }
    }
    if (function.opset > newest_opset)
      fail("the function '{}' uses opset {}; opsets up to {} are supported", identity.name, function.opset,
           newest_opset);
    const std::string_view domain = plain_domain(find_bytes(bytes, FunctionField::domain).value_or(""));
    functions[{domain, identity.name, find_bytes(bytes, FunctionField::overload).value_or("")}] = std::move(function);
  }

 private:
  using Defaults = std::unordered_map<std::string_view, Tensor>;

  void note(std::string_view message, const Tensor& values, const void* owner) {
    if (sites_ != nullptr) (*sites_)[message.data()] = {message, values, owner};
  }

  /// Of two with one name the last counts, as in onnxruntime. One that Rabbet could not hold, such as a list of class
  /// names, is passed over if nothing reads it.
  Defaults add_initializers(Graph& graph, const std::vector<std::string_view>& initializers) {
    const auto name_of = [](std::string_view bytes) { return find_bytes(bytes, TensorField::name).value_or(""); };
    std::unordered_map<std::string_view, const char*> last;
    for (const std::string_view bytes : initializers) last[name_of(bytes)] = bytes.data();
    std::unordered_set<std::string_view> read;
    Defaults defaults;
    for (const std::string_view bytes : initializers) {
      const bool counts = last[name_of(bytes)] == bytes.data();
      note(bytes, Tensor(), counts ? name_of(bytes).data() : nullptr);
      if (!counts) continue;
      Tensor& tensor = defaults[name_of(bytes)];
      if (!is_supported_type(find_integer(bytes, TensorField::data_type).value_or(0))) {
        if (read.empty()) add_names_read(graph, read);
        if (!read.contains(name_of(bytes))) continue;
      }
      const TensorReader::Stored stored = tensors_.read(bytes);
      tensor = graph.initializers.emplace_back(stored.name, stored.tensor).second;
      note(bytes, tensor, stored.name.data());
      if (stored.packing.shape) graph.packings[stored.name] = stored.packing;
    }
    return defaults;
  }

  static void add_names_read(const Graph& graph, std::unordered_set<std::string_view>& names) {
    for (const Port& output : graph.outputs) names.insert(output.name);
    for (const Node& node : graph.nodes) {
      names.insert(node.inputs.begin(), node.inputs.end());
      for (const Attribute& attribute : node.attributes) {
        if (const auto* subgraph = subgraph_of(attribute)) add_names_read(**subgraph, names);
      }
    }
  }

  /// Exporters that list every weight as an input declare them carelessly, so the type is the weight's.
  Port read_optional_input(std::string_view bytes, std::string_view name, const Tensor& weight) const {
    const auto tensor = find_bytes(find_bytes(bytes, ValueInfoField::type).value_or(""), TypeField::tensor_type);
    const auto shape = find_bytes(tensor.value_or(""), TensorTypeField::shape);
    return {std::string(name), weight.dtype(), shape ? std::optional(read_dims(*shape)) : std::nullopt};
  }

  /// Ahead of reading them, which takes many times the memory that they have in the file.
  template <class Field>
  void count_nodes(std::string_view bytes, Field node) {
    for (Message<Field> message(bytes); message.next();) {
      if (message.field() == node && ++node_count_ > limits_.max_nodes)
        formats::fail_past_limit("max_nodes", "has more than {} nodes", limits_.max_nodes);
    }
  }

  Node read_node(std::string_view bytes, std::size_t depth) {
    Node node;
    std::vector<std::string_view> attributes;
    for (Message<NodeField> message(bytes); message.next();) {
      switch (message.field()) {
        case NodeField::input: node.inputs.push_back(message.bytes()); break;
        case NodeField::output: node.outputs.push_back(message.bytes()); break;
        case NodeField::name: node.name = message.bytes(); break;
        case NodeField::op_type: node.type = message.bytes(); break;
        case NodeField::domain: node.domain = plain_domain(message.bytes()); break;
        case NodeField::overload: node.overload = message.bytes(); break;
        case NodeField::attribute: attributes.push_back(message.bytes()); break;
      }
    }
    if (node.type.empty()) fail("node '{}' has no operator", node.label());
    for (const std::string_view attribute : attributes)
      node.attributes.push_back(read_attribute(attribute, node, depth));
    return node;
  }

  Attribute read_attribute(std::string_view bytes, const Node& node, std::size_t depth) {
    Attribute attribute{find_bytes(bytes, AttributeField::name).value_or(""), {}};
    if (attribute.name.empty()) fail("{} has an attribute without a name", node.description());
    attribute.reference = find_bytes(bytes, AttributeField::ref_attr_name).value_or("");
    if (!attribute.reference.empty()) return attribute;
    // A writer may leave out a value that is zero or empty, so the type comes first.
    switch (static_cast<AttributeType>(find_integer(bytes, AttributeField::type).value_or(0))) {
      case AttributeType::real: attribute.value = 0.0F; break;
      case AttributeType::integer: attribute.value = std::int64_t{0}; break;
      case AttributeType::string: attribute.value = std::string_view(); break;
      case AttributeType::reals: return {attribute.name, read_numbers<float>(bytes, AttributeField::floats)};
      case AttributeType::integers: return {attribute.name, read_numbers<std::int64_t>(bytes, AttributeField::ints)};
      case AttributeType::strings: return {attribute.name, read_strings(bytes)};
      default: break;
    }
    for (Message<AttributeField> message(bytes); message.next();) {
      switch (message.field()) {
        case AttributeField::f: attribute.value = message.number<float>(); break;
        case AttributeField::i: attribute.value = message.number<std::int64_t>(); break;
        case AttributeField::s: attribute.value = message.bytes(); break;
        case AttributeField::t: {
          const std::string_view tensor = message.bytes();
          const auto stored = within(node.description(), [&] { return tensors_.read(tensor); });
          note(tensor, stored.tensor, attribute.name.data());
          attribute.value = stored.tensor;
          if (stored.packing.shape) attribute.value = PackedTensor{stored.tensor, stored.packing};
          break;
        }
        case AttributeField::g:
          attribute.value = std::make_shared<const Graph>(read_graph(message.bytes(), depth + 1));
          break;
        default: break;
      }
    }
    return attribute;
  }

  static std::vector<std::string_view> read_strings(std::string_view attribute) {
    std::vector<std::string_view> strings;
    for (Message<AttributeField> message(attribute); message.next();) {
      if (message.field() == AttributeField::strings) strings.push_back(message.bytes());
    }
    return strings;
  }

  void add_output(Graph& graph, std::string_view bytes, std::size_t depth) const {
    const std::string_view name = find_bytes(bytes, ValueInfoField::name).value_or("");
    const bool is_untyped = !name.empty() && find_bytes(bytes, ValueInfoField::type).value_or("").empty();
    if (is_untyped) graph.untyped_outputs.insert(graph.outputs.size());
    graph.outputs.push_back(is_untyped ? Port{std::string(name)} : read_port(bytes, "output", depth));
  }

  /// The ports of a subgraph need no types: the node that runs it decides them, unless it is a loop that never turns.
  Port read_port(std::string_view bytes, std::string_view role, std::size_t depth) const {
    Port port{std::string(find_bytes(bytes, ValueInfoField::name).value_or(""))};
    if (port.name.empty()) fail("an {} has no name", role);
    within(fmt::format("{} '{}'", role, port.name), [&] {
      const auto type = find_bytes(bytes, ValueInfoField::type);
      const auto tensor = find_bytes(type.value_or(""), TypeField::tensor_type);
      if (depth > 0 && find_integer(tensor.value_or(""), TensorTypeField::elem_type).value_or(0) == 0) return;
      if (!type) fail("it has no type");
      if (!tensor) fail("only tensors are supported, not sequences, maps or optionals");
      port.dtype = element_type(find_integer(*tensor, TensorTypeField::elem_type).value_or(0)).dtype;
      if (const auto shape = find_bytes(*tensor, TensorTypeField::shape)) port.dims = read_dims(*shape);
    });
    return port;
  }

  std::vector<Dimension> read_dims(std::string_view shape) const {
    std::vector<Dimension> dims;
    for (Message<ShapeField> message(shape); message.next();) {
      if (message.field() != ShapeField::dim) continue;
      formats::check_rank(dims.size() + 1, limits_);
      const std::string_view bytes = message.bytes();
      // Some converters write -1 for a free size.
      const std::int64_t size = find_integer(bytes, DimensionField::dim_value).value_or(-1);
      dims.push_back({size < 0 ? std::nullopt : std::optional(size),
                      std::string(find_bytes(bytes, DimensionField::dim_param).value_or(""))});
    }
    return dims;
  }

  const ReadLimits& limits_;
  TensorReader& tensors_;
  TensorSites* sites_;
  std::size_t node_count_ = 0;
};

void read_model(ModelImpl& model, TensorReader& tensors, EditableModel* editable) {
  std::optional<std::string_view> graph;
  std::vector<std::string_view> function_bytes;
  bool has_opset = false;
  for (Message<ModelField> message(*model.outline); message.next();) {
    if (message.field() == ModelField::graph) {
      graph = message.bytes();
    } else if (message.field() == ModelField::opset_import) {
      has_opset = true;
      read_opset(message.bytes(), model.opset);
    } else if (message.field() == ModelField::functions) {
      function_bytes.push_back(message.bytes());
    }
  }
  if (!graph) throw Malformed();
  if (!has_opset) fail("names no opset: it is cut short, or older than Rabbet supports");
  GraphReader reader(model.limits, tensors, editable != nullptr ? &editable->sites : nullptr);
  Unlinked source{reader.read_graph(*graph, 0)};
  if (source.graph.outputs.empty()) fail("has no outputs");
  // Until version 4 every weight had to be listed as an input.
  if (find_integer(*model.outline, ModelField::ir_version) < 4) source.graph.declared_inputs.clear();
  for (const std::string_view bytes : function_bytes) reader.read_function(bytes, model.opset, source.functions);
  if (editable != nullptr) editable->source = source;
  link(model, std::move(source));
}

/// Runs `read` on a file that should be `expected`, and words whatever the wire format has against it.
template <class Read>
auto read_protobuf(const formats::InputFile& file, std::string_view expected, Read read) {
  try {
    if (file.size() == 0) throw Malformed();
    return read();
  } catch (const protozero::exception&) {
    file.check_unchanged();
    formats::fail_if_recognised(file.read(0, formats::signature_bytes), expected);
    fail("is damaged, cut short, or not {}", expected);
  }
}

std::shared_ptr<const ModelImpl> load_path(const std::string& path, const ReadLimits& limits, bool with_weights) {
  return within(path, [&] {
    return load_model(formats::model_files_of(formats::InputFile(path), path, with_weights), path, limits,
                      with_weights);
  });
}

ModelMetadata read_metadata(std::string_view model) {
  const auto text = [](std::string_view message, auto field) {
    return std::string(find_bytes(message, field).value_or(""));
  };
  const std::string_view graph = find_bytes(model, ModelField::graph).value_or("");
  ModelMetadata metadata{text(model, ModelField::producer_name), text(graph, GraphField::name),
                         text(model, ModelField::domain),        text(model, ModelField::doc_string),
                         text(graph, GraphField::doc_string),    find_integer(model, ModelField::model_version)};
  for (Message<ModelField> message(model); message.next();) {
    if (message.field() != ModelField::metadata_props) continue;
    const std::string_view entry = message.bytes();
    metadata.properties[text(entry, EntryField::key)] = text(entry, EntryField::value);
  }
  return metadata;
}

std::shared_ptr<const ModelImpl> read_files(const formats::ModelFiles& files, const std::string& name,
                                            const ReadLimits& limits, bool with_weights, EditableModel* editable) {
  return read_protobuf(files.model, "an ONNX model", [&] {
    auto outline = std::make_shared<const std::string>(read_outline(files.model, MessageKind::model));
    auto model = std::make_shared<ModelImpl>(
        ModelImpl{name, limits, std::move(outline), 0, with_weights, {name}, files.engine, files.tuning});
    TensorReader tensors(files, limits, with_weights);
    read_model(*model, tensors, editable);
    const std::vector<std::string> external = tensors.finish();
    if (!files.engine) model->files.insert(model->files.end(), external.begin(), external.end());
    return model;
  });
}

}  // namespace

std::shared_ptr<const ModelImpl> load_model(const formats::ModelFiles& files, const std::string& name,
                                            const ReadLimits& limits, bool with_weights) {
  return read_files(files, name, limits, with_weights, nullptr);
}

EditableModel load_editable(const formats::ModelFiles& files, const std::string& name, const ReadLimits& limits) {
  EditableModel editable;
  editable.model = read_files(files, name, limits, true, &editable);
  return editable;
}

}  // namespace rabbet::detail::onnx

namespace rabbet {

using namespace detail::onnx;

Model load_onnx(const std::string& path, const ReadLimits& limits) { return Model(load_path(path, limits, true)); }
Model inspect_onnx(const std::string& path, const ReadLimits& limits) { return Model(load_path(path, limits, false)); }

Model load_onnx(std::span<const std::byte> bytes, const ReadLimits& limits) {
  const std::string name = "the model's bytes";
  const auto file = detail::formats::InputFile::over({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  return Model(within(name, [&] { return load_model(detail::formats::model_files_of(file, ""), name, limits); }));
}

ModelMetadata Model::metadata() const {
  try {
    return read_metadata(*impl_->outline);
  } catch (const protozero::exception&) {
    fail("{}: its metadata is damaged", impl_->path);
  }
}

std::pair<std::string, Tensor> load_named_onnx_tensor(const std::string& path, const ReadLimits& limits) {
  return within(path, [&] {
    const detail::formats::InputFile file(path);
    return read_protobuf(file, "an ONNX tensor", [&] {
      const std::string outline = read_outline(file, MessageKind::tensor);
      const detail::formats::ModelFiles files = detail::formats::model_files_of(file, path, false);
      TensorReader reader(files, limits);
      const TensorReader::Stored stored = reader.read(outline);
      reader.finish();
      return std::pair(std::string(stored.name), values_of(stored.tensor, stored.packing));
    });
  });
}

Tensor load_onnx_tensor(const std::string& path, const ReadLimits& limits) {
  return load_named_onnx_tensor(path, limits).second;
}

}  // namespace rabbet
