// Tensors to and from other libraries, with no copy and in stream order.
#pragma once

#include <optional>

#include "call.h"

namespace rabbet::python {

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

std::optional<DType> dtype_of_code(ElementType type);

/// No tensor if `array` knows nothing of DLPack. If it has a stream that Rabbet can use, the call moves there.
Tensor import_dlpack(nb::handle array, Call& call);

using IntegerPair = std::pair<int, int>;
IntegerPair dlpack_device(const Tensor& tensor);
/// The array API's `__dlpack__`.
nb::object export_dlpack(const Tensor& tensor, std::optional<std::intptr_t> stream,
                         std::optional<IntegerPair> max_version, std::optional<IntegerPair> device,
                         std::optional<bool> copy);

/// Waits for every stream of a GPU, which is all that can be done about one that is unknown or may be gone.
void wait_for_all_streams(int device_index);

/// Other libraries' streams that calls have run on.
std::vector<Stream> adopted_streams(Device device);

}  // namespace rabbet::python
