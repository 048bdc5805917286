#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cuda {

/// Writes packed weights as floats, ahead of a GEMM with many rows. Throws if the group is not such work.
std::unique_ptr<Kernel> load_unpack(const Group& group, DeviceImpl& device);

}  // namespace rabbet::detail::cuda
