// The caller's own CUDA kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet {

namespace detail {
class ModuleImpl;
}

struct LaunchConfig {
  std::array<std::uint32_t, 3> grid{1, 1, 1};
  std::array<std::uint32_t, 3> block{1, 1, 1};
  std::size_t shared_bytes = 0;

  /// A thread for each of `count` items, in one dimension and within the device's limits.
  static LaunchConfig cover(std::int64_t count, Device device);
};

/// Marks a tensor that a kernel reads and changes.
struct InOut {
  Tensor tensor;
};

/// One parameter of a kernel. Tensors arrive as pointers to row-major data.
class KernelArgument {
 public:
  /// Only read.
  KernelArgument(Tensor input) : kind_(Kind::input), tensor_(std::move(input)) {}
  KernelArgument(InOut updated) : kind_(Kind::updated), tensor_(std::move(updated.tensor)) {}
  /// A new, uninitialised tensor, which `launch` returns.
  KernelArgument(TensorSpec result) : kind_(Kind::result), result_(std::move(result)) {}
  /// Passed by value. Its size must be the parameter's.
  template <Element T>
  KernelArgument(T value) : kind_(Kind::value), value_(sizeof value, '\0') {
    std::memcpy(value_.data(), &value, sizeof value);
  }

 private:
  friend class Module;
  enum class Kind : std::uint8_t { input, updated, result, value };
  Kind kind_;
  Tensor tensor_;
  TensorSpec result_;
  std::string value_;
};

/// Device code, loaded on one GPU. Declare kernels `extern "C"`, so that their names are plain.
class Module {
 public:
  /// Compiles CUDA C++ with NVRTC, under extra options such as "-DN=4". An error carries the compiler's log.
  static Module from_source(const std::string& source, Device device, const std::vector<std::string>& options = {});
  static Module from_ptx(const std::string& ptx, Device device);
  static Module from_cubin(std::span<const std::byte> cubin, Device device);

  bool has_function(std::string_view name) const;

  /// Launches on the current stream or, inside `compile`, records a step. Returns the TensorSpec arguments' tensors.
  std::vector<Tensor> launch(std::string_view name, const LaunchConfig& config,
                             const std::vector<KernelArgument>& arguments) const;

 private:
  explicit Module(std::shared_ptr<detail::ModuleImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<detail::ModuleImpl> impl_;
};

}  // namespace rabbet
