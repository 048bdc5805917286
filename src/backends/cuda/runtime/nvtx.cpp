#include "backends/cuda/runtime/stream.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

namespace rabbet::detail::cuda {
namespace {

class Nvtx final : public Profiler {
 public:
  void begin_range(const std::string& name) const override { nvtxRangePushA(name.c_str()); }
  void end_range() const noexcept override { nvtxRangePop(); }
};

}  // namespace

const Profiler* nvtx_profiler() {
  // A tool attaches by naming its library here. Like the streams that point to it, this is never destroyed.
  static const Profiler* const attached = std::getenv("NVTX_INJECTION64_PATH") != nullptr ? new Nvtx : nullptr;
  return attached;
}

}  // namespace rabbet::detail::cuda
#else
const rabbet::detail::Profiler* rabbet::detail::cuda::nvtx_profiler() { return nullptr; }
#endif
