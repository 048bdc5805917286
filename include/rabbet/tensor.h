#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rabbet/device.h"
#include "rabbet/dtype.h"
#include "rabbet/error.h"
#include "rabbet/shape.h"

namespace rabbet {

namespace detail {
struct TensorImpl;
}

/// A strided view of memory on a device or, inside `compile`, a value of the graph being traced.
/// Copies of a Tensor share its data. Operations are asynchronous on a GPU; reading values waits for them.
class Tensor {
 public:
  /// No tensor. Anything but `defined` and assignment throws.
  Tensor() = default;
  bool defined() const { return impl_ != nullptr; }

  DType dtype() const;
  const Shape& shape() const&;
  Shape shape() && { return shape(); }  ///< A copy, so that `for (auto size : f(x).shape())` is safe.
  TensorSpec spec() const;
  std::int64_t rank() const;
  /// The size of one axis. Negative axes count from the end.
  std::int64_t dim(std::int64_t axis) const;
  /// The number of elements.
  std::int64_t size() const;
  Device device() const;
  /// A traced value has no layout yet, and reports a row-major one.
  const Strides& strides() const&;
  Strides strides() && { return strides(); }
  /// Whether it is dense and row-major.
  bool is_contiguous() const;
  /// Whether a write would be an error: it was read from a file of weights, or wrapped so.
  bool is_read_only() const;

  /// This tensor if it is on `device` already, else a copy there.
  Tensor to(Device device) const;

  /// The values in row-major order, converted to T.
  template <Element T>
  std::vector<T> to_vector() const;
  /// The only value, converted to T.
  template <Element T>
  T item() const;
  /// Writes the values in row-major order, unconverted. `bytes` must have exactly their size.
  void to_bytes(std::span<std::byte> bytes) const;

  /// Overwrites the values with those of `source`, converted to this dtype. The shapes must be equal.
  /// `source` may be on any device, and may overlap this tensor.
  void copy_from(const Tensor& source) const;
  void fill(Scalar value) const;
  /// Fills with zeros.
  void clear() const;

  /// The first element's address on its device, ready to be read on the current stream.
  const void* data() const;
  /// The same, for writing.
  void* mutable_data() const;
  /// The same, for another library that may or may not write. Compiled functions keep the values that they captured.
  void* shared_data() const;

 private:
  friend struct detail::Access;
  explicit Tensor(std::shared_ptr<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  void read(DType dtype, std::int64_t count, void* destination) const;
  std::shared_ptr<detail::TensorImpl> impl_;
};

/// Copies row-major values from host memory. The bytes may be reused as soon as it returns.
Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype, Device device = {});

/// Copies any contiguous range of numbers. The dtype follows the element type.
template <class Range>
  requires requires(const Range& range) { std::span(range); }
Tensor from_host(const Range& values, const Shape& shape, Device device = {}) {
  const std::span view(values);
  return from_bytes(std::as_bytes(view), shape, dtype_of<typename decltype(view)::value_type>(), device);
}

template <Element T>
Tensor from_host(std::initializer_list<T> values, const Shape& shape, Device device = {}) {
  return from_host(std::span(values.begin(), values.size()), shape, device);
}

struct WrapOptions {
  Strides strides;                    ///< Row-major if empty.
  std::shared_ptr<const void> owner;  ///< Kept until Rabbet is done with the memory.
  bool read_only = false;             ///< Makes a write an error.
};

/// A tensor over the caller's memory, with no copy. `data` must be aligned to its element size.
/// Without an owner the memory must outlive the tensor, its views and the work queued on them.
Tensor wrap(void* data, const Shape& shape, DType dtype, Device device, const WrapOptions& options = {});

/// Uninitialised and row-major.
Tensor empty(const Shape& shape, DType dtype = DType::f32, Device device = {});
/// An uninitialised CPU tensor in page-locked memory: copies to and from a GPU are direct and asynchronous.
/// Ordinary memory if there is no GPU.
Tensor empty_pinned(const Shape& shape, DType dtype = DType::f32);

/// The type, the device and the values, with the middle of long axes left out.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

template <Element T>
std::vector<T> Tensor::to_vector() const {
  std::vector<std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>> values(static_cast<std::size_t>(size()));
  read(dtype_of<T>(), size(), values.data());
  if constexpr (std::same_as<T, bool>) {
    return {values.begin(), values.end()};
  } else {
    return values;
  }
}

template <Element T>
T Tensor::item() const {
  T value{};
  read(dtype_of<T>(), 1, &value);
  return value;
}

}  // namespace rabbet
