// Models in ONNX files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rabbet/compile.h"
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

/// A graph and its weights. It never changes, and copies share it.
class Model {
 public:
  /// In the order of the compiled function's arguments. Weights are not among them.
  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;

 private:
  friend Model load_onnx(const std::string& path, const ReadLimits& limits);
  friend Function compile(const Model& model, CompileOptions options);
  explicit Model(std::shared_ptr<const detail::ModelImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<const detail::ModelImpl> impl_;
};

/// Maps the file and its external data: do not write into them while the model, or a function compiled from it, lives.
Model load_onnx(const std::string& path, const ReadLimits& limits = {});

/// Throws one error that names every unsupported operator. The function keeps the weights alive.
Function compile(const Model& model, CompileOptions options = {});

/// A file that holds one TensorProto, such as input_0.pb of ONNX's test layout. The result is read-only.
Tensor load_onnx_tensor(const std::string& path, const ReadLimits& limits = {});

}  // namespace rabbet
