// The one way from a public function to work: inside `compile` it is recorded, and otherwise it runs as a small plan,
// which a repeat finds with one hash lookup.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "api/size_tracker.h"
#include "api/sizes.h"
#include "api/tensor_impl.h"
#include "core/key.h"

namespace rabbet::detail {

using Operands = std::span<const Tensor>;

/// Runs or records one primitive or composite. A view of a real tensor launches nothing.
Tensor dispatch(const Op& op, Operands operands);
inline Tensor dispatch(const Op& op, std::initializer_list<Tensor> operands) {
  return dispatch(op, Operands(operands.begin(), operands.size()));
}
/// A view whose numbers are the examples of these.
Tensor dispatch(const Op& view, const Tensor& x, const GivenSizes& given);
/// `device` is for a primitive without a tensor among its operands.
std::vector<Tensor> dispatch_several(const Op& op, Operands operands, DeviceImpl* device = nullptr);
/// Writes an elementwise result to `out`, which it may overlap, converted to its dtype.
void dispatch_into(const Tensor& out, const Elementwise& op, Operands operands);

/// The one that all the operands are on, and that `device` is unless it is null. Numbers alone give the CPU.
DeviceImpl& common_device(std::string_view name, Operands operands, DeviceImpl* device = nullptr);

/// A copy with these dense strides.
Tensor copy_with_strides(const Tensor& x, const Strides& strides);

/// An operation that is traced as others at once, unlike a composite, and run eagerly as one plan.
struct Fused {
  std::string_view name;
  Key parameters;                ///< All that the body depends on, besides its operands.
  DeviceImpl* device = nullptr;  ///< For one without a tensor among its operands.
};

using FusedBody = std::function<Tensor(Operands)>;

Tensor dispatch(const Fused& fused, std::initializer_list<Tensor> operands, const FusedBody& body);

}  // namespace rabbet::detail
