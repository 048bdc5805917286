#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "graph/ops.h"
#include "rabbet/kernel.h"

namespace rabbet::detail {

/// One parameter of a custom kernel: a value, or the address of an operand or a result.
struct KernelParameter {
  static constexpr size_t none = SIZE_MAX;
  size_t operand = none;
  size_t result = none;  ///< With an operand too, the result starts as a copy of it.
  std::string value;
  auto fields() const { return std::tie(operand, result, value); }
};

/// The caller's own device code, as a back end has loaded it.
class ModuleImpl : Immovable {
 public:
  virtual ~ModuleImpl() = default;
  virtual DeviceImpl& device() const = 0;
  virtual bool has_function(std::string_view name) const = 0;
  /// A launch as an operation. Throws if the function does not take these parameters, or the device this grid.
  virtual Custom call(std::string_view name, const LaunchConfig& config, std::vector<KernelParameter> parameters,
                      std::vector<TensorSpec> results) = 0;
  /// Runs such a call. `addresses` has a place for each parameter; those of values are ignored.
  virtual void launch(const Routine& call, std::span<void*> addresses, StreamImpl& stream) const = 0;
};

enum class CodeKind : std::uint8_t { source, ptx, cubin };

}  // namespace rabbet::detail
