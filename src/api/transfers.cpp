// Moving a tensor's values: between devices, to the host, and into another tensor.
#include "api/call.h"
#include "api/dispatch.h"
#include "api/numbers.h"
#include "api/trace.h"

namespace rabbet {

using namespace detail;

namespace {

/// Between tensors with one dtype and one dense layout.
void transfer_values(const Tensor& to, const Tensor& from) {
  const TensorImpl& target = impl_of(to);
  const TensorImpl& source = impl_of(from);
  transfer(*target.buffer, target.data, *source.buffer, source.data, byte_count(source.spec()));
}

Tensor with_strides(const Tensor& x, const Strides& strides) {
  return same_layout(x.shape(), x.strides(), strides) ? x : copy_with_strides(x, strides);
}

}  // namespace

Tensor Tensor::to(Device device) const {
  if (this->device() == device) return *this;
  if (impl_->is_traced())
    fail("to: a traced tensor is on ", impl_->device->name(), " and cannot move inside `compile`");
  if (Trace::current() != nullptr) return *this;  // a plan brings its constants to its own device
  const Tensor source = is_dense(shape(), strides()) ? *this : clone(*this);
  Tensor result = allocate_tensor(spec(), source.strides(), Access::impl(device));
  transfer_values(result, source);
  return result;
}

void Tensor::copy_from(const Tensor& source) const {
  if (followed_shape(source) != followed_shape(*this))
    fail("copy_from: the source has shape ", source.shape(), ", but the target has ", shape());
  if (Trace::current() != nullptr || source.device() == device()) {
    dispatch_into(*this, {source.dtype() == dtype() ? Fn::copy : Fn::cast, dtype()}, {&source, 1});
    return;
  }
  check_writable("copy_from", impl_of(*this));
  if (impl_of(source).is_traced()) fail_outside_trace();
  // Whatever has to be rearranged or converted, the GPU does it.
  if (device().kind() == DeviceKind::cpu && is_dense(shape(), strides())) {
    transfer_values(*this, with_strides(cast(source, dtype()), strides()));
  } else if (source.dtype() == dtype() && is_dense(shape(), strides()) &&
             same_layout(shape(), strides(), source.strides())) {
    transfer_values(*this, source);
  } else {
    copy_from(source.to(device()));
  }
}

void Tensor::fill(Scalar value) const {
  const Tensor number = fill_value("fill", value, dtype());
  dispatch_into(*this, {Fn::copy, dtype()}, {&number, 1});
}

void Tensor::clear() const { fill(0); }

void Tensor::to_bytes(std::span<std::byte> bytes) const {
  if (bytes.size() != byte_count(spec()))
    fail("to_bytes: ", spec(), " takes ", byte_count(spec()), " bytes, but there is room for ", bytes.size());
  read(dtype(), size(), bytes.data());
}

void Tensor::read(DType dtype, int64_t count, void* destination) const {
  if (count != size()) fail("item: ", spec(), " has ", size(), " values, not one");
  Trace* trace = Trace::current();
  if (impl_->is_traced() && trace == nullptr) fail_outside_trace();
  const Tensor known = trace == nullptr     ? *this
                       : impl_->is_traced() ? trace->evaluate(*this)
                                            : Access::tensor(trace->capture(impl_of(*this)));

  const Trace::Pause pause;
  const Tensor values = contiguous(cast(known, dtype));
  Buffer host(Access::impl(Device::cpu()), destination, nullptr, false);
  transfer(host, host.data(), *impl_of(values).buffer, impl_of(values).data, byte_count(values.spec()));
}

}  // namespace rabbet
