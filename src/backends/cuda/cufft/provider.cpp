// Fourier transforms, by cuFFT.
#include <cufft.h>
#include <cufftXt.h>

#include <array>
#include <mutex>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/short_transform.h"
#include "backends/cuda/runtime/device.h"
#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {
namespace {

const Library& cufft() {
  static const auto* const library = toolkit_library("cuFFT", [](int major) {
    return Library(toolkit_soname("cufft", major - 1), {toolkit_soname("nvJitLink", major)});
  });
  return *library;
}

void check(cufftResult status, const char* call) {
  if (status == CUFFT_ALLOC_FAILED) throw OutOfMemory(cat(call, ": out of memory"));
  if (status != CUFFT_SUCCESS) fail(call, " failed with status ", static_cast<int>(status));
}

#define RABBET_FFT(function, ...) RABBET_CHECKED(cufft, function, __VA_ARGS__)

class FftPlan : Immovable {
 public:
  explicit FftPlan(DeviceImpl& device) : device_(device), destroy_(RABBET_SYMBOL(cufft, cufftDestroy)) {
    const ContextScope scope(context_of(device));
    RABBET_FFT(cufftCreate, &handle_);
  }
  ~FftPlan() {
    try {
      const ContextScope scope(context_of(device_));
      destroy_(handle_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the plan has gone with the context
    }
  }
  cufftHandle get() const { return handle_; }

 private:
  DeviceImpl& device_;
  cufftResult (*destroy_)(cufftHandle);
  cufftHandle handle_ = 0;
};

class CufftKernel final : public Kernel {
 public:
  CufftKernel(const Group& group, DeviceImpl& device)
      : plan_(device), direction_(group.anchor()->as<Fft>().inverse ? CUFFT_INVERSE : CUFFT_FORWARD) {
    const Node& x = group.input(0);
    const bool is_real = x.shape.back() == 1;
    const cufftType type =
        x.dtype == DType::f32 ? (is_real ? CUFFT_R2C : CUFFT_C2C) : (is_real ? CUFFT_D2Z : CUFFT_Z2Z);
    long long length = x.shape.end()[-2];
    const ContextScope scope(context_of(device));
    RABBET_FFT(cufftSetAutoAllocation, plan_.get(), 0);
    RABBET_FFT(cufftMakePlanMany64, plan_.get(), 1, &length, nullptr, 1, 0, nullptr, 1, 0, type,
               x.size() / x.shape.back() / length, &workspace_bytes);
    host_bytes = (1 << 20) + 16 * length * size_of(x.dtype);  // cuFFT does not say what its tables and its code take
  }

  void launch(const Launch& launch) const override {
    const CudaStream& stream = as_cuda(launch.stream);
    const ContextScope scope(stream.context());
    const std::scoped_lock lock(mutex_);
    RABBET_FFT(cufftSetStream, plan_.get(), stream.handle());
    if (workspace_bytes > 0) RABBET_FFT(cufftSetWorkArea, plan_.get(), launch.workspace);
    RABBET_FFT(cufftXtExec, plan_.get(), const_cast<void*>(launch.inputs[0]), launch.outputs[0], direction_);
  }

 private:
  FftPlan plan_;
  int direction_;
  mutable std::mutex mutex_;  ///< The plan holds the stream and the workspace of one launch.
};

class CufftProvider final : public Provider {
 public:
  std::string_view name() const override { return "cufft"; }
  bool is_library() const override { return true; }

  std::string version() const override {
    std::array<int, 3> version{};
    for (const auto part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL})
      RABBET_FFT(cufftGetProperty, part, &version.at(part));
    return join(version, ".");
  }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (!group.anchored_by<Fft>()) return Fit::declined();
    return is_short_transform(group) ? Fit::declined("plain sums are as fast at this length") : Fit{};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device,
                                const std::string& /*candidate*/) const override {
    return std::make_unique<CufftKernel>(group, device);
  }
};

}  // namespace

const Provider& cufft_provider() { return immortal<CufftProvider>(); }

}  // namespace rabbet::detail::cuda
