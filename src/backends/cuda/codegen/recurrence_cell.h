#pragma once

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// Declares the parameter `p.recurrence`, and `cell`, a lambda from an array of the cell's inputs to one of its states.
void write_recurrence(Writer& writer, const Group& group);

}  // namespace rabbet::detail::cuda
