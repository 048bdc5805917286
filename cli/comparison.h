#pragma once

#include <string_view>

#include "commands.h"

namespace rabbet::cli {

/// The relative L2 error. Throws, in a message that starts with `name`, if the tensors differ by more than the
/// tolerance.
double compare(const Tensor& result, const Tensor& reference, std::string_view name, Precision precision,
               const CheckFlags& flags);

}  // namespace rabbet::cli
