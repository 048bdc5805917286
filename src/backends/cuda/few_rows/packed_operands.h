#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/codegen/writer.h"
#include "backends/cuda/few_rows/device/params.h"

namespace rabbet::detail::cuda {

/// The weights of a PackedMatMul or an Unpack, as device/packed.cuh reads them. Their order depends on neither the
/// kernel nor the rows, so all of a model's plans share one copy.
class PackedInputs {
 public:
  /// Whether codes, scales and perhaps zeros of these types can be read for floats of `dtype`.
  static bool suit(BlockFormat format, std::span<const TensorSpec> weights, DType dtype);
  /// Whether their zeros are 16-bit, as the tensor cores need. Fractions in f32 are not.
  static bool suit_tensor_cores(std::span<const TensorSpec> weights, DType dtype);
  /// Nothing unless they suit, and are constants that nothing else in the group reads.
  static std::optional<PackedInputs> of(const Group& group, const Node& reader);

  const PackedLayout& layout() const { return layout_; }
  int64_t tiles() const { return ceil_div(n_, 8); }
  int64_t steps() const { return layout_.steps(static_cast<int>(k_)); }
  /// These two as a kernel spells them.
  std::string format() const;
  std::string zero_type() const { return zeros_ ? cat(*zeros_) : "void"; }

  void bind(Writer& writer, PackedOperands& operands) const;
  /// Loads a kernel that reads them, with its packings.
  std::unique_ptr<Kernel> load_reader(KernelSpec spec, DeviceImpl& device) const;

 private:
  PackedInputs() = default;

  Packing packing(size_t operand, DeviceImpl& device) const;

  const Group* group_ = nullptr;
  std::vector<NodeId> operands_;
  BlockFormat format_;
  PackedLayout layout_{};
  DType dtype_ = DType::f32;
  std::optional<DType> zeros_;
  int64_t n_ = 0, k_ = 0;
};

}  // namespace rabbet::detail::cuda
