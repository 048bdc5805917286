// Operations along axes. Floats narrower than f32 accumulate in it.
#pragma once

#include <cstdint>

#include "rabbet/tensor.h"

namespace rabbet {

struct ReduceOptions {
  bool keep_dims = false;  ///< Keeps the reduced axes, with size 1.
};

// No axes means all of them. Sums and products of bool and integers are 64 bits wide.
Tensor sum(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor prod(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
/// f64 for integers.
Tensor mean(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
/// NaN if any value is. An empty axis is an error.
Tensor min(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor max(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
/// The first position of the extreme (or of a NaN), counted row-major over the reduced axes, as i64.
Tensor argmin(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor argmax(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor any(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});
Tensor all(const Tensor& x, const Axes& axes = {}, const ReduceOptions& options = {});

struct VarianceOptions {
  bool keep_dims = false;
  double correction = 0;  ///< The divisor is the count minus this: 1 gives the sample variance.
};

Tensor variance(const Tensor& x, const Axes& axes = {}, const VarianceOptions& options = {});

/// One bool, reduced on the device in one pass.
Tensor has_nan(const Tensor& x);
Tensor has_inf(const Tensor& x);

Tensor cumsum(const Tensor& x, std::int64_t axis = -1);

struct SortOptions {
  std::int64_t axis = -1;
  bool descending = false;
};

/// Stable. NaN counts as the largest value.
Tensor sort(const Tensor& x, const SortOptions& options = {});
Tensor argsort(const Tensor& x, const SortOptions& options = {});

struct TopKOptions {
  std::int64_t axis = -1;
  bool largest = true;
};

struct TopK {
  Tensor values;
  Tensor indices;
};

/// The first k in sorted order. Of equal values the earlier comes first.
TopK top_k(const Tensor& x, std::int64_t k, const TopKOptions& options = {});

}  // namespace rabbet
