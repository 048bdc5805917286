#pragma once

#include <vector>

#include "rabbet/tensor.h"

namespace rabbet::test {

using Tensors = std::vector<Tensor>;

/// ||got - want|| / ||want||. Infinite if the shapes differ.
double relative_error(const Tensor& got, const Tensor& want);

}  // namespace rabbet::test
