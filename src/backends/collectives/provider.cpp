#include "backends/collectives/collective.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

class CollectiveKernel final : public Kernel {
 public:
  explicit CollectiveKernel(const Group& group)
      : collective_(std::static_pointer_cast<const Collective>(group.anchor()->as<Custom>().routine)) {
    for (const NodeId operand : group.anchor()->operands) places_.push_back({group.input_index(operand)});
    for (size_t i = 0; i < group.graph.outputs.size(); ++i) places_[group.output(i).as<Pick>().index].output = i;
    workspace_bytes = round_up(Transport::scratch_bytes, Arena::alignment);
    for (size_t i = 0; i < places_.size(); ++i) {
      if (places_[i].output) continue;
      places_[i].workspace_offset = workspace_bytes;
      workspace_bytes += round_up(byte_count(collective_->results[i]), Arena::alignment);
    }
  }

  void launch(const Launch& launch) const override {
    std::vector<const void*> inputs;
    std::vector<void*> outputs;
    for (const Place& place : places_) {
      inputs.push_back(launch.inputs[place.input]);
      outputs.push_back(place.output ? launch.outputs[*place.output]
                                     : static_cast<char*>(launch.workspace) + place.workspace_offset);
    }
    collective_->transport->run(*collective_, {inputs, outputs, launch.workspace, launch.stream});
  }

 private:
  /// A result that this rank does not read goes to the workspace, since another rank may read it.
  struct Place {
    size_t input = 0;
    std::optional<size_t> output;
    size_t workspace_offset = 0;
  };

  std::shared_ptr<const Collective> collective_;
  std::vector<Place> places_;
};

}  // namespace

Fit CollectiveProvider::accepts(const Group& group, const Target& /*target*/) const {
  return group.anchored_by<Custom>() && group.anchor()->as<Custom>().routine->is_collective ? Fit{} : Fit::declined();
}

std::unique_ptr<Kernel> CollectiveProvider::build(const Group& group, DeviceImpl& device,
                                                  const std::string& /*candidate*/) const {
  const DeviceImpl& home = static_cast<const Collective&>(*group.anchor()->as<Custom>().routine).transport->device();
  if (&home != &device) fail("its communicator is on ", home.name());
  return std::make_unique<CollectiveKernel>(group);
}

}  // namespace rabbet::detail
