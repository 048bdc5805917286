#include "session.h"

#include "terminal.h"

namespace rabbet::cli {
namespace {

CompileOptions placed_on(CompileOptions options, Device device) {
  options.device = device;
  return options;
}

}  // namespace

std::vector<Device> devices_named(const std::string& name) {
  if (name != "all") return {Device::parse(name)};
  std::vector<Device> devices = Device::all();
  if (devices.size() > 1) std::erase(devices, Device::cpu());
  return devices;
}

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name);
  return names;
}

Session::Session(Model loaded, const Settings& settings, Device where)
    : device(where), model(std::move(loaded)), function(compile(model, placed_on(settings.compile, device))) {}

std::vector<Tensor> Session::run(const std::vector<Tensor>& arguments) const {
  std::vector<Tensor> results = function.run(on_device(arguments));
  clear_progress();
  for (Tensor& result : results) result = result.to(Device::cpu());
  device.synchronize();
  return results;
}

std::vector<Tensor> Session::on_device(std::vector<Tensor> tensors) const {
  for (Tensor& tensor : tensors) tensor = tensor.to(device);
  return tensors;
}

std::vector<std::pair<std::string, TensorSpec>> Session::named_specs(const std::vector<Tensor>& arguments) const {
  std::vector<std::pair<std::string, TensorSpec>> specs;
  for (std::size_t i = 0; i < arguments.size(); ++i) specs.emplace_back(model.inputs()[i].name, arguments[i].spec());
  return specs;
}

}  // namespace rabbet::cli
