// GEMMs, and the pointwise convolutions that are one, with a bias, a residual and an activation fused. Also the
// GEMMs in the steps of a large recurrence.
#include <algorithm>
#include <limits>

#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/stepwise_recurrence.h"
#include "backends/cuda/cublaslt/problem.h"

namespace rabbet::detail::cuda {
namespace {

constexpr size_t usual_workspace = size_t{32} << 20;
constexpr std::string_view no_workspace = "no-workspace";

/// Candidates are named by their place in the heuristic's list, which carries over to other sizes.
std::string name_at(size_t place) { return cat("choice", place + 1); }

class LtKernel final : public Kernel {
 public:
  LtKernel(const Group& group, DeviceImpl& device, const std::string& candidate) : problem_(group, device) {
    const auto choices = problem_.suggestions(candidate == no_workspace ? 0 : usual_workspace);
    size_t place = 0;
    while (candidate != no_workspace && place < choices.size() && name_at(place) != candidate) ++place;
    if (place == choices.size()) fail("the heuristic has no such choice");
    choice_ = choices[place];
    workspace_bytes = choice_.workspaceSize;

    const NodeId residual = cublaslt_epilogue(group).value_or(LinearEpilogue{}).residual;
    if (residual != no_node && !contains(group.anchor()->operands, residual))
      overwritable = {group.input_index(residual)};
  }

  void launch(const Launch& launch) const override { problem_.launch(choice_, launch); }

 private:
  LtProblem problem_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

class LtProvider final : public Provider {
 public:
  std::string_view name() const override { return "cublaslt"; }
  std::string version() const override { return cublaslt_version(); }
  bool is_library() const override { return true; }
  bool knows_quantized(const Op& op) const override { return widens(op); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (group.anchored_by<Recurrence>()) return {};
    const Node* anchor = group.anchor();
    if (anchor == nullptr || anchor->role() != Role::contraction) return Fit::declined();
    const std::optional<Gemm> gemm = as_gemm(group);
    if (!gemm)
      return Fit::declined(anchor->is<Conv>() ? "only a 1x1 convolution with stride 1, channels last, is a GEMM"
                                              : "the result's layout is not a matrix's");
    if (widens(anchor->op) && !is_bare_library_product(group)) return Fit::declined(std::string(bare_products_only));
    if (!widens(anchor->op) && !is_floating(anchor->dtype))
      return Fit::declined(cat("it has no ", anchor->dtype, " GEMM"));
    if (std::max({gemm->batch, gemm->m, gemm->n, gemm->k, gemm->a.leading_dimension(), gemm->b.leading_dimension(),
                  gemm->c.leading_dimension()}) > std::numeric_limits<int>::max()) {
      return Fit::declined("a size does not fit in 32 bits");
    }
    const std::optional<LinearEpilogue> epilogue = cublaslt_epilogue(group);
    if (!epilogue) return Fit::declined("it fuses only a bias, a residual and a ReLU or tanh GELU");
    const Node& result = group.output(0);
    if (result.dtype != anchor->dtype && result.dtype != DType::f32)
      return Fit::declined("the result needs the operands' dtype, or f32");
    if (anchor->dtype == DType::f64 && (epilogue->bias != no_node || epilogue->activation != nullptr))
      return Fit::declined("it has no f64 epilogue");
    if (epilogue->bias != no_node && !gemm->c.row_major()) return Fit::declined("a bias needs a row-major result");
    for (const NodeId id : {epilogue->bias, epilogue->residual}) {
      if (id != no_node && (group.graph[id].dtype != result.dtype || group.graph[id].alignment < vector_bytes))
        return Fit::declined("a bias or a residual needs the result's dtype, and 16-byte alignment");
    }
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    if (group.anchored_by<Recurrence>()) return {"stepwise"};
    auto choices = LtProblem(group, device).suggestions(usual_workspace);
    if (effort != Tune::full && choices.size() > 6) choices.resize(6);
    std::vector<std::string> names;
    while (names.size() < choices.size()) names.push_back(name_at(names.size()));
    if (!choices.empty() && std::ranges::all_of(choices, [](const auto& choice) { return choice.workspaceSize > 0; }))
      names.emplace_back(no_workspace);
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    if (group.anchored_by<Recurrence>()) return build_stepwise(group, device, *this);
    return std::make_unique<LtKernel>(group, device, candidate);
  }
};

}  // namespace

const Provider& cublaslt_provider() { return immortal<LtProvider>(); }

}  // namespace rabbet::detail::cuda
