// The CPU back end.
#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cpu {

DeviceImpl& device();

const Provider& gemm_provider();
/// Only in a build that defines RABBET_WITH_ONEDNN.
const Provider& onednn_provider();
const Provider& fused_provider();
const Provider& eigen_provider();
const Provider& reference_provider();

}  // namespace rabbet::detail::cpu
