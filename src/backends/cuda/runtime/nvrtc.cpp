#include "backends/cuda/runtime/nvrtc.h"

#include <nvrtc.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "backends/cuda/runtime/driver.h"
#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int oldest_nvrtc = 12010;

std::string version_text(int version) { return cat(version / 1000, '.', version % 1000 / 10); }

Nvrtc load_nvrtc(int major) {
  Nvrtc nvrtc{Library(toolkit_soname("nvrtc", major))};
  int minor = 0;
  int count = 0;
  if (!nvrtc.library.is_loaded() || RABBET_NVRTC_SYMBOL(nvrtc, nvrtcVersion)(&major, &minor) != NVRTC_SUCCESS)
    return nvrtc;
  nvrtc.version = 1000 * major + 10 * minor;
  // NVRTC asks for it by name alone, which finds nothing in a wheel, whoever loaded NVRTC.
  nvrtc.library.load_sibling(cat(toolkit_soname("nvrtc-builtins", major), '.', minor));
  RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetNumSupportedArchs)(&count);
  nvrtc.architectures.resize(count);
  RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetSupportedArchs)(nvrtc.architectures.data());
  return nvrtc;
}

/// The latest that a GPU can run code for, or 0.
int latest_up_to(const Nvrtc& nvrtc, int compute_capability) {
  int latest = 0;
  for (const int architecture : nvrtc.architectures) {
    // A later member of a generation may be a Tegra's, as sm_101 is, whose code no other GPU runs.
    const bool is_general = architecture % 10 == 0 || architecture == compute_capability;
    if (is_general && architecture <= compute_capability) latest = std::max(latest, architecture);
  }
  return latest;
}

}  // namespace

std::string Nvrtc::name() const { return "NVRTC " + version_text(version); }

const Nvrtc& nvrtc_of(int major) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<int, Nvrtc>;
  const std::scoped_lock lock(mutex);
  const auto found = loaded->find(major);
  return found != loaded->end() ? found->second : loaded->emplace(major, load_nvrtc(major)).first->second;
}

const Nvrtc& any_nvrtc() {
  std::vector<std::string> failures;
  for (const int major : toolkit_majors()) {
    const Nvrtc& nvrtc = nvrtc_of(major);
    if (nvrtc.version >= oldest_nvrtc) return nvrtc;
    failures.push_back(nvrtc.version == 0 ? nvrtc.library.failure() : nvrtc.name() + " is too old");
  }
  fail("NVRTC ", version_text(oldest_nvrtc), " or later was not found (", join(failures, "; "), "). ",
       install_advice());
}

Toolchain toolchain_for(int compute_capability) {
  // A cubin runs on the later GPUs of its generation, and on any driver of its major release. PTX runs on every later
  // GPU, but only on a driver as new as NVRTC.
  const int driver = driver_cuda_version();
  for (const bool as_ptx : {false, true}) {
    for (const int major : toolkit_majors()) {
      const Nvrtc& nvrtc = nvrtc_of(major);
      const int latest = nvrtc.version >= oldest_nvrtc ? latest_up_to(nvrtc, compute_capability) : 0;
      if (as_ptx ? latest > 0 && (driver == 0 || nvrtc.version <= driver) : latest / 10 == compute_capability / 10)
        return {nvrtc, latest, as_ptx};
    }
  }
  const Nvrtc& nvrtc = any_nvrtc();
  if (latest_up_to(nvrtc, compute_capability) > 0) {
    fail(nvrtc.name(), " is older than sm_", compute_capability, ", and the driver, of CUDA ", version_text(driver),
         ", is too old for its PTX. Install a later driver.");
  }
  fail(nvrtc.name(), " no longer compiles for sm_", compute_capability, ". ",
       compute_capability >= 50 ? install_advice(oldest_cuda) : "No release that Rabbet supports does.");
}

}  // namespace rabbet::detail::cuda
