// The module, its errors, and devices with their streams.
#include <nanobind/stl/array.h>

#include "dlpack.h"
#include "rabbet/compile.h"

namespace rabbet::python {
namespace {

/// A message may quote a file's bytes, which need not be UTF-8.
template <class Exception>
nb::object bind_error(nb::module_& module, const std::string& name, nb::handle bases, const char* doc) {
  nb::object type = nb::steal(PyErr_NewExceptionWithDoc(("rabbet._core." + name).c_str(), doc, bases.ptr(), nullptr));
  module.attr(name.c_str()) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          const std::string what = error.what();
          const nb::object text = nb::steal(PyUnicode_DecodeUTF8(what.data(), std::ssize(what), "backslashreplace"));
          PyErr_SetObject(static_cast<PyObject*>(python_type), text.ptr());
        }
      },
      type.inc_ref().ptr());
  return type;
}

/// The scopes that this thread's `with` blocks have opened.
std::vector<std::shared_ptr<void>>& open_scopes() {
  thread_local std::vector<std::shared_ptr<void>> scopes;
  return scopes;
}

void leave_scope() {
  if (open_scopes().empty()) throw Error("a `with` block must end on the thread that began it");
  open_scopes().pop_back();
}

void synchronize(const Device& device) {
  const ReleasePoint release_point;
  const std::vector<Stream> others = adopted_streams(device);
  const Unlocked unlocked;
  device.synchronize();
  for (const Stream& stream : others) stream.synchronize();
}

void bind_records(nb::module_& module) {
  using Properties = DeviceProperties;
  nb::class_<Properties>(module, "DeviceProperties")
      .def_ro("model", &Properties::model)
      .def_ro("memory_bytes", &Properties::memory_bytes)
      .def_ro("processors", &Properties::processors)
      .def_ro("compute_capability", &Properties::compute_capability)
      .def_ro("warp_size", &Properties::warp_size)
      .def_ro("max_threads_per_block", &Properties::max_threads_per_block)
      .def_ro("max_threads_per_processor", &Properties::max_threads_per_processor)
      .def_ro("max_block", &Properties::max_block)
      .def_ro("max_grid", &Properties::max_grid)
      .def_ro("max_shared_bytes_per_block", &Properties::max_shared_bytes_per_block)
      .def_ro("l2_bytes", &Properties::l2_bytes)
      .def("__repr__", fields_of);
  nb::class_<MemoryStats>(module, "MemoryStats")
      .def_ro("in_use", &MemoryStats::in_use)
      .def_ro("reserved", &MemoryStats::reserved)
      .def_ro("peak", &MemoryStats::peak)
      .def_ro("largest_free_block", &MemoryStats::largest_free_block)
      .def_ro("limit", &MemoryStats::limit)
      .def("__repr__", fields_of);
  nb::class_<BackendStatus>(module, "BackendStatus")
      .def_ro("name", &BackendStatus::name)
      .def_ro("available", &BackendStatus::available)
      .def_ro("detail", &BackendStatus::detail)
      .def("__repr__", fields_of);
  module.def("backends", backends, WithoutGil(), "Loads every optional library and says how that went.");
}

void bind_device(nb::module_& module) {
  nb::class_<Device>(module, "Device", "The CPU or one GPU, named auto, cpu, cuda or cuda:N.")
      .def(
          "__init__", [](Device* self, const DeviceLike& name) { new (self) Device(to_device(name)); },
          "name"_a = "auto")
      .def_static("all", Device::all, WithoutGil(), "Every usable GPU, then the CPU.")
      .def_prop_ro("kind", [](const Device& self) { return self.kind() == DeviceKind::cpu ? "cpu" : "cuda"; })
      .def_prop_ro("index", &Device::index)
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("properties", &Device::properties)
      .def("synchronize", synchronize, "Waits for this thread's stream, and for torch's streams that Rabbet has used.")
      .def("memory", &Device::memory, WithoutGil())
      .def("set_memory_limit", &Device::set_memory_limit, "bytes"_a, WithoutGil())
      .def("trim_memory", &Device::trim_memory, WithoutGil())
      .def("reset_peak_memory", &Device::reset_peak_memory, WithoutGil())
      .def(
          "__eq__",
          [](const Device& self, nb::handle other) {
            if (nb::isinstance<nb::str>(other))
              return other.equal(nb::cast(self.name())) || (self.name() == "cuda:0" && other.equal(nb::str("cuda")));
            return nb::isinstance<Device>(other) && self == nb::cast<Device>(other);
          },
          nb::arg().none())
      .def("__hash__", [](const Device& self) { return nb::hash(nb::cast(self.name())); })
      .def("__reduce__",
           [](const Device& self) {
             return nb::typed<nb::tuple, nb::any, nb::ellipsis>(
                 nb::make_tuple(nb::type<Device>(), nb::make_tuple(self.name())));
           })
      .def("__str__", &Device::name)
      .def("__repr__", [](const Device& self) { return "Device('" + self.name() + "')"; });
}

