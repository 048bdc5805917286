// Runs the caller's own kernels as steps of a plan.
#include "backends/cuda/backend.h"
#include "backends/cuda/custom/module.h"

namespace rabbet::detail::cuda {
namespace {

class CustomKernel final : public Kernel {
 public:
  explicit CustomKernel(const Group& group)
      : call_(std::static_pointer_cast<const KernelCall>(group.anchor()->as<Custom>().routine)),
        results_(call_->results.size()) {
    for (const NodeId operand : group.anchor()->operands) operands_.push_back(group.input_index(operand));
    for (size_t i = 0; i < group.graph.outputs.size(); ++i) results_[group.output(i).as<Pick>().index].output = i;
    for (size_t i = 0; i < results_.size(); ++i) {
      if (results_[i].output != KernelParameter::none) continue;
      results_[i].workspace_offset = workspace_bytes;
      workspace_bytes += round_up(byte_count(call_->results[i]), Arena::alignment);
    }
  }

  void launch(const Launch& launch) const override {
    std::vector<void*> addresses;
    for (const KernelParameter& parameter : call_->parameters) {
      void*& address = addresses.emplace_back();
      if (parameter.operand != KernelParameter::none)
        address = const_cast<void*>(launch.inputs[operands_[parameter.operand]]);
      if (parameter.result != KernelParameter::none) {
        const Result& result = results_[parameter.result];
        void* memory = result.output != KernelParameter::none
                           ? launch.outputs[result.output]
                           : static_cast<char*>(launch.workspace) + result.workspace_offset;
        const size_t bytes = byte_count(call_->results[parameter.result]);
        if (parameter.operand != KernelParameter::none && bytes > 0) launch.stream.copy(memory, address, bytes);
        address = memory;
      }
    }
    call_->module->launch(*call_, addresses, launch.stream);
  }

 private:
  /// One that nothing reads still needs memory to be written to.
  struct Result {
    size_t output = KernelParameter::none;
    size_t workspace_offset = 0;
  };

  std::shared_ptr<const KernelCall> call_;
  std::vector<size_t> operands_;
  std::vector<Result> results_;
};

class CustomProvider final : public Provider {
 public:
  std::string_view name() const override { return "custom"; }
  std::string version() const override { return cat("driver ", driver_version()); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    return group.anchored_by<Custom>() && !group.anchor()->as<Custom>().routine->is_collective ? Fit{}
                                                                                               : Fit::declined();
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device,
                                const std::string& /*candidate*/) const override {
    const DeviceImpl& home = static_cast<const KernelCall&>(*group.anchor()->as<Custom>().routine).module->device();
    if (&home != &device) fail("its module was loaded on ", home.name());
    return std::make_unique<CustomKernel>(group);
  }
};

}  // namespace

const Provider& custom_provider() { return immortal<CustomProvider>(); }

}  // namespace rabbet::detail::cuda
