#include "api/sizes.h"

#include <algorithm>

#include "api/trace.h"
#include "rabbet/creation.h"

namespace rabbet::detail {

Sizes followed_shape(const Tensor& x) {
  const TensorImpl& impl = header_of(x);
  return impl.sizes ? *impl.sizes : as_sizes(impl.shape);
}

Size followed_dim(const Tensor& x, int64_t axis) {
  const TensorImpl& impl = header_of(x);
  axis = normalize_axis("dim", axis, impl.shape.size());
  return impl.sizes ? (*impl.sizes)[axis] : impl.shape[axis];
}

bool broadcasts_to(const Tensor& x, const Tensor& target) {
  const Sizes from = followed_shape(x);
  const Sizes to = followed_shape(target);
  const auto fits = [](const Size& size, const Size& wanted) { return size.is(1) || size == wanted || size == 1; };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

TensorSpec example_spec(const Tensor& x) { return header_of(x).spec(); }

Tensor count_to(const Size& count) {
  if (!count.varies()) return arange(0, count.example());
  return Trace::current()->record(Iota{count.example()}, {}, {{count}});
}

Tensor tensor_of(const Sizes& values, const Shape& shape) {
  const Tensor example = from_host(examples_of(values), shape);
  return any_varies(values) ? Trace::current()->standing_for(example, values) : example;
}

bool holds_lengths(const Tensor& x) {
  const Sizes* values = Trace::current() != nullptr ? Trace::current()->values_of(x) : nullptr;
  return values != nullptr && any_varies(*values);
}

Sizes sizes_in(const Tensor& x) {
  const Sizes* values = Trace::current() != nullptr ? Trace::current()->values_of(x) : nullptr;
  if (values == nullptr) return as_sizes(x.to_vector<int64_t>());
  return values->size() == 1 ? Sizes(x.size(), values->front()) : *values;
}

bool assume(const Tensor& condition) { return Trace::current() != nullptr && Trace::current()->assume(condition); }

}  // namespace rabbet::detail
