// The library's entry, the factory that it hands to onnxruntime, and a session's provider.
#include <span>
#include <utility>

#include "claims.h"
#include "part.h"

namespace rabbet::plugin {
namespace {

/// onnxruntime keeps a provider's options among the session's, under the provider's name in lower case.
Settings settings_in(const OrtSessionOptions* session) {
  constexpr std::string_view prefix = "ep.rabbetexecutionprovider.";
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  Settings settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(prefix)) settings[key.substr(prefix.size())] = value;
  }
  return settings;
}

/// Early releases of onnxruntime 1.24 number the parts from 0 each time that they ask for some, and then refuse the
/// names that clash.
bool repeats_names = false;

/// onnxruntime expands any other node, such as SequenceMap, and then no longer knows the parts inside it.
bool keeps_its_subgraphs(Ort::ConstNode node) {
  const std::string type = node.GetOperatorType();
  return node.GetDomain().empty() && (type == "If" || type == "Loop" || type == "Scan");
}

/// A bad option fails once a part is compiled. Any earlier, onnxruntime's Python package would go on without Rabbet.
Owned<RabbetOptions> options_if_valid(const Settings& settings) try {
  return options_from(settings);
} catch (const std::runtime_error&) {
  return nullptr;
}

class Provider : public OrtEp {
 public:
  Provider(Settings settings, const OrtLogger* logger)
      : OrtEp{}, settings_(std::move(settings)), options_(options_if_valid(settings_)), logger_(logger) {
    unseen_labels_ = labels_in(settings_["keep_f32"]);
    ort_version_supported = api_version;
    GetName = [](const OrtEp*) noexcept { return provider_name; };
    GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
      return status_of([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), support); });
    };
    Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, std::size_t count,
                 OrtNodeComputeInfo** parts, OrtNode**) noexcept {
      return status_of([&] { static_cast<Provider*>(self)->compile(graphs, fused, {parts, count}); });
    };
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** parts, std::size_t count) noexcept {
      for (OrtNodeComputeInfo* part : std::span(parts, count)) delete static_cast<Part*>(part);
    };
  }

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) {
    for (const Ort::ConstNode& node : graph.GetNodes()) unseen_labels_.erase(label_of(node));
    const Ort::ConstNode parent = graph.GetParentNode();
    if (parent == nullptr) note_main_graph(graph);
    if (parent != nullptr && !keeps_its_subgraphs(parent)) return;
    if (repeats_names && (parent != nullptr || has_parts_)) return;
    const OrtNodeFusionOptions fusion{.ort_version_supported = api_version, .drop_constant_initializers = true};
    for (const std::vector<const OrtNode*>& nodes : claimed_groups(graph, options_.get(), logger_))
      Ort::ThrowOnError(
          Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &fusion));
  }

  /// It comes after its subgraphs.
  void note_main_graph(Ort::ConstGraph graph) {
    for (const Ort::ConstValueInfo& input : graph.GetInputs()) {
      const Ort::ConstTypeInfo type = input.TypeInfo();
      // onnxruntime takes any shape for a scalar.
      const bool has_axes =
          type.GetONNXType() == ONNX_TYPE_TENSOR && type.GetTensorTypeAndShapeInfo().GetDimensionsCount() > 0;
      if (input.IsRequiredGraphInput() && has_axes) model_inputs_.insert(input.GetName());
    }
    for (const std::string& label : std::exchange(unseen_labels_, {}))
      log(logger_, ORT_LOGGING_LEVEL_WARNING,
          "there is no node '" + label +
              "' to keep in f32. onnxruntime may have merged it: see graph_optimization_level");
  }

  void compile(const OrtGraph** graphs, const OrtNode** fused, std::span<OrtNodeComputeInfo*> parts) {
    has_parts_ = true;
    std::vector<std::unique_ptr<Part>> made;  // so that a failure hands over none
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Ort::ConstGraph graph(graphs[i]);
      made.push_back(std::make_unique<Part>(graph, Ort::ConstNode(fused[i]), model_inputs_, settings_));
      log(logger_, ORT_LOGGING_LEVEL_INFO,
          "a part of " + std::to_string(graph.GetNodes().size()) + " nodes runs on " + made.back()->device());
    }
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = made[i].release();
  }

  Settings settings_;
  Owned<RabbetOptions> options_;
  const OrtLogger* logger_;
  bool has_parts_ = false;
  std::set<std::string> model_inputs_;
  std::set<std::string> unseen_labels_;  ///< Of keep_f32.
};

/// Rabbet finds its GPUs through the driver, where onnxruntime may see none, and takes tensors in the host's memory.
/// So its one device is onnxruntime's CPU, and the option `device` says where the work is done.
OrtStatus* offer_device(OrtEpFactory* factory, const OrtHardwareDevice* const* hardware, std::size_t count,
                        OrtEpDevice** devices, std::size_t room, std::size_t* offered) noexcept {
  *offered = 0;
  return status_of([&] {
    for (const OrtHardwareDevice* one : std::span(hardware, count)) {
      if (room == 0 || Ort::ConstHardwareDevice(one).Type() != OrtHardwareDeviceType_CPU) continue;
      Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, one, nullptr, nullptr, devices));
      *offered = 1;
      return;
    }
  });
}

/// onnxruntime calls the allocators' and the streams' entries without asking whether they are there.
OrtEpFactory* new_factory() {
  auto* const factory = new OrtEpFactory{.ort_version_supported = api_version};
  factory->GetName = [](const OrtEpFactory*) noexcept { return provider_name; };
  factory->GetVendor = [](const OrtEpFactory*) noexcept { return "Rabbet"; };
  factory->GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
  factory->GetVersion = [](const OrtEpFactory*) noexcept { return rabbet_version(); };
  factory->GetSupportedDevices = offer_device;
  factory->CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, std::size_t,
                         const OrtSessionOptions* session, const OrtLogger* logger, OrtEp** provider) noexcept {
    return status_of([&] { *provider = std::make_unique<Provider>(settings_in(session), logger).release(); });
  };
  factory->ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
  factory->CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                                OrtAllocator** allocator) noexcept { return status_of([&] { *allocator = nullptr; }); };
  factory->ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory->CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept {
    return status_of([&] { *transfer = nullptr; });
  };
  factory->IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

void pass_warning_on(const char* message, void* logger) {
  log(static_cast<const OrtLogger*>(logger), ORT_LOGGING_LEVEL_WARNING, message);
}

}  // namespace
}  // namespace rabbet::plugin

// NOLINTBEGIN(readability-identifier-naming): onnxruntime looks these up
extern "C" OrtStatus* CreateEpFactories(const char* /*registration*/, const OrtApiBase* base, const OrtLogger* logger,
                                        OrtEpFactory** factories, std::size_t room, std::size_t* count) noexcept {
  using namespace rabbet::plugin;
  const OrtApi* const api = base->GetApi(api_version);
  if (api == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "Rabbet needs onnxruntime 1.24 or later");
  Ort::InitApi(api);
  repeats_names = std::string_view(base->GetVersionString()).starts_with("1.24.");
  return status_of([&] {
    if (room == 0) throw std::runtime_error("there is no room for Rabbet's factory");
    check(rabbet_set_warning_handler(pass_warning_on, const_cast<OrtLogger*>(logger)));
    factories[0] = new_factory();
    *count = 1;
  });
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) noexcept {
  using namespace rabbet::plugin;
  delete factory;
  return status_of([] { check(rabbet_set_warning_handler(nullptr, nullptr)); });  // this library is about to go
}
// NOLINTEND(readability-identifier-naming)
