// Kernels that are written for each group, and compiled by NVRTC.
#include <algorithm>
#include <array>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/short_transform.h"
#include "backends/cuda/codegen/stepwise_recurrence.h"
#include "backends/cuda/generated/generate.h"
#include "backends/cuda/generated/slab_layout.h"
#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

struct Variant {
  std::string_view name;
  int64_t persistent_blocks = 0;  ///< For an SM, or 0 for the general kernel.
  bool takes_most_shared_memory = false;
};

constexpr std::array variants{Variant{"default"},
                              Variant{"small-cache", 0, true},
                              Variant{"persistent4", 4, true},
                              Variant{"persistent2", 2, true},
                              Variant{"persistent8", 8, true},
                              Variant{"persistent4-large-cache", 4}};

/// With so many blocks for an SM.
constexpr std::array<std::string_view, 3> column_variants{"columns4", "columns2", "columns8"};

/// With so many elements for a thread.
constexpr std::array<std::string_view, 2> vector_variants{"vector4", "vector2"};

/// Such as an optimiser's update. A 16-bit gradient would give each thread 32 bytes of every other tensor, and eight
/// divisions in a row.
bool updates_f32(const Group& group) {
  const auto is_f32 = [&](NodeId id) { return group.graph[id].dtype == DType::f32; };
  return group.anchor() == nullptr && group.graph.outputs.size() > 1 &&
         std::ranges::all_of(group.graph.outputs, is_f32);
}

constexpr std::string_view wide_slabs = "slabs";
constexpr std::string_view narrow_slabs = "narrow-slabs";

class GeneratedProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "generated"; }

  bool keeps(const Op& composite, std::span<const TensorSpec> operands, const Target& target) const override {
    if (std::holds_alternative<ConvWeightGradient>(composite) || std::holds_alternative<PoolPosition>(composite) ||
        std::holds_alternative<Unpool>(composite))
      return true;
    return std::holds_alternative<Attention>(composite) && suits_attention(operands, target) &&
           !is_better_unfused(operands, target);
  }

  bool knows_quantized(const Op& op) const override { return widens(op); }

  Fit accepts(const Group& group, const Target& target) const override {
    const Node* anchor = group.anchor();
    if (group.has_several_results()) return Fit::declined();
    if (group.anchored_by<Attention>() && !suits_attention(group.graph.specs_of(anchor->operands), target))
      return Fit::declined();
    if (anchor != nullptr && (anchor->role() == Role::contraction || anchor->is<ConvWeightGradient>()))
      return {Fit::last_resort};
    if (group.anchored_by<Recurrence>() || (group.anchored_by<Fft>() && !is_short_transform(group)))
      return {Fit::last_resort};
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune /*effort*/) const override {
    const bool has_16bit_floats = std::ranges::any_of(group.graph.nodes, is_16bit_float, &Node::dtype);
    if (sums_columns(group)) return {column_variants.begin(), column_variants.end()};
    std::vector<std::string> names{"default"};
    const bool persists = has_16bit_floats && can_persist(group);
    for (const Variant& variant : std::span(variants).subspan(1)) {
      if (has_16bit_floats && device.target().has_pdl && (variant.persistent_blocks == 0 || persists))
        names.emplace_back(variant.name);
    }
    if (has_16bit_floats && updates_f32(group))
      names.insert(names.end(), vector_variants.begin(), vector_variants.end());
    for (const std::string_view name : {narrow_slabs, wide_slabs}) {
      const std::optional<SlabLayout> slabs = SlabLayout::of(group, device.target(), name == narrow_slabs);
      // The other kernels are slowest where they pass over short runs of channels several times.
      if (slabs) names.emplace(std::ranges::max(group.reduction_levels()) > 1 ? names.begin() : names.end(), name);
    }
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    if (group.anchored_by<Recurrence>()) return build_stepwise(group, device, *this);
    if (candidate == wide_slabs || candidate == narrow_slabs) {
      const std::optional<SlabLayout> slabs = SlabLayout::of(group, device.target(), candidate == narrow_slabs);
      if (!slabs) fail("these sizes have no such slabs");
      KernelSpec spec = generate_slabs(group, *slabs);
      spec.takes_most_shared_memory = device.target().has_pdl;
      return load(std::move(spec), device);
    }
    if (contains(column_variants, candidate) && sums_columns(group))
      return load(generate_reduction(group, device.properties().processors, candidate.back() - '0'), device);
    if (contains(vector_variants, candidate) && updates_f32(group)) {
      KernelSpec spec = generate_map(group, candidate.back() - '0');
      spec.takes_most_shared_memory = device.target().has_pdl;
      return load(std::move(spec), device);
    }
    const auto* variant = std::ranges::find(variants, candidate, &Variant::name);
    if (variant == variants.end() || (variant->persistent_blocks > 0 && !can_persist(group)))
      fail("it has no such kernel");
    const int processors = device.properties().processors;
    KernelSpec spec = variant->persistent_blocks > 0
                          ? generate_persistent(group, variant->persistent_blocks * processors)
                          : generate(group, processors);
    spec.takes_most_shared_memory = variant->takes_most_shared_memory;
    return load(std::move(spec), device);
  }
};

}  // namespace

KernelSpec generate(const Group& group, int processors) {
  if (group.anchored_by<Reduce>()) return generate_reduction(group, processors);
  if (group.anchored_by<Scan>()) return generate_scan(group, processors);
  if (group.anchored_by<ArgSort>()) return generate_sort(group);
  if (group.anchored_by<Attention>()) return generate_attention(group, processors);
  if (group.anchored_by<Append>()) return generate_append(group);
  if (group.anchored_by<Fft>()) return generate_dft(group);
  return generate_map(group);
}

const Provider& generated_provider() { return immortal<GeneratedProvider>(); }

}  // namespace rabbet::detail::cuda
