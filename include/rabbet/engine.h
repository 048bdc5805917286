// Engine files: a model with its options and its tuned kernels. `load_onnx` reads them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rabbet/io.h"
#include "rabbet/options.h"
#include "rabbet/tensor.h"

namespace rabbet {

/// What an engine file was built with.
struct EngineInfo {
  std::string release;                     ///< Rabbet's version.
  std::string device;                      ///< Its model, such as "NVIDIA H200".
  CompileOptions options;                  ///< Without a device.
  std::vector<std::vector<Shape>> shapes;  ///< Of each example's arguments.
};

/// Tunes the model in an ONNX or engine file for calls like the `examples`, and runs each once. It replaces `out` in
/// one step, so a failure leaves the old file whole. Without a device in the options, it takes the best.
void build_engine(const std::string& model, const std::string& out, const std::vector<std::vector<Tensor>>& examples,
                  CompileOptions options = {}, const ReadLimits& limits = {});

/// Reads only the header. Nothing for a file of another kind.
std::optional<EngineInfo> inspect_engine(const std::string& path);

/// Writes the model as it was given, with any external data, into an empty folder. Returns the ONNX file's path.
std::string unpack_engine(const std::string& path, const std::string& folder);

}  // namespace rabbet
