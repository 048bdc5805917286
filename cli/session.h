#pragma once

#include <string>
#include <utility>
#include <vector>

#include "commands.h"
#include "rabbet/onnx.h"

namespace rabbet::cli {

/// What --device names: one device, or for "all" every GPU, or the CPU if there is none.
/// Ask once the model is loaded: an engine file's GPU needs no compiler.
std::vector<Device> devices_named(const std::string& name);

std::vector<std::string> names_of(const std::vector<Port>& ports);

/// A model, compiled as the command line asks.
struct Session {
  Session(Model loaded, const Settings& settings, Device where);

  /// Runs on the device, and brings the results to the CPU.
  std::vector<Tensor> run(const std::vector<Tensor>& arguments) const;
  std::vector<Tensor> on_device(std::vector<Tensor> tensors) const;
  std::vector<std::pair<std::string, TensorSpec>> named_specs(const std::vector<Tensor>& arguments) const;

  Device device;
  Model model;
  Function function;
};

}  // namespace rabbet::cli
