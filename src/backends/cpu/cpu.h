// The CPU back end.
#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cpu {

DeviceImpl& device();

const Provider& reference_provider();

}  // namespace rabbet::detail::cpu
