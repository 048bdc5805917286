#include <Eigen/Core>

#include "backends/cpu/cpu.h"
#include "backends/cpu/eigen/kernels.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

class EigenProvider final : public Provider {
 public:
  std::string_view name() const override { return "eigen"; }
  std::string version() const override {
#ifdef EIGEN_PATCH_VERSION  // from version 5
    return cat(EIGEN_MAJOR_VERSION, '.', EIGEN_MINOR_VERSION, '.', EIGEN_PATCH_VERSION);
#else
    return cat(EIGEN_WORLD_VERSION, '.', EIGEN_MAJOR_VERSION, '.', EIGEN_MINOR_VERSION);
#endif
  }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    return group.anchored_by<SvdOp>() || group.anchored_by<Fft>() ? Fit{} : Fit::declined();
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& /*device*/,
                                const std::string& /*candidate*/) const override {
    return group.anchored_by<Fft>() ? make_fft(group) : make_svd(group);
  }
};

}  // namespace

const Provider& eigen_provider() { return immortal<EigenProvider>(); }

}  // namespace rabbet::detail::cpu
