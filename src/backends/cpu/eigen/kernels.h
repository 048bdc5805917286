#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cpu {

std::unique_ptr<Kernel> make_svd(const Group& group);
std::unique_ptr<Kernel> make_fft(const Group& group);

}  // namespace rabbet::detail::cpu
