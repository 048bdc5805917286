#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rabbet/device.h"

namespace rabbet {

/// How the f32 parts of a compiled function run. Its arguments and results keep their types.
enum class Precision : std::uint8_t {
  f32,   ///< True f32.
  tf32,  ///< Convolutions and matrix products may round their operands to 10 bits of mantissa.
  f16,   ///< Activations and weights are stored in 16 bits; sums and statistics stay f32.
  bf16,
};

enum class Tune : std::uint8_t {
  off,    ///< Takes each library's first guess.
  quick,  ///< Times the likely candidates, for a bounded time.
  full,   ///< Times them all.
};

struct CompileOptions {
  Precision precision = Precision::f32;
  Tune tune = Tune::quick;
  /// Where to run; arguments are copied there. By default, where the arguments are.
  std::optional<Device> device;
  /// No step may use more scratch memory than this.
  std::size_t workspace_limit = SIZE_MAX;
  /// If not empty, steps that one of these providers can run, such as "cudnn", use no other. The names of
  /// Rabbet's own providers may change between releases.
  std::vector<std::string> providers;
  /// If false, only Rabbet's own kernels run: cuDNN, cuBLAS and oneDNN are never loaded.
  bool libraries = true;
  /// Under f16 and bf16, operations with these labels, such as ONNX node names, run and are stored in f32.
  std::vector<std::string> keep_f32;
  /// Called as tuning advances, from the thread that builds the plan.
  std::function<void(std::size_t done, std::size_t total)> on_progress;
};

}  // namespace rabbet
