#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cuda {

/// Any recurrence, as a GEMM of this provider's and a kernel of cells for each step.
std::unique_ptr<Kernel> build_stepwise(const Group& group, DeviceImpl& device, const Provider& gemms);

}  // namespace rabbet::detail::cuda
