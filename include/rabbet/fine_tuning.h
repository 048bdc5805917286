// Training the weights of an ONNX model, and saving it with new ones.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rabbet/onnx.h"

namespace rabbet {

namespace detail {
struct TrainableImpl;
}

struct SaveOptions {
  /// Whether large tensors go to a file beside the model. By default they do if they came from one, or pass 2 GB.
  std::optional<bool> external_data;
};

/// A model whose weights can be arguments. It never changes, and copies share it.
/// Its weights are the float initializers and Constant nodes of its outermost graph.
class TrainableModel {
 public:
  using Names = std::vector<std::string>;

  /// Reads what `load_onnx` does.
  explicit TrainableModel(const std::string& path, const ReadLimits& limits = {});
  explicit TrainableModel(std::span<const std::byte> bytes, const ReadLimits& limits = {});

  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;
  /// The weights that look like parameters, in the order of the file.
  Names trainable() const;
  /// The others, such as running statistics, masks, scalars and what decides a shape.
  Names frozen() const;
  /// Their types and shapes.
  std::vector<Port> weight_ports(const Names& names) const;
  /// Writable copies.
  std::vector<Tensor> weights(const Names& names, Device device = Device::cpu()) const;
  /// A function of these weights, and then of the model's inputs. The other weights keep the file's values.
  Function compile(const Names& names, CompileOptions options = {}) const;
  /// Writes ONNX, with these values for the named weights. After a failure or a crash, the old model is whole.
  void save(const std::string& path, const Names& names, const std::vector<Tensor>& values,
            const SaveOptions& options = {}) const;

 private:
  std::shared_ptr<const detail::TrainableImpl> impl_;
};

}  // namespace rabbet
