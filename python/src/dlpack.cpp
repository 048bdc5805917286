#include "dlpack.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>

#include "rabbet/views.h"

namespace rabbet::python {
namespace {

using namespace detail::dlpack;

/// A producer's table of C functions. They order no streams, and set a Python error if they do not return 0.
struct Exchange {
  Version version;
  const Exchange* older;
  void* allocate;
  int (*export_managed)(void* object, Managed** result);
  void* import_managed;
  void* export_view;
  int (*current_stream)(Place place, std::int32_t device_index, void** stream);
};

constexpr std::intptr_t unordered_stream = -1;
constexpr std::intptr_t legacy_stream = 1;

const Exchange* exchange_of(nb::handle type) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (table != nullptr && table->version.major != Version().major) table = table->older;
  return table;
}

std::intptr_t current_stream(const Exchange& exchange, int device_index) {
  void* stream = nullptr;
  if (exchange.current_stream(cuda, device_index, &stream) != 0) throw nb::python_error();
  return reinterpret_cast<std::intptr_t>(stream);
}

/// Nothing unless torch is using CUDA.
std::optional<std::intptr_t> stream_of_torch(int device_index) {
  const nb::object stream = helper("stream_of_torch")(device_index);
  return stream.is_none() ? std::nullopt : std::optional(nb::cast<std::intptr_t>(stream));
}

/// Guarded by the GIL. Never destroyed, since the end of a wrapped stream waits for it.
std::map<std::pair<int, std::intptr_t>, Stream>& adopted() {
  static auto* const streams = new std::map<std::pair<int, std::intptr_t>, Stream>;
  return *streams;
}

/// The arena may come back to a stream at any time, so only those that are never destroyed will do: the default one,
/// and torch's. Null for any other.
const Stream* adopt(int device_index, std::intptr_t handle) {
  const std::pair key(device_index, handle == legacy_stream ? 0 : handle);
  if (const auto found = adopted().find(key); found != adopted().end()) return &found->second;
  if (key.second != 0 && stream_of_torch(device_index) != handle) return nullptr;
  void* native = reinterpret_cast<void*>(key.second);  // NOLINT(performance-no-int-to-ptr)
  return &adopted().emplace(key, Stream::wrap(native, Device::cuda(device_index))).first->second;
}

template <class Kind>
std::shared_ptr<void> owner_of(Kind* managed) {
  return deferred_owner(managed, [](void* held) {
    if (auto* unused = static_cast<Kind*>(held); unused->deleter != nullptr) unused->deleter(unused);
  });
}

/// The data must be ready on the current stream.
Tensor borrow(const View& view, std::shared_ptr<void> owner, bool read_only) {
  Tensor tensor = wrap_view(view, std::move(owner), read_only);
  std::optional<Unlocked> unlocked;
  if (read_only && is_on_gpu(view.place)) unlocked.emplace();
  follow_current_stream(tensor);
  return tensor;
}

template <class Kind>
Kind* consume(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Kind::capsule) == 0) return nullptr;
  auto* managed = static_cast<Kind*>(PyCapsule_GetPointer(capsule.ptr(), Kind::capsule));
  PyCapsule_SetName(capsule.ptr(), Kind::used_capsule);
  return managed;
}

/// No tensor if the producer works on a stream that cannot be adopted.
Tensor import_by_exchange(const Exchange& exchange, nb::handle array, Call& call) {
  Managed* managed = nullptr;
  if (exchange.export_managed(array.ptr(), &managed) != 0) throw nb::python_error();
  std::shared_ptr<void> owner = owner_of(managed);
  if (const View& view = managed->view; is_on_gpu(view.place)) {
    const Stream* stream = adopt(view.device_index, current_stream(exchange, view.device_index));
    if (stream == nullptr) return {};
    call.run_on(*stream);
  }
  return borrow(managed->view, std::move(owner), (managed->flags & read_only_flag) != 0);
}

Tensor import_by_capsule(nb::handle array, Call& call) {
  const nb::object place = array.attr("__dlpack_device__")();
  nb::object stream = nb::none();
  if (is_on_gpu(nb::cast<int>(nb::int_(place[0])))) {
    const int index = nb::cast<int>(place[1]);
    // torch before 2.10 has no exchange table. A stream that waited for one under capture would join the capture.
    if (nb::cast<bool>(helper("is_of_torch")(array))) call.run_on(*adopt(index, stream_of_torch(index).value_or(0)));
    void* native = Stream::current(Device::cuda(index)).native();
    stream = nb::int_(native != nullptr ? reinterpret_cast<std::intptr_t>(native) : legacy_stream);
  }
  const nb::object capsule = helper("dlpack_capsule")(array, stream);
  if (auto* old = consume<Unversioned>(capsule)) return borrow(old->view, owner_of(old), false);
  auto* managed = consume<Managed>(capsule);
  if (managed == nullptr) throw Error("DLPack: a " + class_of(array) + " gave no unused capsule");
  std::shared_ptr<void> owner = owner_of(managed);
  check_version(*managed);
  return borrow(managed->view, std::move(owner), (managed->flags & read_only_flag) != 0);
}

