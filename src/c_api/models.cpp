#include <fmt/format.h>

#include "c_api/options.h"
#include "rabbet/onnx.h"

using namespace rabbet;
using detail::c_api::guarded;

namespace {

/// A port, with its sizes as C has them.
struct PortInC {
  Port port;
  Shape sizes;
};

std::vector<PortInC> in_c(const std::vector<Port>& ports) {
  std::vector<PortInC> all;
  for (const Port& port : ports) {
    Shape& sizes = all.emplace_back(PortInC{port}).sizes;
    for (const Dimension& dim : port.dims.value_or(std::vector<Dimension>{})) sizes.push_back(dim.size.value_or(-1));
  }
  return all;
}

RabbetInfo info_at(const std::vector<PortInC>& ports, size_t index) {
  if (index >= ports.size()) throw Error(fmt::format("the index is {}, but the model has {}", index, ports.size()));
  const auto& [port, sizes] = ports[index];
  return {port.name.c_str(), static_cast<RabbetDType>(port.dtype),
          port.dims ? static_cast<std::int32_t>(sizes.size()) : -1, sizes.data()};
}

std::vector<Tensor> tensors_in(RabbetTensor* const* inputs, size_t count) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < count; ++i) {
    if (RABBET_REQUIRED(inputs)[i] == nullptr) throw Error(fmt::format("input {} is null", i));
    tensors.push_back(inputs[i]->tensor);
  }
  return tensors;
}

}  // namespace

struct RabbetModel {
  Function function;
  Device device;
  std::string device_name;
  std::vector<PortInC> inputs;
  std::vector<PortInC> outputs;

  /// `source` is a path or bytes.
  template <class Source>
  static RabbetModel* load(const Source& source, const RabbetOptions* given) {
    const RabbetOptions chosen = given != nullptr ? *given : RabbetOptions{};
    CompileOptions options;
    ReadLimits limits;
    chosen.apply(options, limits);
    const Model model = load_onnx(source, limits);
    chosen.apply(options = model.options(), limits);
    const Device device = options.device.emplace(chosen.device());
    return new RabbetModel{compile(model, options), device, device.name(), in_c(model.inputs()), in_c(model.outputs())};
  }
};

RabbetStatus* rabbet_model_load(const char* path, const RabbetOptions* options, RabbetModel** model) {
  return guarded(__func__, [&] {
    RabbetModel*& made = *RABBET_REQUIRED(model);
    made = RabbetModel::load(std::string(RABBET_REQUIRED(path)), options);
  });
}

RabbetStatus* rabbet_model_load_bytes(const void* bytes, size_t size, const RabbetOptions* options,
                                      RabbetModel** model) {
  return guarded(__func__, [&] {
    RabbetModel*& made = *RABBET_REQUIRED(model);
    made = RabbetModel::load(std::span(static_cast<const std::byte*>(RABBET_REQUIRED(bytes)), size), options);
  });
}

const char* rabbet_model_device(const RabbetModel* model) { return model != nullptr ? model->device_name.c_str() : ""; }
size_t rabbet_model_input_count(const RabbetModel* model) { return model != nullptr ? model->inputs.size() : 0; }
size_t rabbet_model_output_count(const RabbetModel* model) { return model != nullptr ? model->outputs.size() : 0; }

RabbetStatus* rabbet_model_input(const RabbetModel* model, size_t index, RabbetInfo* info) {
  return guarded(__func__, [&] { *RABBET_REQUIRED(info) = info_at(RABBET_REQUIRED(model)->inputs, index); });
}

RabbetStatus* rabbet_model_output(const RabbetModel* model, size_t index, RabbetInfo* info) {
  return guarded(__func__, [&] { *RABBET_REQUIRED(info) = info_at(RABBET_REQUIRED(model)->outputs, index); });
}

RabbetStatus* rabbet_model_warm_up(const RabbetModel* model, RabbetTensor* const* inputs, size_t input_count) {
  return guarded(__func__, [&] { RABBET_REQUIRED(model)->function.warm_up(tensors_in(inputs, input_count)); });
}

RabbetStatus* rabbet_model_run(const RabbetModel* model, RabbetTensor* const* inputs, size_t input_count,
                               const RabbetStream* stream, RabbetTensor** outputs, size_t output_count) {
  return guarded(__func__, [&] {
    if (output_count != RABBET_REQUIRED(model)->outputs.size())
      throw Error(
          fmt::format("the model has {} outputs, but there is room for {}", model->outputs.size(), output_count));
    RABBET_REQUIRED(outputs);
    if (stream != nullptr && stream->stream->device() != model->device)
      throw Error(
          fmt::format("the model is on {}, but the stream on {}", model->device_name, stream->stream->device().name()));
    const detail::c_api::OnStream scope(stream);
    std::vector<std::unique_ptr<RabbetTensor>> results;  // so that a failure sets none
    for (Tensor& result : model->function.run(tensors_in(inputs, input_count)))
      results.push_back(std::make_unique<RabbetTensor>(RabbetTensor{std::move(result)}));
    for (size_t i = 0; i < output_count; ++i) outputs[i] = results[i].release();
  });
}

void rabbet_model_free(RabbetModel* model) { delete model; }
