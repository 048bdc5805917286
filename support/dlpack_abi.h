// The binary interface of DLPack 1, which the C API and the Python package share.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "rabbet/error.h"
#include "rabbet/tensor.h"

namespace rabbet::detail::dlpack {

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  real = 2,
  bfloat = 4,
  boolean = 6,
  e4m3fn = 10,
  e5m2 = 12
};

struct ElementType {
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;
  bool operator==(const ElementType&) const = default;
};

enum Place : std::int32_t { host = 1, cuda = 2, cuda_pinned = 3, cuda_managed = 13 };  // NOLINT(performance-enum-size)

struct View {
  void* data;
  Place place;
  std::int32_t device_index;
  std::int32_t rank;
  ElementType type;
  std::int64_t* shape;
  std::int64_t* strides;  ///< Row-major if null.
  std::uint64_t byte_offset;
};

struct Version {
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
};

constexpr std::uint64_t read_only_flag = 1;
constexpr std::uint64_t copied_flag = 2;

struct Managed {
  static constexpr const char* capsule = "dltensor_versioned";
  static constexpr const char* used_capsule = "used_dltensor_versioned";
  Version version;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  View view;
};

struct Unversioned {
  static constexpr const char* capsule = "dltensor";
  static constexpr const char* used_capsule = "used_dltensor";
  View view;
  void* context;
  void (*deleter)(Unversioned*);
};

/// In the order of DType.
constexpr std::array<ElementType, 15> element_types{{{TypeCode::boolean, 8},
                                                     {TypeCode::signed_integer, 8},
                                                     {TypeCode::signed_integer, 16},
                                                     {TypeCode::signed_integer, 32},
                                                     {TypeCode::signed_integer, 64},
                                                     {TypeCode::unsigned_integer, 8},
                                                     {TypeCode::unsigned_integer, 16},
                                                     {TypeCode::unsigned_integer, 32},
                                                     {TypeCode::unsigned_integer, 64},
                                                     {TypeCode::real, 16},
                                                     {TypeCode::bfloat, 16},
                                                     {TypeCode::real, 32},
                                                     {TypeCode::real, 64},
                                                     {TypeCode::e4m3fn, 8},
                                                     {TypeCode::e5m2, 8}}};

inline std::optional<DType> dtype_of_code(ElementType type) {
  const auto* found = std::ranges::find(element_types, type);
  if (found == element_types.end()) return {};
  return static_cast<DType>(found - element_types.begin());
}

inline bool is_on_gpu(int place) { return place == cuda || place == cuda_managed; }

inline void check_version(const Managed& managed) {
  if (managed.version.major != Version().major)
    throw Error("DLPack: version " + std::to_string(managed.version.major) + " is unknown");
}

inline Tensor wrap_view(const View& view, std::shared_ptr<void> owner, bool read_only) {
  if (view.place != host && view.place != cuda_pinned && !is_on_gpu(view.place))
    throw Error("DLPack: device type " + std::to_string(view.place) + " is neither the CPU nor a CUDA GPU");
  const std::optional<DType> dtype = dtype_of_code(view.type);
  if (!dtype) {
    throw Error("DLPack: Rabbet has no dtype for type code " + std::to_string(static_cast<int>(view.type.code)) +
                " with " + std::to_string(view.type.bits * view.type.lanes) + " bits");
  }
  if (view.rank < 0) throw Error("DLPack: the rank is " + std::to_string(view.rank));
  if (view.rank > 0 && view.shape == nullptr) throw Error("DLPack: the shape is null");
  const Device device = is_on_gpu(view.place) ? Device::cuda(view.device_index) : Device::cpu();
  Strides strides = view.strides != nullptr ? Strides(view.strides, view.strides + view.rank) : Strides();
  return wrap(static_cast<std::byte*>(view.data) + view.byte_offset, Shape(view.shape, view.shape + view.rank), *dtype,
              device, {std::move(strides), std::move(owner), read_only});
}

/// For a view whose data is ready on the current stream: any other stream that uses it now comes after.
inline void follow_current_stream(const Tensor& view) {
  if (view.device().kind() != DeviceKind::cuda) return;
  if (view.is_read_only()) return view.device().synchronize();
  view.mutable_data();
}

/// It points into the tensor.
inline View view_of(const Tensor& tensor, const void* data) {
  const bool on_gpu = tensor.device().kind() == DeviceKind::cuda;
  return {.data = const_cast<void*>(data),
          .place = on_gpu ? cuda : host,
          .device_index = on_gpu ? tensor.device().index() : 0,
          .rank = static_cast<std::int32_t>(tensor.rank()),
          .type = element_types[static_cast<std::size_t>(tensor.dtype())],
          .shape = const_cast<std::int64_t*>(tensor.shape().data()),
          .strides = const_cast<std::int64_t*>(tensor.strides().data())};
}

}  // namespace rabbet::detail::dlpack
