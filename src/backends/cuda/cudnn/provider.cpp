// Convolutions, with a bias, a residual and an activation fused, their weights' gradients, and attention.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/cudnn/engines.h"
#include "backends/cuda/cudnn/graphs.h"

namespace rabbet::detail::cuda {
namespace {

constexpr size_t first_with_attention = 91400;

Descriptor graph_of(const Group& group, cudnnHandle_t handle) {
  if (!group.anchored_by<Attention>()) return conv_graph(group, handle);
  if (RABBET_SYMBOL(cudnn, cudnnGetVersion)() < first_with_attention) fail("its attention needs version 9.14");
  return attention_graph(group, handle);
}

class CudnnKernel final : public Kernel {
 public:
  CudnnKernel(const Group& group, Descriptor plan) : plan_(std::move(plan)) {
    if (group.anchored_by<Attention>()) scale_ = static_cast<float>(group.anchor()->as<Attention>().scale);
    workspace_bytes = plan_.read<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  }

  void launch(const Launch& launch) const override {
    std::vector<void*> addresses;
    std::vector<int64_t> ids;
    for (const void* input : launch.inputs) addresses.push_back(const_cast<void*>(input));
    addresses.push_back(launch.outputs[0]);
    alignas(vector_bytes) float scale = scale_.value_or(0);
    if (scale_) addresses.push_back(&scale);
    while (ids.size() < addresses.size()) ids.push_back(tensor_id(ids.size()));

    const auto handle = cudnn_handles().lease(launch.stream);
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, launch.workspace)
        .finalize();
    const std::scoped_lock lock(mutex_);
    RABBET_CUDNN(cudnnBackendExecute, handle.get(), plan_.get(), pack.get());
  }

 private:
  Descriptor plan_;
  std::optional<float> scale_;
  mutable std::mutex mutex_;  ///< A plan keeps state while it launches.
};

class CudnnProvider final : public Provider {
 public:
  std::string_view name() const override { return "cudnn"; }
  bool is_library() const override { return true; }

  std::string version() const override {
    const size_t version = RABBET_SYMBOL(cudnn, cudnnGetVersion)();
    return cat(version / 10000, '.', version / 100 % 100, '.', version % 100, " for CUDA ",
               RABBET_SYMBOL(cudnn, cudnnGetCudartVersion)() / 1000);
  }

  bool knows_quantized(const Op& op) const override { return widens(op); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (group.anchored_by<Attention>()) return attention_fit(group);
    return group.anchored_by<Conv>() || group.anchored_by<ConvWeightGradient>() ? conv_fit(group) : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const auto handle = cudnn_handles().lease(device);
    const Descriptor graph = graph_of(group, handle.get());
    const bool exact_f32 = group.graph.operand(*group.anchor(), 0).dtype == DType::f32 && !group.allow_tf32;
    // Each attention engine takes a second to compile.
    if (group.anchored_by<Attention>())
      return suggested_engines(graph, CUDNN_HEUR_MODE_A, false, effort == Tune::full ? 8 : 2);
    std::vector<std::string> names =
        suggested_engines(graph, CUDNN_HEUR_MODE_A, exact_f32, effort == Tune::full ? 48 : 10);
    const auto add = [&](cudnnBackendHeurMode_t mode) {
      for (std::string& name : suggested_engines(graph, mode, exact_f32, 8)) {
        if (!contains(names, name)) names.push_back(std::move(name));
      }
    };
    if (effort == Tune::full) add(CUDNN_HEUR_MODE_B);
    if (effort == Tune::full || names.size() < 4) add(CUDNN_HEUR_MODE_FALLBACK);
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const auto handle = cudnn_handles().lease(device);
    auto kernel =
        std::make_unique<CudnnKernel>(group, execution_plan(graph_of(group, handle.get()), candidate, handle.get()));
    // Such an engine writes the whole im2col matrix to memory, which is never worth it.
    if (kernel->workspace_bytes >
        std::max(0x1p28, 2 * group.volume() * static_cast<double>(size_of(group.anchor()->dtype)))) {
      fail("it needs ", format_bytes(kernel->workspace_bytes), " of workspace, far more than its tensors");
    }
    return kernel;
  }
};

}  // namespace

const Provider& cudnn_provider() { return immortal<CudnnProvider>(); }

}  // namespace rabbet::detail::cuda
