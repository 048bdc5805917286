// Models in ONNX files, and in engine files.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rabbet/compile.h"
#include "rabbet/engine.h"
#include "rabbet/io.h"
#include "rabbet/tensor.h"

namespace rabbet {

namespace detail {
struct ModelImpl;
}

/// One axis, as a model declares it.
struct Dimension {
  std::optional<std::int64_t> size;  ///< None if any size will do.
  std::string name;                  ///< Such as "batch", for a free size. It may be empty.
};

/// One of a model's inputs or outputs.
struct Port {
  std::string name;
  DType dtype = DType::f32;
  std::optional<std::vector<Dimension>> dims;  ///< None if even the rank is unknown.
};

/// Its type: "f32[batch,3,?,?]", or "f32[...]".
std::string to_string(const Port& port);

struct ModelNode {
  std::string name;                  ///< Its label in `explain`. Inside a function of the model's own: "call/node".
  std::string type;                  ///< "Conv", or with a domain: "com.example.Blur".
  std::vector<std::string> outputs;  ///< Empty for a node of a subgraph.
  bool supported = false;
};

/// What a file says about itself.
struct ModelMetadata {
  std::string producer_name;
  std::string graph_name;
  std::string domain;
  std::string description;
  std::string graph_description;
  std::optional<std::int64_t> version;
  std::map<std::string, std::string> properties;
};

/// A graph and its weights. It never changes, and copies share it.
class Model {
 public:
  /// In the order of the compiled function's arguments. Weights are not among them.
  const std::vector<Port>& inputs() const&;
  std::vector<Port> inputs() && { return inputs(); }
  /// Inputs that have an initializer for their default. They are weights, unless `with_inputs` names them.
  const std::vector<Port>& optional_inputs() const&;
  std::vector<Port> optional_inputs() && { return optional_inputs(); }
  /// The model with these optional inputs among its `inputs()`, in the order of the file. It shares the weights.
  Model with_inputs(const std::vector<std::string>& names) const;
  /// The model with copies of these tensors as the defaults of those optional inputs.
  Model with_defaults(const std::map<std::string, Tensor>& defaults) const;
  const std::vector<Port>& outputs() const&;
  std::vector<Port> outputs() && { return outputs(); }
  /// The file that it was read from, and then those of its external data.
  std::vector<std::string> files() const;
  ModelMetadata metadata() const;
  /// Nothing unless it is from an engine file.
  const std::optional<EngineInfo>& engine() const&;
  std::optional<EngineInfo> engine() && { return engine(); }
  /// An engine file's, or else the defaults.
  CompileOptions options() const;
  /// Of ONNX's own domain.
  std::int64_t opset() const;
  std::size_t weight_bytes() const;
  /// In the order that they run, with the model's own functions expanded. A subgraph's follow the node that holds it.
  const std::vector<ModelNode>& nodes() const&;
  std::vector<ModelNode> nodes() && { return nodes(); }

 private:
  friend class Decoder;
  friend Model load_onnx(const std::string& path, const ReadLimits& limits);
  friend Model load_onnx(std::span<const std::byte> bytes, const ReadLimits& limits);
  friend void build_engine(const std::string& model, const std::string& out,
                           const std::vector<std::vector<Tensor>>& examples, CompileOptions options,
                           const ReadLimits& limits);
  friend Model inspect_onnx(const std::string& path, const ReadLimits& limits);
  friend Function compile(const Model& model, CompileOptions options);
  friend Function compile(const Model& model, const std::vector<std::string>& values, CompileOptions options);
  explicit Model(std::shared_ptr<const detail::ModelImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<const detail::ModelImpl> impl_;
};

/// Reads an ONNX file and its external data, or an engine file, into memory. What happens to them afterwards changes
/// nothing.
Model load_onnx(const std::string& path, const ReadLimits& limits = {});
/// The same from a file's bytes, which can have no external data beside them.
Model load_onnx(std::span<const std::byte> bytes, const ReadLimits& limits = {});
/// A file's model without the weights' values, in next to no time or memory. Such a model cannot run.
Model inspect_onnx(const std::string& path, const ReadLimits& limits = {});

/// Throws one error that names every unsupported operator. The function keeps the weights alive.
/// Where data decides a shape or a branch, the function runs in segments: then `warm_up` and `explain` run it too, and
/// `bind` and `predict` throw.
Function compile(const Model& model, CompileOptions options);
inline Function compile(const Model& model) { return compile(model, model.options()); }
/// Gives these outputs of the model's nodes in place of its own. One that is no tensor comes as an empty one.
Function compile(const Model& model, const std::vector<std::string>& values, CompileOptions options);

/// A file that holds one TensorProto, such as input_0.pb of ONNX's test layout. The result is read-only.
/// Integers of 2 or 4 bits come as i8 or u8.
Tensor load_onnx_tensor(const std::string& path, const ReadLimits& limits = {});
/// The same, after the name that the file gives it, which may be empty.
std::pair<std::string, Tensor> load_named_onnx_tensor(const std::string& path, const ReadLimits& limits = {});

}  // namespace rabbet
