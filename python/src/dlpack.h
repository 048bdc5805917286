// Tensors to and from other libraries, with no copy and in stream order.
#pragma once

#include <optional>

#include "call.h"
#include "dlpack_abi.h"

namespace rabbet::python {

using detail::dlpack::dtype_of_code;
using detail::dlpack::TypeCode;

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
