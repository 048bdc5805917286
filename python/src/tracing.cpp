// What the torch.compile back end shares with the ONNX importer: sizes that a trace follows, and attention.
#include <nanobind/stl/variant.h>

#include <functional>

#include "api/attention.h"
#include "api/sizes.h"
#include "call.h"

namespace rabbet::python {
namespace {

using detail::Size;
/// A size that does not vary is a plain int in Python. Size comes first, or it would pass for an int, and be pinned.
using Extent = std::variant<Size, std::int64_t>;
using Extents = std::vector<Extent>;

Size as_size(const Extent& extent) {
  return std::visit([](const auto& value) { return Size(value); }, extent);
}

Extent as_extent(const Size& size) { return size.varies() ? Extent(size) : Extent(size.example()); }

template <class To, class From>
std::vector<To> each_as(const std::vector<From>& values, To (*convert)(const From&)) {
  std::vector<To> converted;
  converted.reserve(values.size());
  for (const From& value : values) converted.push_back(convert(value));
  return converted;
}

Size floored_quotient(const Size& a, const Size& b) {
  if (b == 0) throw Error("a size was divided by zero");
  return b > 0 ? a / b : -a / -b;
}

template <class F>
void define_arithmetic(nb::class_<Size>& type, const char* name, const char* reflected, F f) {
  type.def(name, [f](const Size& a, const Extent& b) { return as_extent(f(a, as_size(b))); });
  type.def(reflected, [f](const Size& a, std::int64_t b) { return as_extent(f(Size(b), a)); });
}

template <class F>
void define_comparison(nb::class_<Size>& type, const char* name, F f) {
  type.def(name, [f](const Size& a, const Extent& b) { return f(a, as_size(b)); });
}

void bind_size(nb::module_& module) {
  nb::class_<Size> type(module, "Size",
                        "An integer that a trace follows. Comparing it adds a guard, and int() pins it.");
  define_arithmetic(type, "__add__", "__radd__", std::plus());
  define_arithmetic(type, "__sub__", "__rsub__", std::minus());
  define_arithmetic(type, "__mul__", "__rmul__", std::multiplies());
  define_arithmetic(type, "__floordiv__", "__rfloordiv__", floored_quotient);
  define_comparison(type, "__lt__", std::less());
  define_comparison(type, "__le__", std::less_equal());
  define_comparison(type, "__gt__", std::greater());
  define_comparison(type, "__ge__", std::greater_equal());
  type.def("__eq__", [](const Size& a, const nb::object& b) {
    Extent other;
    return nb::try_cast(b, other, false) && a == as_size(other);
  });
  type.def("__neg__", [](const Size& self) { return -self; });
  type.def("__bool__", [](const Size& self) { return self != 0; });
  type.def("__index__", [](const Size& self) { return self.pinned(); });
}

}  // namespace

void bind_tracing(nb::module_& module) {
  bind_size(module);
  module.def("followed_shape", [](const Tensor& x) { return each_as(detail::followed_shape(x), as_extent); }, "x"_a);
  module.def(
      "reshape_to",
      [](const Tensor& x, const Extents& shape) { return detail::reshape_to(x, each_as(shape, as_size)); }, "x"_a,
      "shape"_a);
  module.def(
      "expand_to", [](const Tensor& x, const Extents& shape) { return detail::expand_to(x, each_as(shape, as_size)); },
      "x"_a, "shape"_a);
  module.def(
      "slice_between",
      [](const Tensor& x, std::int64_t axis, const Extent& start, const Extent& stop, std::int64_t step) {
        return detail::slice_between(x, axis, as_size(start), as_size(stop), step);
      },
      "x"_a, "axis"_a, "start"_a, "stop"_a, "step"_a = 1);
  module.def(
      "select_at",
      [](const Tensor& x, std::int64_t axis, const Extent& index) {
        return detail::select_at(x, axis, as_size(index));
      },
      "x"_a, "axis"_a, "index"_a);
  module.def("count_to", [](const Extent& count) { return detail::count_to(as_size(count)); }, "count"_a);
  module.def("tensor_of", [](const Extent& size) { return detail::tensor_of({as_size(size)}); }, "size"_a);
  module.def("biased_attention", converting(detail::biased_attention), "q"_a, "k"_a, "v"_a, "bias"_a.none(), "scale"_a);
}

}  // namespace rabbet::python
