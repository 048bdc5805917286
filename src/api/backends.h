// What this build can run on.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/module.h"
#include "plan/provider.h"

namespace rabbet::detail {

DeviceImpl& cpu_device();
/// 0 if CUDA cannot be used.
int gpu_count();
/// Throws, with the reason, if there is no such GPU.
DeviceImpl& gpu_device(int index);
/// Those that kernels can be compiled for. It warns of any other that the machine has.
std::vector<DeviceImpl*> usable_gpus();
/// Page-locked host memory, or null without a GPU.
Arena* pinned_arena();
std::shared_ptr<ModuleImpl> load_module(DeviceImpl& device, CodeKind kind, const std::string& code,
                                        const std::vector<std::string>& options);

const Providers& providers_for(DeviceKind kind);

}  // namespace rabbet::detail
