#include "claims.h"

#include <unordered_map>

#include "model_writer.h"
#include "part.h"

namespace rabbet::plugin {
namespace {

/// A weight of up to this size may be a list of axes or sizes. Of a larger one, the type and the shape say enough.
constexpr std::size_t largest_shown_weight = 512;

/// A model of one node. Its names are neutral, so that the like nodes of other layers give the same bytes.
std::string model_of(Ort::ConstNode node, ModelWriter writer) {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  for (const Ort::ConstValueInfo& input : node.GetInputs()) {
    inputs.push_back(input != nullptr ? "input " + std::to_string(inputs.size()) : "");
    if (input == nullptr) continue;
    const Ort::ConstValue weight = weight_of(input);
    const bool is_shown = weight != nullptr && weight.GetTensorSizeInBytes() <= largest_shown_weight;
    is_shown ? writer.add_weight(inputs.back(), weight) : writer.add_input(inputs.back(), input, true);
    if (weight == nullptr) dtype_of(input.TypeInfo().GetTensorTypeAndShapeInfo().GetElementType());
  }
  for (const Ort::ConstValueInfo& output : node.GetOutputs()) {
    outputs.push_back(output != nullptr ? "output " + std::to_string(outputs.size()) : "");
    if (output == nullptr) continue;
    writer.add_output(outputs.back(), output);
    dtype_of(output.TypeInfo().GetTensorTypeAndShapeInfo().GetElementType());
  }
  writer.add_node(node, node.GetOperatorType(), inputs, outputs);
  return writer.bytes();
}

class Judge {
 public:
  Judge(Ort::ConstGraph graph, const RabbetOptions* options) : blank_(graph), options_(options) {}

  /// Empty if there is none.
  std::string objection_to(Ort::ConstNode node) try {
    const auto [entry, is_new] = objections_.try_emplace(model_of(node, blank_));
    auto& [bytes, objection] = *entry;
    if (is_new)
      objection =
          rabbet_status_message(Owned<RabbetStatus>(rabbet_model_check(bytes.data(), bytes.size(), options_)).get());
    return objection;
  } catch (const std::exception& error) {
    return error.what();
  }

 private:
  ModelWriter blank_;
  const RabbetOptions* options_;
  std::unordered_map<std::string, std::string> objections_;
};

}  // namespace

/// A node's stage is the most times that a path to it leaves Rabbet. So no path leaves a stage and comes back.
std::vector<std::vector<const OrtNode*>> claimed_groups(Ort::ConstGraph graph, const RabbetOptions* options,
                                                        const OrtLogger* logger) {
  struct Origin {
    std::size_t stage = 0;
    bool is_claimed = false;
  };
  std::unordered_map<std::string, Origin> origins;
  std::vector<std::vector<const OrtNode*>> groups;
  Judge judge(graph, options);
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    Origin own;
    if (node.GetEpName().empty()) {
      const std::string objection = judge.objection_to(node);
      own.is_claimed = objection.empty();
      if (!own.is_claimed)
        log(logger, ORT_LOGGING_LEVEL_INFO,
            "left to onnxruntime: '" + label_of(node) + "' (" + node.GetOperatorType() + "): " + objection);
    }
    for (const auto& inputs : {node.GetInputs(), node.GetImplicitInputs()}) {
      for (const Ort::ConstValueInfo& input : inputs) {
        if (input == nullptr) continue;
        const Origin from = origins[input.GetName()];
        own.stage = std::max(own.stage, from.stage + (from.is_claimed && !own.is_claimed ? 1 : 0));
      }
    }
    for (const Ort::ConstValueInfo& output : node.GetOutputs()) origins[name_of(output)] = own;
    if (!own.is_claimed) continue;
    groups.resize(std::max(groups.size(), own.stage + 1));
    groups[own.stage].push_back(node);
  }
  return groups;
}

}  // namespace rabbet::plugin
