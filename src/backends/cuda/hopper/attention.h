// Sets up the kernel of device/attention.cuh.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/codegen/program.h"

namespace rabbet::detail::cuda::hopper {

Fit attention_fit(const Group& group);
/// The likeliest to be fastest first.
std::vector<std::string> attention_candidates(const Group& group, int processors);
Program attention_program(const Group& group, int processors, const std::string& candidate);

}  // namespace rabbet::detail::cuda::hopper
