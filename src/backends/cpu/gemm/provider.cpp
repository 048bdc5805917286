// Rabbet's own convolutions and matrix products, for every type and layout, recurrences, and a decoder's attention.
#include "backends/cpu/cpu.h"
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/gemm/panels.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

/// With few tiles, its larger filters cost more to read than it saves.
bool winograd_pays(const Group& group) {
  const Node& node = *group.anchor();
  return node.size() / node.shape[1] >= 100 && group.graph.operand(node, 0).shape[1] >= 32;
}

/// Whether several blocks of rows would each pack the same weights.
bool has_many_rows(const Group& group) {
  const Node& node = *group.anchor();
  const Node& weights = group.graph.operand(node, 1);
  if (node.is<Conv>()) return node.size() / node.shape[1] > 256;
  if (node.is<PackedMatMul>()) return node.size() / node.shape.back() > 256;
  return node.size() / (weights.size() / group.graph.operand(node, 0).shape.back()) > 256;
}

class GemmProvider final : public Provider {
 public:
  std::string_view name() const override { return "cpu_gemm"; }
  std::string version() const override { return rabbet::version(); }

  bool keeps(const Op& composite, std::span<const TensorSpec> operands, const Target& /*target*/) const override {
    if (const auto* packed = std::get_if<PackedMatMul>(&composite))
      return suits_codes(packed->format, operands[0].dtype);
    return std::holds_alternative<Attention>(composite) && suits_attention(operands);
  }

  bool knows_quantized(const Op& /*op*/) const override { return true; }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (group.anchored_by<Attention>() || group.anchored_by<Recurrence>()) return {};
    if (group.anchored_by<PackedMatMul>() &&
        !suits_codes(group.anchor()->as<PackedMatMul>().format, group.anchor()->dtype))
      return Fit::declined("it needs sums in f32, and blocks of whole 32-bit words");
    return group.anchor() != nullptr && group.anchor()->role() == Role::contraction ? Fit{} : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& /*device*/, Tune /*effort*/) const override {
    if (group.anchored_by<Attention>()) return {"attention"};
    if (group.anchored_by<Recurrence>()) return {"recurrence"};
    const bool packable = has_constant_panels(group);
    if (!packable && has_many_rows(group) && is_quantized(group.anchor()->op)) return {"packed", "blocked"};
    if (is_quantized(group.anchor()->op)) return {"blocked"};
    if (suits_depthwise(group)) {
      // The blocked product is far slower, but never needs room for a copy of the image.
      const Node& image = group.graph.operand(*group.anchor(), 0);
      if (image.dtype == DType::f32 && image.strides[1] == 1 && image.shape[1] > 1) return {"depthwise"};
      return {"depthwise", "blocked"};
    }
    if (suits_phases(group)) return {"phases", "blocked"};
    if (suits_dot(group)) {
      if (packable && group.anchor()->shape.back() > 1) return {"blocked", "dot"};
      return {"dot", "blocked"};
    }
    if (!packable && has_many_rows(group)) return {"packed", "blocked"};
    if (!suits_winograd(group)) return {"blocked"};
    if (winograd_pays(group)) return {"winograd", "blocked"};
    return {"blocked", "winograd"};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& /*device*/,
                                const std::string& candidate) const override {
    if (group.anchored_by<Attention>()) return make_attention(group);
    if (group.anchored_by<Recurrence>()) return make_recurrence(group);
    if (candidate == "blocked" || candidate == "packed") return make_blocked_product(group, candidate == "packed");
    if (is_quantized(group.anchor()->op)) fail("cpu_gemm: ", candidate, " does not apply to a quantised product");
    if (candidate == "phases" && suits_phases(group)) return make_phases(group);
    if (candidate == "dot" && suits_dot(group)) return make_dot(group);
    if (candidate == "winograd" && suits_winograd(group)) return make_winograd(group);
    if (candidate == "depthwise" && suits_depthwise(group)) return make_depthwise(group);
    fail("cpu_gemm: ", candidate, " does not apply to this ", name_of(group.anchor()->op));
  }
};

}  // namespace

const Provider& gemm_provider() { return immortal<GemmProvider>(); }

}  // namespace rabbet::detail::cpu
