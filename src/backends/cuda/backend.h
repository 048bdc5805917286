// The CUDA back end. Nothing is loaded until one of these needs it.
#pragma once

#include "plan/module.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

/// Throws, with the reason, if CUDA cannot be used.
std::string driver_version();
/// 0 if CUDA cannot be used.
int device_count();
/// Whether there is a driver that does not deny having one.
bool may_have_gpu();
DeviceImpl& device(int index);
/// Throws, with the reason and what to install, unless kernels can be compiled for it.
void check_compiler(const DeviceImpl& device);
Arena& pinned_arena();

std::shared_ptr<ModuleImpl> load_module(DeviceImpl& device, CodeKind kind, const std::string& code,
                                        const std::vector<std::string>& options);

const Provider& stem_provider();
const Provider& few_rows_provider();
const Provider& flash_decoding_provider();
const Provider& hopper_provider();
const Provider& ampere_provider();
const Provider& depthwise_provider();
const Provider& direct_provider();
const Provider& recurrence_provider();
const Provider& cudnn_provider();
const Provider& cublaslt_provider();
const Provider& cufft_provider();
const Provider& cusolver_provider();
const Provider& generated_provider();
const Provider& custom_provider();

}  // namespace rabbet::detail::cuda
