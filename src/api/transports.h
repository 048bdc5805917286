#pragma once

#include "backends/collectives/collective.h"

namespace rabbet::detail {

/// Throws, with the reason, if this build has none for such a device.
const CollectiveProvider& collective_provider(DeviceKind kind);

}  // namespace rabbet::detail
