// From onnxruntime's nodes to the bytes of an ONNX model.
#pragma once

#include <string>
#include <vector>

#include "apis.h"

namespace rabbet::plugin {

/// Its methods throw for what it cannot write, such as a subgraph or a sequence.
class ModelWriter {
 public:
  /// The model takes its opset from this graph.
  explicit ModelWriter(Ort::ConstGraph graph);

  void add_input(const std::string& name, Ort::ConstValueInfo value, bool with_shape);
  void add_output(const std::string& name, Ort::ConstValueInfo value);
  /// Its values are not copied before `bytes`.
  void add_weight(const std::string& name, Ort::ConstValue weight);
  void add_node(Ort::ConstNode node, const std::string& name, const std::vector<std::string>& inputs,
                const std::vector<std::string>& outputs);

  std::string bytes() const;

 private:
  struct Weight {
    std::string head;
    std::string_view values;
  };

  std::string model_;  ///< Without its graph.
  std::string graph_;  ///< Without its weights.
  std::vector<Weight> weights_;
};

/// The values of a constant initializer, or else null.
Ort::ConstValue weight_of(Ort::ConstValueInfo value);

}  // namespace rabbet::plugin