/// A tensor in another library's hands.
class Loan {
 public:
  Loan(Tensor tensor, std::intptr_t stream) : tensor_(std::move(tensor)) {
    if (tensor_.device().kind() == DeviceKind::cuda && stream != unordered_stream) {
      stream_ = adopt(tensor_.device().index(), stream);
      on_unknown_stream_ = stream_ == nullptr;
    }
    const Unlocked unlocked;
    data_ = announce();
    if (on_unknown_stream_) tensor_.device().synchronize();
  }

  /// Needs no GIL. The borrower's work may still be pending.
  ~Loan() {
    try {
      if (stream_ != nullptr) announce();  // again, since a write in between made the buffer forget the stream
      if (on_unknown_stream_) wait_for_all_streams(tensor_.device().index());
    } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, so nothing reads the memory any more
    }
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  View view() const { return view_of(tensor_, data_); }

 private:
  const void* announce() const {
    std::optional<StreamScope> scope;
    if (stream_ != nullptr) scope.emplace(*stream_);
    return tensor_.shared_data();  // torch writes even to what is marked read-only
  }

  Tensor tensor_;
  const void* data_ = nullptr;
  const Stream* stream_ = nullptr;
  bool on_unknown_stream_ = false;
};

template <class Kind>
nb::object capsule_of(Kind header, std::unique_ptr<Loan> loan) {
  header.view = loan->view();
  header.context = loan.release();
  header.deleter = [](Kind* managed) {
    delete static_cast<Loan*>(managed->context);
    delete managed;
  };
  return nb::steal(PyCapsule_New(new Kind(header), Kind::capsule, [](PyObject* capsule) {
    if (Kind* unused = consume<Kind>(capsule)) unused->deleter(unused);
  }));
}

}  // namespace

Tensor import_dlpack(nb::handle array, Call& call) {
  if (const Exchange* exchange = exchange_of(array.type())) {
    if (Tensor tensor = import_by_exchange(*exchange, array, call); tensor.defined()) return tensor;
  }
  return nb::hasattr(array, "__dlpack__") ? import_by_capsule(array, call) : Tensor();
}

IntegerPair dlpack_device(const Tensor& tensor) {
  const Device device = tensor.device();
  return device.kind() == DeviceKind::cuda ? IntegerPair(cuda, device.index()) : IntegerPair(host, 0);
}

nb::object export_dlpack(const Tensor& tensor, std::optional<std::intptr_t> stream,
                         std::optional<IntegerPair> max_version, std::optional<IntegerPair> device,
                         std::optional<bool> copy) {
  if (is_tracing()) throw nb::buffer_error("a tensor cannot be exported inside `compile`");
  const bool versioned = max_version && max_version->first >= 1;
  const bool moves = device && *device != dlpack_device(tensor);
  if (moves && device->first != host && device->first != cuda)
    throw nb::buffer_error("a tensor can be exported only to the CPU or a CUDA GPU");
  const bool read_only = tensor.is_read_only();
  // torch cannot hold a negative stride.
  const bool is_reversed = std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; });
  const bool needs_copy = moves || is_reversed || (read_only && !versioned);
  if (needs_copy && copy == false) throw nb::buffer_error("this tensor cannot be exported without a copy");

  const bool copies = needs_copy || copy == true;
  Tensor lent = tensor;
  if (copies) {
    const Unlocked unlocked;
    lent = clone(lent);
    if (moves) lent = lent.to(device->first == host ? Device::cpu() : Device::cuda(device->second));
  }
  auto loan = std::make_unique<Loan>(std::move(lent), stream.value_or(legacy_stream));
  if (!versioned) return capsule_of(Unversioned{}, std::move(loan));
  return capsule_of(Managed{.flags = copies ? copied_flag : read_only ? read_only_flag : 0}, std::move(loan));
}

void wait_for_all_streams(int device_index) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto call = [](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name));
    return function != nullptr && function(arguments...) == 0;
  };
  int device = 0;
  void* context = nullptr;
  if (!call("cuDeviceGet", &device, device_index) || !call("cuDevicePrimaryCtxRetain", &context, device)) return;
  if (call("cuCtxPushCurrent_v2", context)) {
    call("cuCtxSynchronize");
    call("cuCtxPopCurrent_v2", &context);
  }
  call("cuDevicePrimaryCtxRelease_v2", device);
}

std::vector<Stream> adopted_streams(Device device) {
  std::vector<Stream> streams;
  for (const auto& [key, stream] : adopted()) {
    if (stream.device() == device) streams.push_back(stream);
  }
  return streams;
}

}  // namespace rabbet::python
