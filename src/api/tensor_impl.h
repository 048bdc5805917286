#pragma once

#include <memory>

#include "core/device.h"
#include "core/text.h"
#include "graph/graph.h"
#include "graph/size.h"
#include "rabbet/elementwise.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

class Deferred;

/// One of three things: a view of a buffer, a traced value, or a C++ number on its way to an operation.
struct TensorImpl {
  DType dtype = DType::f32;
  Shape shape;
  Strides strides;
  DeviceImpl* device = nullptr;  ///< Null for a number.

  BufferPtr buffer;
  std::byte* data = nullptr;  ///< The first element.

  Word number;

  std::uint64_t trace = 0;  ///< The id of its trace, or 0.
  NodeId node = no_node;
  /// A traced write gives a tensor a new node, which its views cannot follow. They note how many it had seen.
  std::shared_ptr<TensorImpl> base;
  int writes = 0;
  std::shared_ptr<const Sizes> sizes;  ///< Of a traced value whose shape may vary. `shape` is then the example's.

  /// For rows of a cache, which get their `buffer` and `data` when someone first needs those: see cache.h.
  std::shared_ptr<Deferred> deferred;

  bool is_traced() const { return trace != 0; }
  bool is_number() const { return device == nullptr; }
  TensorSpec spec() const { return {shape, dtype}; }
  int alignment() const { return deferred ? vector_bytes : alignment_of(reinterpret_cast<std::uintptr_t>(data)); }
};

/// Gives a deferred tensor memory of its own, unless it has that.
void settle(TensorImpl& tensor);

/// The library's way into the public classes.
struct Access {
  static TensorImpl& impl(const Tensor& tensor) {
    if (!tensor.defined()) fail("the tensor is undefined: it was default-constructed or moved from");
    return *tensor.impl_;
  }
  static const std::shared_ptr<TensorImpl>& shared_impl(const Tensor& tensor) { return tensor.impl_; }
  /// A copy that does not keep the tensor alive, and so spares its shared count.
  static Tensor borrowed(const Tensor& tensor) { return Tensor({std::shared_ptr<TensorImpl>(), tensor.impl_.get()}); }
  static Tensor tensor(std::shared_ptr<TensorImpl> impl) { return Tensor(std::move(impl)); }
  static Tensor tensor(TensorImpl&& impl) { return Tensor(std::make_shared<TensorImpl>(std::move(impl))); }

  static DeviceImpl& impl(Device device) { return *device.impl_; }
  static Device device(DeviceImpl& impl) { return Device(&impl); }

  /// Null if the operand is a number.
  static const Tensor* tensor_in(const Operand& operand) { return operand.tensor_; }
  static Scalar scalar_in(const Operand& operand) { return operand.scalar_; }
};

/// For its type, layout and device. Its memory must not be looked at.
inline const TensorImpl& header_of(const Tensor& tensor) { return Access::impl(tensor); }

inline TensorImpl& impl_of(const Tensor& tensor) {
  TensorImpl& impl = Access::impl(tensor);
  if (impl.deferred) [[unlikely]]
    settle(impl);
  return impl;
}

/// A new tensor. The strides are dense.
Tensor allocate_tensor(const TensorSpec& spec, const Strides& strides, DeviceImpl& device);
/// A number as an operand that goes with any device. Kernels take it by value.
Tensor number_tensor(Scalar value, DType dtype);

/// The first byte that a tensor in memory reaches, and the one after its last.
std::pair<const std::byte*, const std::byte*> byte_range(const TensorImpl& tensor);
/// Whether anything but this one copy of the Tensor holds it or its buffer.
bool has_other_holders(const Tensor& tensor);
/// Whether two tensors in memory may share a byte.
bool may_overlap(const TensorImpl& a, const TensorImpl& b);
/// Throws unless every element of a tensor in memory can be written on its own.
void check_writable(std::string_view operation, const TensorImpl& tensor);

}  // namespace rabbet::detail
