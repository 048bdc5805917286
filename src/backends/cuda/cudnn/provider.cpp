// Convolutions, with a bias, a residual and an activation fused.
#include <algorithm>
#include <array>

#include "backends/cuda/backend.h"
#include "backends/cuda/cudnn/conv_graph.h"
#include "backends/cuda/cudnn/engines.h"

namespace rabbet::detail::cuda {
namespace {

constexpr size_t oldest_version = 91400;

class CudnnKernel final : public Kernel {
 public:
  explicit CudnnKernel(Descriptor plan) : plan_(std::move(plan)) {
    workspace_bytes = plan_.read<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  }

  void launch(const Launch& launch) const override {
    std::vector<void*> addresses;
    std::vector<int64_t> ids;
    for (const void* input : launch.inputs) addresses.push_back(const_cast<void*>(input));
    addresses.push_back(launch.outputs[0]);
    while (ids.size() < addresses.size()) ids.push_back(tensor_id(ids.size()));

    const auto handle = cudnn_handles().lease(launch.stream.device());
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, launch.workspace)
        .finalize();
    RABBET_CUDNN(cudnnSetStream, handle.get(), as_cuda(launch.stream).handle());
    const std::scoped_lock lock(mutex_);
    RABBET_CUDNN(cudnnBackendExecute, handle.get(), plan_.get(), pack.get());
  }

 private:
  Descriptor plan_;
  mutable std::mutex mutex_;  ///< A plan keeps state while it launches.
};

class CudnnProvider final : public Provider {
 public:
  std::string_view name() const override { return "cudnn"; }
  bool is_library() const override { return true; }

  std::string version() const override {
    const size_t version = RABBET_SYMBOL(cudnn, cudnnGetVersion)();
    const std::string text = cat(version / 10000, '.', version / 100 % 100, '.', version % 100);
    if (version < oldest_version) fail("cuDNN ", text, " is too old: Rabbet needs 9.14 or later");
    return text;
  }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (!group.anchored_by<Conv>()) return Fit::declined();
    const Node& conv = *group.anchor();
    if (!is_floating(conv.dtype)) return Fit::declined(cat("it has no ", conv.dtype, " convolution"));
    const std::optional<LinearEpilogue> epilogue = cudnn_epilogue(group);
    if (!epilogue) return Fit::declined("it fuses only a bias, a residual and a common activation");
    // Its fused depthwise kernels are some 15 times slower than its plain ones.
    const bool depthwise = conv.as<Conv>().groups > 1 && group.graph.operand(conv, 1).shape[1] == 1;
    if (!epilogue->is_empty() && (conv.dtype == DType::f64 || conv.as<Conv>().transposed || depthwise))
      return Fit::declined("it fuses nothing into this kind of convolution");

    const std::array tensors{&group.graph.operand(conv, 0), &group.graph.operand(conv, 1), &group.output(0)};
    const auto all_are = [&](auto has_layout) {
      return std::ranges::all_of(tensors, [&](const Node* node) { return has_layout(node->shape, node->strides); });
    };
    if (!all_are(is_channels_last) && !all_are(is_row_major)) return Fit::declined("its tensors need one dense layout");
    // Wrong results are reported well before 2^31.
    if (std::ranges::any_of(tensors, [](const Node* node) { return node->size() >= int64_t{3} << 29; }))
      return Fit::declined("a tensor has too many elements");
    for (const std::vector<NodeId>* operands : {&group.graph.inputs, &group.graph.outputs}) {
      for (const NodeId id : *operands) {
        if (group.graph[id].dtype != conv.dtype) return Fit::declined("its tensors need one dtype");
        if (group.graph[id].alignment < vector_bytes) return Fit::declined("its tensors need 16-byte alignment");
      }
    }
    const size_t roles =
        2 + static_cast<size_t>(epilogue->bias != no_node) + static_cast<size_t>(epilogue->residual != no_node);
    if (group.graph.inputs.size() != roles) return Fit::declined("a tensor may appear only once");
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const auto handle = cudnn_handles().lease(device);
    const Descriptor graph = conv_graph(group, handle.get());
    const bool exact_f32 = group.anchor()->dtype == DType::f32 && !group.allow_tf32;
    std::vector<std::string> names =
        suggested_engines(graph, CUDNN_HEUR_MODE_A, exact_f32, effort == Tune::full ? 48 : 10);
    const auto add = [&](cudnnBackendHeurMode_t mode) {
      for (std::string& name : suggested_engines(graph, mode, exact_f32, 8)) {
        if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
      }
    };
    if (effort == Tune::full) add(CUDNN_HEUR_MODE_B);
    if (effort == Tune::full || names.size() < 4) add(CUDNN_HEUR_MODE_FALLBACK);
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const auto handle = cudnn_handles().lease(device);
    auto kernel =
        std::make_unique<CudnnKernel>(execution_plan(conv_graph(group, handle.get()), candidate, handle.get()));
    // Such an engine unfolds the whole image into memory, which is never worth it.
    if (kernel->workspace_bytes >
        std::max(0x1p28, 2 * group.volume() * static_cast<double>(size_of(group.anchor()->dtype)))) {
      fail("it needs ", format_bytes(kernel->workspace_bytes), " of workspace, far more than its tensors");
    }
    return kernel;
  }
};

}  // namespace

const Provider& cudnn_provider() {
  static const auto* const instance = new CudnnProvider;
  return *instance;
}

}  // namespace rabbet::detail::cuda
