#pragma once

#include "graph/group.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

Work work_of(const Group& group);

}  // namespace rabbet::detail
