#include "call.h"

#include <unistd.h>

#include <cstring>
#include <mutex>

#include "dlpack.h"
#include "rabbet/creation.h"

namespace rabbet::python {
namespace {

struct Dropped {
  std::mutex mutex;
  std::vector<std::pair<void*, void (*)(void*)>> resources;
  bool scheduled = false;
  bool stopped = false;
};

/// Never destroyed: the engine's threads may outlive the statics.
Dropped& dropped() {
  static auto* const instance = new Dropped;
  return *instance;
}

thread_local int release_points = 0;

int release_dropped(void* is_scheduled) {
  std::unique_lock lock(dropped().mutex);
  if (is_scheduled != nullptr) dropped().scheduled = false;
  while (!dropped().resources.empty()) {
    const auto [resource, release] = dropped().resources.back();
    dropped().resources.pop_back();
    lock.unlock();
    release(resource);
    lock.lock();
  }
  return 0;
}

/// Kept for good, like the module.
nb::handle numpy_type(const char* name) { return nb::object(nb::module_::import_("numpy").attr(name)).release(); }

bool is_ndarray(nb::handle object) {
  static PyObject* type = nullptr;  // guarded by the GIL, since a static's own guard would deadlock against it
  if (type == nullptr) type = numpy_type("ndarray").ptr();
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type)) != 0;
}

bool is_numpy_scalar(nb::handle object) {
  static PyObject* type = nullptr;
  if (type == nullptr) type = numpy_type("generic").ptr();
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type)) != 0;
}

/// None for another byte order, for unaligned data, and for what is no plain number.
std::optional<DType> dtype_of_format(std::string_view format, Py_ssize_t bytes) {
  if (format.size() != 1) return {};
  const auto is_among = [&](std::string_view codes) { return codes.find(format[0]) != std::string_view::npos; };
  const auto bits = static_cast<std::uint8_t>(8 * bytes);
  if (is_among("?")) return DType::boolean;
  if (is_among("bhilq")) return dtype_of_code({TypeCode::signed_integer, bits});
  if (is_among("BHILQ")) return dtype_of_code({TypeCode::unsigned_integer, bits});
  if (is_among("efd")) return dtype_of_code({TypeCode::real, bits});
  return {};
}

/// No tensor if the engine cannot read the array in place.
Tensor wrap_in_place(nb::handle array, bool read_only, std::optional<DType> reinterpreted = {}) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return {};
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  const std::optional<DType> dtype = dtype_of_format(view.format, view.itemsize);
  if (!dtype || reinterpret_cast<std::uintptr_t>(view.buf) % view.itemsize != 0) return {};
  Strides strides(view.strides, view.strides + view.ndim);
  for (std::int64_t& stride : strides) {
    if (stride % view.itemsize != 0) return {};
    stride /= view.itemsize;
  }
  return wrap(view.buf, Shape(view.shape, view.shape + view.ndim), reinterpreted.value_or(*dtype), Device::cpu(),
              {std::move(strides), deferred_owner(array), read_only || view.readonly != 0});
}

[[noreturn]] void refuse_capture(nb::handle array) {
  throw Error("compile: the function captured a " + class_of(array) +
              ", whose later changes it would miss: pass it as an argument, or copy it with rabbet.tensor");
}

/// torch may keep a tensor's sign in a flag, which DLPack drops.
bool is_lazily_negated(nb::handle array) {
  static PyObject* const name = PyUnicode_InternFromString("is_neg");
  const nb::object is_neg = nb::getattr(array.type(), name, nb::none());
  return !is_neg.is_none() && is_neg(array).is(Py_True);
}

std::int64_t to_integer(nb::handle integer) {
  const std::int64_t value = PyLong_AsLongLong(integer.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

}  // namespace

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {  // an ending interpreter unwinds its daemon threads, which would abort the process here
    while (true) pause();
  }
}

std::shared_ptr<void> deferred_owner(void* resource, void (*release)(void*)) {
  return {resource, [release](void* unused) {
            const std::scoped_lock lock(dropped().mutex);
            if (dropped().stopped) return;
            dropped().resources.emplace_back(unused, release);
            if (release_points == 0 && !dropped().scheduled)
              dropped().scheduled = Py_AddPendingCall(release_dropped, &dropped()) == 0;
          }};
}

std::shared_ptr<void> deferred_owner(nb::handle object) {
  return deferred_owner(object.inc_ref().ptr(), [](void* held) { Py_DECREF(static_cast<PyObject*>(held)); });
}

