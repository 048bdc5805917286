// Finding an NVRTC, and the form in which it can compile for a GPU.
#pragma once

#include <string>

#include "backends/cuda/runtime/library.h"

namespace rabbet::detail::cuda {

struct Nvrtc {
  Library library;
  int version = 0;  ///< 12040 for 12.4. 0 if it did not load.
  std::vector<int> architectures;

  std::string name() const;
};

/// That of one major release of CUDA. It may have failed to load.
const Nvrtc& nvrtc_of(int major);
/// Throws, with what to install, if there is none.
const Nvrtc& any_nvrtc();

struct Toolchain {
  const Nvrtc& nvrtc;
  int architecture;
  bool gives_ptx;  ///< For a GPU newer than NVRTC. The driver compiles that.
};

/// Throws, with the reason and what to install, if no NVRTC can compile for it.
Toolchain toolchain_for(int compute_capability);

}  // namespace rabbet::detail::cuda

/// A pointer to a function of one NVRTC.
#define RABBET_NVRTC_SYMBOL(nvrtc, function) reinterpret_cast<decltype(&(function))>((nvrtc).library.symbol(#function))
