// A tensor's properties, and the ways to make one that compute nothing.
#include <algorithm>
#include <cstdlib>

#include "rabbet/tensor.h"

#include "api/backends.h"
#include "api/cache.h"
#include "api/call.h"
#include "api/sizes.h"
#include "api/trace.h"
#include "rabbet/creation.h"

namespace rabbet {

using namespace detail;

namespace {

/// Whether two tensors keep to different parts of every `period` bytes, as two blocks of one matrix's columns do.
bool interleave(const TensorImpl& a, const TensorImpl& b, int64_t period) {
  const auto within_period = [&](TensorImpl tensor) {
    for (int64_t& stride : tensor.strides) {
      if (stride * static_cast<int64_t>(size_of(tensor.dtype)) % period == 0) stride = 0;
    }
    return byte_range(tensor);
  };
  const auto [a_begin, a_end] = within_period(a);
  const auto [b_begin, b_end] = within_period(b);
  const int64_t distance = ((b_begin - a_begin) % period + period) % period;
  return a_end - a_begin <= distance && b_end - b_begin <= period - distance;
}

/// Code that has read a size as a number may have done anything with it.
const TensorImpl& pinned(const Tensor& tensor) {
  const TensorImpl& impl = header_of(tensor);
  if (impl.sizes) [[unlikely]] {
    for (const Size& size : *impl.sizes) size.pinned();
  }
  return impl;
}

TensorImpl& in_memory(const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  if (impl.is_traced()) fail("data: a traced tensor has no memory yet");
  return impl;
}

}  // namespace

Tensor detail::allocate_tensor(const TensorSpec& spec, const Strides& strides, DeviceImpl& device) {
  BufferPtr buffer = device.allocate(byte_count(spec));
  std::byte* data = buffer->data();
  return Access::tensor(
      std::make_shared<TensorImpl>(spec.dtype, spec.shape, strides, &device, std::move(buffer), data));
}

Tensor detail::number_tensor(Scalar value, DType dtype) {
  return Access::tensor({.dtype = dtype, .number = Word::of(to_value(value, dtype), dtype)});
}

std::pair<const std::byte*, const std::byte*> detail::byte_range(const TensorImpl& tensor) {
  const Extent extent = extent_of(tensor.shape, tensor.strides);
  const auto element = static_cast<int64_t>(size_of(tensor.dtype));
  return {tensor.data + extent.begin * element, tensor.data + extent.end * element};
}

bool detail::has_other_holders(const Tensor& tensor) {
  return Access::shared_impl(tensor).use_count() > 1 || (!room_of(tensor) && impl_of(tensor).buffer.use_count() > 1);
}

bool detail::may_overlap(const TensorImpl& a, const TensorImpl& b) {
  const auto [a_begin, a_end] = byte_range(a);
  const auto [b_begin, b_end] = byte_range(b);
  if (a.device != b.device || a_begin >= b_end || b_begin >= a_end) return false;
  return a.data == b.data || std::ranges::none_of(a.strides, [&](int64_t stride) {
           return stride != 0 && interleave(a, b, std::abs(stride) * static_cast<int64_t>(size_of(a.dtype)));
         });
}

void detail::check_writable(std::string_view operation, const TensorImpl& tensor) {
  if (tensor.is_traced()) fail_outside_trace();
  if (tensor.buffer->read_only()) fail(operation, ": the output is read-only: clone it first");
  if (may_overlap_itself(tensor.shape, tensor.strides))
    fail(operation, ": elements of the output ", tensor.shape, " share memory (its strides are ", tensor.strides, ")");
}

DType Tensor::dtype() const { return header_of(*this).dtype; }
const Shape& Tensor::shape() const& { return pinned(*this).shape; }
TensorSpec Tensor::spec() const { return pinned(*this).spec(); }
int64_t Tensor::rank() const { return std::ssize(header_of(*this).shape); }
int64_t Tensor::dim(int64_t axis) const { return followed_dim(*this, axis).pinned(); }
int64_t Tensor::size() const { return element_count(shape()); }
Device Tensor::device() const { return Access::device(*header_of(*this).device); }
const Strides& Tensor::strides() const& { return pinned(*this).strides; }
bool Tensor::is_read_only() const { return impl_of(*this).buffer != nullptr && impl_of(*this).buffer->read_only(); }
bool Tensor::is_contiguous() const { return is_row_major(shape(), strides()); }

const void* Tensor::data() const {
  const TensorImpl& impl = in_memory(*this);
  impl.buffer->read_on(impl.device->current_stream());
  if (impl.device->is_cpu()) impl.buffer->report_faults();
  return impl.data;
}

void* Tensor::mutable_data() const {
  const TensorImpl& impl = in_memory(*this);
  impl.buffer->write_on(impl.device->current_stream());
  impl.buffer->share();
  return impl.data;
}

void* Tensor::shared_data() const {
  in_memory(*this).buffer->share();
  return const_cast<void*>(data());
}

Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype, Device device) {
  check_shape("from_host", shape);
  const TensorSpec spec{shape, dtype};
  if (bytes.size() != byte_count(spec)) {
    fail("from_host: ", spec, " holds ", element_count(shape), " values in ", byte_count(spec), " bytes, but ",
         bytes.size(), " bytes were given");
  }
  Tensor result = allocate_tensor(spec, row_major_strides(shape), Access::impl(device));
  if (!bytes.empty()) Access::impl(device).current_stream().upload(impl_of(result).data, bytes.data(), bytes.size());
  return result;
}

Tensor wrap(void* data, const Shape& shape, DType dtype, Device device, const WrapOptions& options) {
  check_shape("wrap", shape);
  TensorImpl tensor{dtype,
                    shape,
                    options.strides.empty() ? row_major_strides(shape) : options.strides,
                    &Access::impl(device),
                    nullptr,
                    static_cast<std::byte*>(data)};
  if (tensor.strides.size() != shape.size()) fail("wrap: strides ", tensor.strides, " do not match the shape ", shape);
  if (element_count(shape) > 0) {
    if (data == nullptr) fail("wrap: the address of ", tensor.spec(), " is null");
    if (tensor.alignment() < size_of(dtype))
      fail("wrap: the address is not aligned to the ", size_of(dtype), " bytes of ", dtype);
    const auto [begin, end] = byte_range(tensor);
    tensor.device->check_address(begin, end - begin);
  }
  tensor.buffer = std::make_shared<Buffer>(*tensor.device, data, options.owner, options.read_only);
  return Access::tensor(std::move(tensor));
}

Tensor empty(const Shape& shape, DType dtype, Device device) {
  check_shape("empty", shape);
  if (Trace::current() != nullptr) return zeros(shape, dtype, device);
  return allocate_tensor({shape, dtype}, row_major_strides(shape), Access::impl(device));
}

Tensor empty_pinned(const Shape& shape, DType dtype) {
  check_shape("empty_pinned", shape);
  Arena* arena = pinned_arena();
  if (arena == nullptr) return empty(shape, dtype);
  auto buffer = std::make_shared<Buffer>(*arena, byte_count({shape, dtype}), cpu_device().current_stream(), true);
  std::byte* data = buffer->data();
  return Access::tensor({dtype, shape, row_major_strides(shape), &cpu_device(), std::move(buffer), data});
}

}  // namespace rabbet
