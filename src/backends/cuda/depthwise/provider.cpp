// Depthwise convolutions, with any elementwise work after them.
#include "backends/cuda/backend.h"
#include "backends/cuda/depthwise/tiling.h"
#include "backends/cuda/runtime/compiler.h"

namespace rabbet::detail::cuda {
namespace {

Program write_program(const Group& group, const PlanarConv& conv, const DepthwiseTiling& tiling,
                      const DeviceProperties& device) {
  Writer writer(group);
  const std::string kernel =
      writer.field(cat("Depthwise<", conv.input().dtype, ", ", group.output(0).dtype, ", Slide", conv.rows.spelled(),
                       ", Slide", conv.columns.spelled(), ", DepthwiseTile{",
                       join(Shape{tiling.lanes, tiling.columns, tiling.channels, tiling.teams, tiling.stages,
                                  channels_in_a_copy(conv)},
                            ", "),
                       "}, ", spelled(conv.weight().as<Input>().constant), '>'),
                   "depthwise");
  const Shape blocks = tiling.blocks(conv);
  conv.write_planes(writer);
  writer.box(blocks);
  writer.words({tiling.strip_rows});
  writer.slot(Program::Slot::backward);
  conv.write_call(writer, kernel, tiling.lanes);
  Program program = writer.finish(
      {"depthwise/device/depthwise.cuh"}, {.most_threads = tiling.threads(), .awaits_by_itself = true},
      {{element_count(blocks), 1, tiling.threads(), static_cast<size_t>(tiling.shared_bytes(conv, device))}});
  program.takes_most_shared_memory = true;
  return program;
}

class DepthwiseProvider final : public Provider {
 public:
  std::string_view name() const override { return "depthwise"; }
  std::string version() const override { return compiler_version(); }

  Fit accepts(const Group& group, const Target& target) const override {
    if (!group.anchored_by<Conv>() || group.anchor()->as<Conv>().groups == 1) return Fit::declined();
    if (target.compute_capability < 80) return Fit::declined("it needs sm_80 or later");
    const std::optional<PlanarConv> conv = PlanarConv::of(group);
    if (!conv) return Fit::declined(PlanarConv::requirement);
    if (conv->weight().shape[1] != 1 || conv->filters() != conv->channels())
      return Fit::declined("each channel must have one filter of its own");
    if (compute_type(conv->input().dtype) != DType::f32) return Fit::declined("it takes f16, bf16 and f32");
    if (channels_in_a_copy(*conv) == 0)
      return Fit::declined("the channels must come last, and fill whole 4-byte words");
    if (!DepthwiseTiling().fits(*conv)) return Fit::declined("the filter does not fit in a thread's registers");
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    std::vector<std::string> names;
    for (const DepthwiseTiling& tiling : depthwise_tilings(*PlanarConv::of(group), device.properties(), effort))
      names.push_back(tiling.name());
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const PlanarConv conv = *PlanarConv::of(group);
    const DepthwiseTiling tiling = DepthwiseTiling::named(candidate);
    if (!tiling.fits(conv)) fail("the tile ", candidate, " does not fit this convolution");
    return load(write_program(group, conv, tiling, device.properties()), device);
  }
};

}  // namespace

const Provider& depthwise_provider() {
  static const auto* const instance = new DepthwiseProvider;
  return *instance;
}

}  // namespace rabbet::detail::cuda
