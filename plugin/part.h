// A group of nodes that onnxruntime has fused into one, and that Rabbet runs as a model.
#pragma once

#include <map>
#include <set>
#include <string>

#include "apis.h"

namespace rabbet::plugin {

using Settings = std::map<std::string, std::string>;

Owned<RabbetOptions> options_from(const Settings& settings);
/// Throws for a type that cannot pass between onnxruntime and Rabbet.
RabbetDType dtype_of(ONNXTensorElementDataType type);
/// As Rabbet has it: a node without a name goes by its first output.
std::string label_of(Ort::ConstNode node);
/// A list has commas between them.
std::set<std::string> labels_in(const std::string& list);

class Part : public OrtNodeComputeInfo {
 public:
  /// `checked` are the values that onnxruntime holds to their declared shapes. A file may be wrong about the others.
  Part(Ort::ConstGraph graph, Ort::ConstNode fused, const std::set<std::string>& checked, Settings settings);

  const char* device() const { return rabbet_model_device(model_.get()); }

 private:
  /// Any number of threads may be in it.
  void run(Ort::KernelContext context) const;

  Owned<RabbetModel> model_;  ///< Null if nothing reads the nodes' results.
};

}  // namespace rabbet::plugin
