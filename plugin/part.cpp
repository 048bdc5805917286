#include "part.h"

#include <ranges>

#include "model_writer.h"

namespace rabbet::plugin {
namespace {

std::vector<std::string> names_of(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  for (const Ort::ConstValueInfo& value : values) names.push_back(name_of(value));
  return names;
}

std::string model_of_part(Ort::ConstGraph graph, Ort::ConstNode fused, const std::set<std::string>& checked) {
  ModelWriter writer(graph);
  std::set<std::string> defined;
  for (const Ort::ConstValueInfo& input : fused.GetInputs()) {
    writer.add_input(input.GetName(), input, checked.contains(input.GetName()));
    defined.insert(input.GetName());
  }
  for (const Ort::ConstValueInfo& output : fused.GetOutputs()) writer.add_output(output.GetName(), output);
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    const std::vector<Ort::ConstValueInfo> inputs = node.GetInputs();
    writer.add_node(node, node.GetName(), names_of(inputs), names_of(node.GetOutputs()));
    for (const Ort::ConstValueInfo& input : inputs) {
      if (input != nullptr && input.IsConstantInitializer() && defined.insert(input.GetName()).second)
        writer.add_weight(input.GetName(), weight_of(input));
    }
  }
  return writer.bytes();
}

/// Those in a list of labels that name one of the graph's nodes. The others may be in another part.
std::string labels_within(Ort::ConstGraph graph, const std::string& list) {
  const std::set<std::string> labels = labels_in(list);
  std::string kept;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (const std::string label = label_of(node); labels.contains(label)) kept += kept.empty() ? label : ',' + label;
  }
  return kept;
}

/// In place, unless it is misaligned, as an array over a received message may be.
Owned<RabbetTensor> tensor_of(Ort::ConstValue value) {
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  const std::vector<std::int64_t> shape = info.GetShape();
  const RabbetDType dtype = dtype_of(info.GetElementType());
  const auto rank = static_cast<std::int32_t>(shape.size());
  void* const data = const_cast<void*>(value.GetTensorRawData());
  const std::size_t count = info.GetElementCount();
  if (count > 0 && reinterpret_cast<std::uintptr_t>(data) % (value.GetTensorSizeInBytes() / count) != 0)
    return make<RabbetTensor>(rabbet_tensor_create, data, dtype, rank, shape.data());
  return make<RabbetTensor>(rabbet_tensor_wrap, data, dtype, rank, shape.data(), nullptr, "cpu");
}

}  // namespace

Owned<RabbetOptions> options_from(const Settings& settings) {
  auto options = make<RabbetOptions>(rabbet_options_create);
  for (const auto& [name, value] : settings) check(rabbet_options_set(options.get(), name.c_str(), value.c_str()));
  return options;
}

RabbetDType dtype_of(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: return RABBET_BOOL;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return RABBET_I8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return RABBET_I16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return RABBET_I32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return RABBET_I64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return RABBET_U8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return RABBET_U16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: return RABBET_U32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: return RABBET_U64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return RABBET_F16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return RABBET_BF16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return RABBET_F32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return RABBET_F64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN: return RABBET_F8E4M3;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2: return RABBET_F8E5M2;
    default: throw std::runtime_error("values of ONNX's element type " + std::to_string(type) + " are not supported");
  }
}

std::string label_of(Ort::ConstNode node) {
  const std::vector<Ort::ConstValueInfo> outputs = node.GetOutputs();
  return node.GetName().empty() && !outputs.empty() ? name_of(outputs.front()) : node.GetName();
}

std::set<std::string> labels_in(const std::string& list) {
  std::set<std::string> labels;
  for (const auto label : std::views::split(list, ',')) labels.emplace(label.begin(), label.end());
  return labels;
}

Part::Part(Ort::ConstGraph graph, Ort::ConstNode fused, const std::set<std::string>& checked, Settings settings)
    : OrtNodeComputeInfo{} {
  ort_version_supported = api_version;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return status_of([&] { static_cast<const Part*>(self)->run(Ort::KernelContext(context)); });
  };

  if (fused.GetOutputs().empty()) return;
  settings["keep_f32"] = labels_within(graph, settings["keep_f32"]);
  const std::string bytes = model_of_part(graph, fused, checked);
  model_ = make<RabbetModel>(rabbet_model_load_bytes, bytes.data(), bytes.size(), options_from(settings).get());
}

void Part::run(Ort::KernelContext context) const {
  if (!model_) return;
  std::vector<RabbetTensor*> inputs(rabbet_model_input_count(model_.get()));
  std::vector<RabbetTensor*> outputs(rabbet_model_output_count(model_.get()));
  std::vector<Owned<RabbetTensor>> owned;
  owned.reserve(inputs.size() + outputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Ort::ConstValue input = context.GetInput(i);
    if (input == nullptr) throw std::runtime_error("onnxruntime gave Rabbet no value for an input");
    inputs[i] = owned.emplace_back(tensor_of(input)).get();
  }
  check(rabbet_model_run(model_.get(), inputs.data(), inputs.size(), nullptr, outputs.data(), outputs.size()));
  for (RabbetTensor* output : outputs) owned.emplace_back(output);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    RabbetInfo info{};
    check(rabbet_tensor_info(outputs[i], &info));
    Ort::UnownedValue output = context.GetOutput(i, info.shape, info.rank);
    if (output != nullptr)
      check(rabbet_tensor_read(outputs[i], nullptr, output.GetTensorMutableRawData(), output.GetTensorSizeInBytes()));
  }
}

}  // namespace rabbet::plugin
