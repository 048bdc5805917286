// Tensors, and the ways to make, read and store them.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "dlpack.h"
#include "rabbet/creation.h"
#include "rabbet/image.h"
#include "rabbet/linalg.h"
#include "rabbet/reductions.h"
#include "rabbet/views.h"

namespace rabbet::python {
namespace {

RABBET_NAMED_OBJECT(Index, "rabbet._arrays.Index", is_anything);
RABBET_NAMED_OBJECT(NumPyArray, "rabbet._arrays.NumPyArray", is_anything);
using Sizes = nb::typed<nb::tuple, int, nb::ellipsis>;
using Binary = Tensor (*)(Operand, Operand, const Tensor&);

bool is_one_integer(const Tensor& tensor) {
  return tensor.rank() == 0 && !is_floating(tensor.dtype()) && tensor.dtype() != DType::boolean;
}

bool is_position(nb::handle part) {
  if (nb::isinstance<Tensor>(part)) return is_one_integer(nb::cast<const Tensor&>(part));
  return PyIndex_Check(part.ptr()) != 0 && PySequence_Check(part.ptr()) == 0 && !PyBool_Check(part.ptr());
}

/// NumPy's basic indexing.
Tensor indexed(Tensor view, nb::handle index) {
  const nb::tuple parts = nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  std::int64_t unnamed = view.rank();
  int ellipses = 0;
  for (const nb::handle part : parts) {
    ellipses += part.is(Py_Ellipsis) ? 1 : 0;
    unnamed -= part.is(Py_Ellipsis) || part.is_none() ? 0 : 1;
  }
  if (ellipses > 1) throw nb::index_error("an index may hold only one ellipsis");
  if (unnamed < 0) throw nb::index_error(("too many indices for " + to_string(view.spec())).c_str());

  std::int64_t axis = 0;
  for (const nb::handle part : parts) {
    if (part.is(Py_Ellipsis)) {
      axis += unnamed;
    } else if (part.is_none()) {
      view = unsqueeze(view, axis++);
    } else if (PySlice_Check(part.ptr())) {
      Py_ssize_t start = 0;
      Py_ssize_t stop = 0;
      Py_ssize_t step = 0;
      if (PySlice_Unpack(part.ptr(), &start, &stop, &step) != 0) throw nb::python_error();
      if (start != 0 || stop != PY_SSIZE_T_MAX || step != 1) view = slice(view, axis, start, stop, step);
      ++axis;
    } else if (is_position(part)) {
      const std::int64_t position = to_integers(nb::int_(part))[0];
      try {  // reading the size first would pin it
        view = select(view, axis, position);
      } catch (const Error&) {
        const std::int64_t size = view.dim(axis);
        if (position >= -size && position < size) throw;
        throw nb::index_error(("index " + std::to_string(position) + " is outside " + std::to_string(size)).c_str());
      }
    } else {
      throw nb::index_error(("cannot index with a " + class_of(part) + ": use take, gather or where").c_str());
    }
  }
  return view;
}

void assign(const Tensor& self, const Index& index, const OperandLike& value) {
  Call call;
  const Tensor target = indexed(self, index);
  const bool is_list = PySequence_Check(value.ptr()) != 0 && !nb::hasattr(value, "__dlpack__");
  HeldOperand source(call,
                     is_list ? nb::cast(wrap_numpy(helper("fit_to_copy")(value, self.dtype()))) : nb::borrow(value));
  const Unlocked unlocked;
  if (source.tensor.defined()) {
    while (source.tensor.rank() > target.rank() && source.tensor.dim(0) == 1) source.tensor = squeeze(source.tensor, 0);
    target.copy_from(broadcast_to(source.tensor, target.shape()));
  } else {
    target.fill(source.number);
  }
}

/// `may_write` is false for an array that only Rabbet's own code sees.
NumPyArray as_numpy(const Tensor& self, bool may_write) {
  const ReleasePoint release_point;
  Tensor host = self;
  const void* address = nullptr;
  {
    const Unlocked unlocked;
    if (is_tracing()) {  // only a constant has values here, and `to` would leave it where it is
      std::vector<std::byte> bytes(self.size() * size_of(self.dtype()));
      self.to_bytes(bytes);
      host = from_bytes(bytes, self.shape(), self.dtype());
    }
    host = host.to(Device::cpu());
    may_write &= !is_tracing() && !host.is_read_only();
    address = may_write ? host.shared_data() : host.data();
  }
  return nb::borrow<NumPyArray>(helper("view")(host, reinterpret_cast<std::uintptr_t>(address), !may_write));
}

NumPyArray to_numpy(const Tensor& self) { return as_numpy(self, true); }

nb::any item(const Tensor& self) {
  const auto read = [&]<class T>(T value) {
    {
      const Unlocked unlocked;
      value = self.item<T>();
    }
    return nb::borrow<nb::any>(nb::cast(value));
  };
  if (self.dtype() == DType::boolean) return read(false);
  if (self.dtype() == DType::u64) return read(std::uint64_t{});
  return is_floating(self.dtype()) ? read(0.0) : read(std::int64_t{});
}

nb::any to_list(const Tensor& self) {
  const Tensor values = [&] {
    const Unlocked unlocked;
    return is_floating(self.dtype()) && size_of(self.dtype()) < 4 ? cast(self, DType::f32) : self;
  }();
  return nb::borrow<nb::any>(as_numpy(values, false).attr("tolist")());
}

nb::int_ to_index(const Tensor& self) {
  if (!is_one_integer(self))
    throw nb::type_error(("an index must be an integer with no axes, but this is " + to_string(self.spec())).c_str());
  return nb::int_(item(self));
}

nb::str formatted(const Tensor& self, const nb::str& format) {
  if (nb::len(format) == 0) return nb::str(nb::cast(self));
  if (self.rank() != 0)
    throw nb::type_error(("a format needs a tensor with no axes, but this is " + to_string(self.spec())).c_str());
  return nb::str(item(self).attr("__format__")(format));
}

Tensor with_axes_reversed(const Tensor& self) {
  Axes order;
  for (std::int64_t axis = self.rank() - 1; axis >= 0; --axis) order.push_back(axis);
  return permute(self, order);
}

Tensor range_of(const NumberLike& start, const NumberLike& stop, const NumberLike& step, const DTypeLike& dtype,
                const DeviceLike& device) {
  if (stop.is_none()) return converting(arange)(nb::borrow<NumberLike>(nb::int_(0)), start, step, dtype, device);
  return converting(arange)(start, stop, step, dtype, device);
}

Tensor copy_of(const ArrayLike& given, const DTypeLike& dtype, const DeviceLike& device) {
  Call call;
  const nb::object data = nb::isinstance<Tensor>(given) ? nb::borrow(given) : helper("fit_to_copy")(given, dtype);
  // A traced `clone` would read the caller's memory later, so NumPy copies it now.
  const bool copies_now = is_tracing() && !nb::isinstance<Tensor>(data);
  const Tensor source = copies_now ? wrap_numpy(helper("snapshot")(data)) : call.take(data);
  const DType type = dtype.is_none() ? source.dtype() : to_dtype(dtype);
  const Device place = device.is_none() ? source.device() : to_device(device);
  const Unlocked unlocked;
  if (is_tracing()) return cast(clone(source), type);
  Tensor result = empty(source.shape(), type, place);
  result.copy_from(source);
  return result;
}

void bind_operators(nb::class_<Tensor>& tensor) {
  const auto bind = [&](const std::string& name, Binary function, bool reflected, bool in_place) {
    const auto method = [=](const Tensor& self, const OperandLike& other) {
      Call call;
      const HeldOperand operand(call, other);
      const Unlocked unlocked;
      return reflected ? function(operand, self, {}) : function(self, operand, in_place ? self : Tensor());
    };
    if (in_place) {
      // The same object, so that `weights[name] -= step` leaves the container as it was.
      const auto update = [=](const Tensor& self, const OperandLike& other) {
        method(self, other);
        return &self;
      };
      tensor.def(name.c_str(), update, nb::is_operator(), nb::rv_policy::none);
    } else if (name == "__eq__" || name == "__ne__") {
      const std::string signature = "def " + name + "(self, other: object, /) -> typing.Any";
      tensor.def(name.c_str(), method, nb::is_operator(), nb::sig(signature.c_str()));
    } else {
      tensor.def(name.c_str(), method, nb::is_operator(), nb::rv_policy::move);
    }
  };
  using Table = std::initializer_list<std::pair<std::string, Binary>>;
  for (const auto& [name, function] : Table{{"add", add},
                                            {"sub", subtract},
                                            {"mul", multiply},
                                            {"truediv", divide},
                                            {"floordiv", floor_divide},
                                            {"mod", remainder},
                                            {"pow", pow},
                                            {"and", bitwise_and},
                                            {"or", bitwise_or},
                                            {"xor", bitwise_xor},
                                            {"lshift", left_shift},
                                            {"rshift", right_shift}}) {
    bind("__" + name + "__", function, false, false);
    bind("__r" + name + "__", function, true, false);
    bind("__i" + name + "__", function, false, true);
  }
  for (const auto& [name, function] : Table{
           {"eq", equal}, {"ne", not_equal}, {"lt", less}, {"le", less_equal}, {"gt", greater}, {"ge", greater_equal}})
    bind("__" + name + "__", function, false, false);
  tensor.def("__matmul__", converting(matmul))
      .def("__rmatmul__", converting(+[](const Tensor& self, const Tensor& other) { return matmul(other, self); }))
      .def("__neg__", converting(+[](const Tensor& self) { return negative(self); }))
      .def("__abs__", converting(+[](const Tensor& self) { return abs(self); }))
      .def("__invert__", converting(+[](const Tensor& self) { return bitwise_not(self); }));
}

void bind_class(nb::module_& module) {
  nb::class_<Tensor> tensor(module, "Tensor", "A strided view of memory on a device, or a value that is being traced.");
  tensor.def_prop_ro("shape", [](const Tensor& self) { return Sizes(to_tuple(self.shape())); })
      .def_prop_ro(
          "strides", [](const Tensor& self) { return Sizes(to_tuple(self.strides())); }, "In elements.")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("ndim", &Tensor::rank)
      .def_prop_ro("size", &Tensor::size)
      .def_prop_ro("T", converting(with_axes_reversed), "A view with the axes in reverse order.")
      .def("is_contiguous", &Tensor::is_contiguous)
      .def("is_read_only", &Tensor::is_read_only)
      .def("to", converting(+[](const Tensor& self, Device device) { return self.to(device); }), "device"_a,
           "This tensor if it is on the device already, else a copy there.")
      .def("numpy", to_numpy, "Shares a CPU tensor's memory, and downloads a GPU's.")
      .def("item", item)
      .def("tolist", to_list)
      .def(
          "__getitem__", [](const Tensor& self, const Index& index) { return indexed(self, index); }, nb::arg().none())
      .def("__setitem__", assign, nb::arg().none(), nb::arg())
      .def("__len__",
           [](const Tensor& self) {
             if (self.rank() == 0) throw nb::type_error("a tensor with no axes has no length");
             return self.dim(0);
           })
      .def(
          "__iter__", [](nb::handle self) { return helper("rows")(self); },
          nb::sig("def __iter__(self) -> collections.abc.Iterator[Tensor]"))
      .def("__contains__",
           converting(+[](const Tensor& self, Operand value) { return any(equal(self, value)).item<bool>(); }))
      .def("__bool__", &Tensor::item<bool>, WithoutGil())
      .def("__float__", &Tensor::item<double>, WithoutGil())
      .def("__int__", [](const Tensor& self) { return nb::int_(item(self)); })
      .def("__index__", to_index)
      .def("__format__", formatted)
      .def("__repr__", converting(+[](const Tensor& self) { return to_string(self); }))
      .def(
          "__array__",
          [](nb::handle self, const nb::any& dtype, std::optional<bool> copy) {
            return nb::borrow<NumPyArray>(helper("as_array")(self, dtype, copy));
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def(
          "__array_ufunc__",
          [](nb::handle /*self*/, const nb::args& arguments, const nb::kwargs& named) {
            return helper("apply_ufunc")(*arguments, **named);
          },
          nb::sig("def __array_ufunc__(self, *args: typing.Any, **kwargs: typing.Any) -> typing.Any"))
      .def("__dlpack_device__", dlpack_device)
      .def("__dlpack__", export_dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none());
  bind_operators(tensor);
}

void bind_creation(nb::module_& module) {
  const auto dtype = "dtype"_a = "f32";
  const auto device = "device"_a = "cpu";
  module.def("tensor", copy_of, "data"_a, "dtype"_a = nb::none(), "device"_a = nb::none(),
             "A copy of an array, a list or a number. It keeps the data's dtype and device unless others are given.");
  module.def("from_dlpack", converting(+[](const Tensor& array) { return array; }), "array"_a,
             "A tensor over another library's memory.");
  for (const auto& [name, function] : {std::pair{"empty", &empty}, {"zeros", &zeros}, {"ones", &ones}})
    module.def(name, converting(function), "shape"_a, dtype, device);
  for (const auto& [name, function] : {std::pair{"uniform", &uniform}, {"normal", &normal}})
    module.def(name, converting(function), "shape"_a, "seed"_a, dtype, device);
  module.def("empty_pinned", converting(empty_pinned), "shape"_a, dtype);
  module.def("full", converting(full), "shape"_a, "value"_a, dtype, device);
  module.def("arange", range_of, "start"_a, "stop"_a = nb::none(), "step"_a = 1, "dtype"_a = "i64", device);
}

/// For onnxruntime's interface, which passes bare addresses and names no stream.
void bind_addresses(nb::module_& module) {
  const auto wrap_address = [](std::uintptr_t address, const IntegersLike& shape, DType dtype, const DeviceLike& device,
                               nb::handle owner, bool read_only) {
    void* data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    return wrap(data, to_integers(shape), dtype, to_device(device),
                {{}, owner.is_none() ? nullptr : deferred_owner(owner), read_only});
  };
  module.def("wrap_address", wrap_address, "address"_a, "shape"_a, "dtype"_a, "device"_a, "owner"_a = nb::none(),
             "read_only"_a = false);
  module.def("address_of",
             converting(+[](const Tensor& x) { return reinterpret_cast<std::uintptr_t>(x.shared_data()); }));
  module.def("wait_for_all_streams", wait_for_all_streams, WithoutGil());
}

Tensor preprocess(const Tensor& image, std::int64_t height, std::int64_t width, double crop, bool stretch,
                  const std::string& mode, const std::string& colors, bool channels_last, double white,
                  const std::vector<double>& mean, const std::vector<double>& deviation) {
  return preprocess_image(
      image, {height, width, crop, stretch, choice<Interpolation>("mode", mode, {"nearest", "linear", "cubic"}),
              choice<Colors>("colors", colors, {"rgb", "bgr", "gray"}), channels_last, white, mean, deviation});
}

void bind_limits(nb::module_& module) {
  const ReadLimits usual;
  using std::size_t;
  nb::class_<ReadLimits>(module, "ReadLimits", "A file past one of these is refused before memory is spent on it.")
      .def(nb::init<size_t, size_t, size_t, size_t, size_t, size_t>(), nb::kw_only(),
           "max_tensor_bytes"_a = usual.max_tensor_bytes, "max_image_pixels"_a = usual.max_image_pixels,
           "max_nodes"_a = usual.max_nodes, "max_nesting"_a = usual.max_nesting, "max_rank"_a = usual.max_rank,
           "max_loop_trips"_a = usual.max_loop_trips)
      .def_ro("max_tensor_bytes", &ReadLimits::max_tensor_bytes)
      .def_ro("max_image_pixels", &ReadLimits::max_image_pixels)
      .def_ro("max_nodes", &ReadLimits::max_nodes)
      .def_ro("max_nesting", &ReadLimits::max_nesting)
      .def_ro("max_rank", &ReadLimits::max_rank)
      .def_ro("max_loop_trips", &ReadLimits::max_loop_trips)
      .def("__repr__", fields_of);
}

void bind_files(nb::module_& module) {
  const auto limits = "limits"_a = ReadLimits{};
  module.def("load_npy",
             converting(+[](const Path& path, const ReadLimits& most) { return load_npy(path.text, most); }), "path"_a,
             nb::kw_only(), limits);
  module.def("save_npy", converting(+[](const Path& path, const Tensor& tensor) { save_npy(path.text, tensor); }),
             "path"_a, "tensor"_a);
  module.def("load_safetensors",
             converting(+[](const Path& path, const ReadLimits& most) { return load_safetensors(path.text, most); }),
             "path"_a, nb::kw_only(), limits, "The tensors are read-only copies.");
  module.def(
      "save_safetensors",
      [](const PathLike& path, const std::map<std::string, ArrayLike>& arrays) {
        Call call;
        const std::string file = to_path(path);
        std::map<std::string, Tensor> tensors;
        for (const auto& [name, array] : arrays) tensors[name] = call.take(array);
        const Unlocked unlocked;
        save_safetensors(file, tensors);
      },
      "path"_a, "tensors"_a);
  module.def("load_image",
             converting(+[](const Path& path, const ReadLimits& most) { return load_image(path.text, most); }),
             "path"_a, nb::kw_only(), limits, "A JPEG or PNG as upright RGB: u8 [height, width, 3].");
  module.def(
      "decode_image",
      [](const nb::bytes& contents, const ReadLimits& most) {
        const std::span bytes(static_cast<const std::byte*>(contents.data()), contents.size());
        const Unlocked unlocked;
        return decode_image(bytes, most);
      },
      "contents"_a, nb::kw_only(), limits);
  const PreprocessOptions usual;
  module.def("preprocess_image", converting(preprocess), "image"_a, nb::kw_only(), "height"_a = usual.height,
             "width"_a = usual.width, "crop"_a = usual.crop, "stretch"_a = false, "mode"_a = "linear",
             "colors"_a = "rgb", "channels_last"_a = false, "white"_a = usual.white, "mean"_a = nb::tuple(),
             "deviation"_a = nb::tuple(), "Resizes, crops and normalises. The defaults are ImageNet's.");
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  dtypes.value("boolean", DType::boolean);
  for (int i = static_cast<int>(DType::i8); i <= static_cast<int>(DType::f8e5m2); ++i)
    dtypes.value(to_string(static_cast<DType>(i)).c_str(), static_cast<DType>(i));
  dtypes
      .def(
          "__eq__", [](nb::handle self, nb::handle other) { return nb::bool_(helper("is_dtype")(self, other)); },
          nb::arg().none())
      .def_prop_ro(
          "dtype", [](nb::handle self) { return nb::borrow<nb::any>(helper("numpy_dtype")(self)); },
          "NumPy's, which looks for this name.");
  nb::class_<TensorSpec>(module, "TensorSpec", "A tensor without its data.")
      .def(
          "__init__",
          [](TensorSpec* self, const IntegersLike& shape, const DTypeLike& dtype) {
            new (self) TensorSpec{to_integers(shape), to_dtype(dtype)};
          },
          "shape"_a, "dtype"_a = "f32")
      .def_prop_ro("shape", [](const TensorSpec& self) { return Sizes(to_tuple(self.shape)); })
      .def_ro("dtype", &TensorSpec::dtype)
      .def("__repr__", [](const TensorSpec& self) { return to_string(self); });
  bind_class(module);
  bind_creation(module);
  bind_addresses(module);
  bind_limits(module);
  bind_files(module);
}

}  // namespace rabbet::python
