// Launches device/boxes.cuh. It takes no part in PDL, so it parts the kernels before it from those after it.
#include <algorithm>
#include <array>
#include <utility>

#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"
#include "core/box.h"
#include "core/engine_cache.h"
#include "core/shapes.h"

namespace rabbet::detail::cuda {

namespace {

thread_local const CudaStream* stream_of_last_boxes = nullptr;

}  // namespace

bool CudaStream::follows_boxes() const {
  return stream_of_last_boxes == this && std::exchange(stream_of_last_boxes, nullptr) != nullptr;
}

void CudaStream::copy_boxes(std::span<const Box> boxes) {
  stream_of_last_boxes = this;
  constexpr int threads = 256;
  if (box_kernel_ == nullptr || engine_cache::is_recording())
    box_kernel_ =
        kernel_function(device(), "#include \"backends/cuda/runtime/device/boxes.cuh\"\n", "rabbet_copy_boxes");
  const LaunchScope scope(context());
  while (!boxes.empty()) {
    std::array<Box, Box::most_in_a_launch> list{};
    const size_t count = std::min(boxes.size(), list.size());
    std::ranges::copy(boxes.first(count), list.begin());
    boxes = boxes.subspan(count);
    int64_t most = 0;
    for (const Box& box : list)
      most = std::max<int64_t>(most, box.sizes[0] * box.sizes[1] * box.sizes[2] * box.sizes[3]);
    const int64_t blocks = std::min<int64_t>(ceil_div(most, threads), int64_t{8} * device().properties().processors);
    const CUlaunchConfig config{
        static_cast<unsigned>(blocks), static_cast<unsigned>(count), 1, threads, 1, 1, 0, handle()};
    void* parameters = list.data();
    RABBET_CU(cuLaunchKernelEx, &config, box_kernel_.load(), &parameters, nullptr);
  }
}

}  // namespace rabbet::detail::cuda
