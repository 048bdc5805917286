#pragma once

#include "backends/cuda/runtime/device.h"
#include "plan/module.h"

namespace rabbet::detail::cuda {

/// A launch of one of the caller's kernels.
struct KernelCall final : Routine {
  std::shared_ptr<ModuleImpl> module;
  CUfunction function = nullptr;
  LaunchConfig config;
  std::vector<KernelParameter> parameters;
};

}  // namespace rabbet::detail::cuda