ReleasePoint::ReleasePoint() { ++release_points; }

ReleasePoint::~ReleasePoint() {
  release_dropped(nullptr);
  --release_points;
}

void stop_releasing() {
  release_dropped(nullptr);
  const std::scoped_lock lock(dropped().mutex);
  dropped().stopped = true;
}

Tensor Call::take(nb::handle array) {
  if (array.is_none()) return {};
  if (nb::isinstance<Tensor>(array)) return nb::cast<const Tensor&>(array);
  if (is_ndarray(array)) {
    if (is_tracing()) refuse_capture(array);
    return wrap_numpy(array);
  }
  Tensor imported = import_dlpack(array, *this);
  if (!imported.defined()) return wrap_numpy(array);
  if (is_tracing()) refuse_capture(array);
  if (is_lazily_negated(array)) throw Error("this torch tensor is negated lazily: pass its resolve_neg()");
  return imported;
}

Tensors Call::take_all(nb::handle arrays) {
  Tensors tensors;
  tensors.reserve(nb::len_hint(arrays));
  for (const nb::handle array : arrays) {
    if (array.is_none()) throw nb::type_error("expected an array, but got None");
    tensors.push_back(take(array));
  }
  return tensors;
}

void Call::run_on(const Stream& stream) {
  if (std::exchange(stream_, &stream) != &stream) scopes_.emplace_front(stream);
}

bool& is_tracing() {
  thread_local bool tracing = false;
  return tracing;
}

nb::object helper(const char* name) { return nb::module_::import_("rabbet._arrays").attr(name); }

std::string class_of(nb::handle object) { return nb::str(helper("class_of")(object)).c_str(); }

Tensor wrap_numpy(nb::handle data) {
  if (is_ndarray(data)) {
    if (Tensor shared = wrap_in_place(data, false); shared.defined()) return shared;
  }
  // Read-only, so that a write which would miss the caller's data is an error.
  const nb::object copy = helper("native_copy")(data);
  return wrap_in_place(copy[0], true, nb::cast<DType>(copy[1]));
}

Scalar to_scalar(nb::handle number) {
  if (PyBool_Check(number.ptr())) return number.is(Py_True);
  if (PyFloat_Check(number.ptr())) return PyFloat_AsDouble(number.ptr());
  if (PyLong_Check(number.ptr())) {
    if (std::int64_t value = 0; nb::try_cast(number, value)) return value;
    if (std::uint64_t value = 0; nb::try_cast(number, value)) return value;
    throw Error(std::string(nb::repr(number).c_str()) + " does not fit 64 bits: give it as a float");
  }
  if (is_numpy_scalar(number)) {
    if (const nb::object item = number.attr("item")(); !is_numpy_scalar(item)) return to_scalar(item);
  }
  throw nb::type_error(("expected a real number, but got a " + class_of(number)).c_str());
}

Integers to_integers(nb::handle integers) {
  if (integers.is_none()) return {};
  if (PySequence_Check(integers.ptr()) == 0) return {to_integer(integers)};
  Integers values;
  for (const nb::handle integer : integers) values.push_back(to_integer(integer));
  return values;
}

DType to_dtype(nb::handle dtype) {
  return nb::cast<DType>(nb::isinstance<DType>(dtype) ? nb::borrow(dtype) : helper("as_dtype")(dtype));
}

Device to_device(nb::handle device) {
  return nb::isinstance<Device>(device) ? nb::cast<Device>(device) : Device::parse(nb::str(device).c_str());
}

std::string to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&encoded)) == 0) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

nb::tuple to_tuple(const Integers& integers) { return nb::tuple(nb::cast(integers)); }

int position_of(const char* option, const std::string& name, std::initializer_list<const char*> names) {
  std::string known;
  for (int position = 0; const char* candidate : names) {
    if (name == candidate) return position;
    known += (position++ == 0 ? "" : ", ") + std::string(candidate);
  }
  throw Error("unknown " + std::string(option) + " '" + name + "': expected one of " + known);
}

bool may_be_operand(nb::handle object) { return !object.is_none() && !nb::isinstance<nb::str>(object); }

HeldOperand::HeldOperand(Call& call, nb::handle value) {
  if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) || is_numpy_scalar(value)) {
    number = to_scalar(value);
  } else {
    tensor = call.take(value);
  }
}

Tensor HeldOperand::as_tensor(DType dtype, Device device) const {
  return tensor.defined() ? tensor : full({}, number, dtype, device);
}

}  // namespace rabbet::python
