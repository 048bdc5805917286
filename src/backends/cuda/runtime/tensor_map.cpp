#include "backends/cuda/runtime/tensor_map.h"

#include <algorithm>
#include <array>

#include "backends/cuda/runtime/device/sizes.h"
#include "backends/cuda/runtime/driver.h"

namespace rabbet::detail::cuda {
namespace {

template <class T>
std::array<T, 5> listed(const Shape& values, int64_t factor = 1) {
  std::array<T, 5> list{1, 1, 1, 1, 1};
  std::ranges::transform(values, list.begin(), [&](int64_t value) { return static_cast<T>(value * factor); });
  return list;
}

}  // namespace

void encode_tensor_map(const TensorMapSpec& spec, const void* address, void* map) {
  static_assert(sizeof(CUtensorMap) == sizeof(TensorMap));
  auto* const out = static_cast<CUtensorMap*>(map);
  auto* const first = const_cast<void*>(address);
  const auto rank = static_cast<cuuint32_t>(spec.sizes.size());
  const int bytes = spec.element_bytes();
  const auto sizes = listed<cuuint64_t>(spec.sizes);
  const auto strides = listed<cuuint64_t>(spec.strides, bytes);
  const auto type = std::array{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                               CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32}
                        .at(spec.element);
  constexpr auto plain = CU_TENSOR_MAP_INTERLEAVE_NONE;
  constexpr auto swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  constexpr auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  constexpr auto zeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  if (spec.im2col) {
    auto steps = listed<cuuint32_t>({});
    std::ranges::copy(spec.im2col->stride, steps.begin() + 1);
    RABBET_CU(cuTensorMapEncodeIm2col, out, type, rank, first, sizes.data(), strides.data(),
              listed<int>(spec.im2col->first).data(), listed<int>(spec.im2col->last).data(), box_row_bytes / bytes,
              spec.box_rows, steps.data(), plain, swizzle, promotion, zeros);
  } else {
    const auto box = listed<cuuint32_t>({box_row_bytes / bytes, spec.box_rows, spec.box_lines});
    RABBET_CU(cuTensorMapEncodeTiled, out, type, rank, first, sizes.data(), strides.data(), box.data(),
              listed<cuuint32_t>({}).data(), plain, swizzle, promotion, zeros);
  }
}

}  // namespace rabbet::detail::cuda
