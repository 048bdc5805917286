// The kernels of the cpu_fused provider, one for each form of group.
#pragma once

#include "plan/provider.h"

namespace rabbet::detail::cpu {

/// Of elementwise nodes and any fetches but scatters.
std::unique_ptr<Kernel> make_map(const Group& group);
/// Of one input, to another type and layout.
std::unique_ptr<Kernel> make_copy(const Node& from, DType dtype, const Strides& strides);
/// Of a map with scatters in it.
std::unique_ptr<Kernel> make_scatter(const Group& group);
std::unique_ptr<Kernel> make_reduction(const Group& group);
std::unique_ptr<Kernel> make_append(const Group& group);
std::unique_ptr<Kernel> make_scan(const Group& group);
std::unique_ptr<Kernel> make_argsort(const Group& group);

/// Makes a node read its value from a new last input, in its compute type, where another kernel will have put it.
void replace_by_input(Group& group, NodeId id, Strides strides);

/// The inputs that only elementwise nodes and reductions read, if there is one output: it is written last.
std::vector<size_t> overwritable_inputs(const Group& group);

/// The axes of `order` that are, or are not, among `axes`.
Axes axes_among(Axes order, const Axes& axes, bool among);

}  // namespace rabbet::detail::cpu