void bind_streams(nb::module_& module) {
  nb::class_<Event>(module, "Event", "A point in a stream's work.")
      .def("done", &Event::done)
      .def("synchronize", &Event::synchronize, WithoutGil())
      .def("milliseconds_since", &Event::milliseconds_since, "start"_a, WithoutGil());
  nb::class_<Stream>(module, "Stream", "An ordered queue of work. `with stream:` makes it this thread's current one.")
      .def(
          "__init__", [](Stream* self, const DeviceLike& device) { new (self) Stream(to_device(device)); }, "device"_a)
      .def_static("current", converting(Stream::current), "device"_a)
      .def_static("wrap", converting(+[](std::uintptr_t handle, Device device) {
                    return Stream::wrap(reinterpret_cast<void*>(handle), device);  // NOLINT(performance-no-int-to-ptr)
                  }),
                  "cuda_stream"_a, "device"_a, "Uses a cudaStream_t, which must outlive the result.")
      .def_prop_ro("device", &Stream::device)
      .def_prop_ro("native", [](const Stream& self) { return reinterpret_cast<std::uintptr_t>(self.native()); })
      .def("synchronize", &Stream::synchronize, WithoutGil())
      .def("record", &Stream::record, WithoutGil())
      .def("wait", &Stream::wait, "event"_a, WithoutGil())
      .def(
          "__enter__",
          [](const Stream& self) {
            open_scopes().push_back(std::make_shared<StreamScope>(self));
            return &self;
          },
          nb::rv_policy::reference)
      .def(
          "__exit__", [](const Stream& /*self*/, const nb::args& /*error*/) { leave_scope(); },
          nb::sig("def __exit__(self, *args: object) -> None"));
}

void warn_in_python(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("rabbet._warnings").attr("warn")(nb::bytes(message.data(), message.size()));
}

/// Messages of Python's and torch's use this name, and "must be Tensor, not Tensor" helps nobody.
void qualify_type_name([[maybe_unused]] nb::handle type, [[maybe_unused]] const char* name) {
#ifndef Py_LIMITED_API  // there the name has its module already
  reinterpret_cast<PyTypeObject*>(type.ptr())->tp_name = name;
#endif
}

void bind_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // the library never prints
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(stop_releasing));
  const nb::object error = bind_error<Error>(module, "Error", PyExc_RuntimeError, "A failure that Rabbet reports.");
  bind_error<OutOfMemory>(module, "OutOfMemory", error, "An allocation failed. Smaller work still runs.");
  module.def("version", version);
  module.def(
      "enter_label", [](const std::string& label) { open_scopes().push_back(std::make_shared<LabelScope>(label)); },
      "label"_a);
  module.def("enter_finite_check", [] { open_scopes().push_back(std::make_shared<FiniteCheck>()); });
  module.def("leave_scope", leave_scope);
  bind_records(module);
  bind_device(module);
  bind_streams(module);
  bind_tensor(module);
  bind_operations(module);
  bind_functions(module);
  bind_collectives(module);
  qualify_type_name(nb::type<Tensor>(), "rabbet.Tensor");
  qualify_type_name(nb::type<Device>(), "rabbet.Device");
  qualify_type_name(nb::type<Stream>(), "rabbet.Stream");
  qualify_type_name(nb::type<Event>(), "rabbet.Event");
  set_warning_handler(warn_in_python);
}

}  // namespace
}  // namespace rabbet::python

NB_MODULE(_core, module) { rabbet::python::bind_module(module); }
