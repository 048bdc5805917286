// Depthwise convolutions, with any elementwise work after them, and a norm over the channels after that.
#include "backends/cuda/backend.h"
#include "backends/cuda/depthwise/channel_norm.h"
#include "backends/cuda/depthwise/tiling.h"

namespace rabbet::detail::cuda {
namespace {

/// For a merged group, it ends where the norm begins.
std::optional<PlanarConv> conv_of(const Group& group) {
  if (!group.merged) return PlanarConv::of(group);
  const std::optional<ChannelNorm> norm = ChannelNorm::of(group);
  return norm ? PlanarConv::of(group, norm->source(), norm->result_strides()) : std::nullopt;
}

KernelSpec write_kernel(const Group& group, const PlanarConv& conv, const DepthwiseTiling& tiling,
                        const DeviceProperties& device) {
  const int64_t copy_width = channels_in_a_copy(conv);
  const Shape tile{tiling.vector_width,
                   tiling.columns,
                   tiling.channels,
                   tiling.threads_x,
                   tiling.stages,
                   copy_width,
                   group.merged ? threads_per_pixel(conv) : 0};
  Writer writer(group);
  const std::string type =
      cat("Depthwise<", conv.input().dtype, ", ", group.output(0).dtype, ", Slide", conv.rows.spelled(), ", Slide",
          conv.columns.spelled(), ", DepthwiseTile{", join(tile, ", "), "}, ", conv.weight().as<Input>().constant, '>');
  const Shape blocks = tiling.blocks(conv);
  conv.declare(writer, type, blocks, tiling.strip_rows);
  std::string lambdas = conv.write_lambdas(writer, tiling.vector_width);
  if (group.merged) lambdas += ", " + ChannelNorm::of(group)->write(writer, copy_width);
  writer.line("p.kernel(", lambdas, ");");
  KernelSpec spec = writer.finish(
      {"depthwise/device/depthwise.cuh"}, {.most_threads = tiling.threads(), .waits_by_itself = true},
      {{element_count(blocks), 1, tiling.threads(), static_cast<size_t>(tiling.shared_bytes(conv, device))}});
  spec.takes_most_shared_memory = true;
  return spec;
}

class DepthwiseProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "depthwise"; }

  Fit accepts(const Group& group, const Target& target) const override {
    if (!group.anchored_by<Conv>() || group.anchor()->as<Conv>().groups == 1) return Fit::declined();
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    const std::optional<PlanarConv> conv = conv_of(group);
    if (!conv) return Fit::declined(PlanarConv::requirement);
    if (conv->weight().shape[1] != 1 || conv->filters() != conv->channels())
      return Fit::declined("each channel must have one filter of its own");
    if (compute_type(conv->input().dtype) != DType::f32) return Fit::declined("it takes f16, bf16 and f32");
    if (channels_in_a_copy(*conv) == 0)
      return Fit::declined("the channels must come last, and fill whole 4-byte words");
    if (!can_be_tiled(*conv, group.merged)) return Fit::declined("the filter does not fit in a thread's registers");
    return {};
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    if (accepts(group, target).kind == Fit::no) return Fit::declined();
    const PlanarConv conv = *conv_of(group);
    const bool works = conv.input().is<Input>() && conv.weight().is<Input>() &&
                       group.graph[conv.epilogue.result].dtype == conv.input().dtype && threads_per_pixel(conv) > 0 &&
                       conv.output_layout.strides[3] == 1 && conv.output_layout.is_vector(3, channels_in_a_copy(conv));
    return works ? Fit{} : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    std::vector<std::string> names;
    for (const DepthwiseTiling& tiling : depthwise_tilings(*conv_of(group), group.merged, device.properties(), effort))
      names.push_back(tiling.name());
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const PlanarConv conv = *conv_of(group);
    const DepthwiseTiling tiling = DepthwiseTiling::named(candidate, group.merged);
    if (!tiling.fits(conv, device.properties().max_shared_bytes_per_block))
      fail("the tile ", candidate, " does not fit this convolution");
    return load(write_kernel(group, conv, tiling, device.properties()), device);
  }
};

}  // namespace

const Provider& depthwise_provider() { return immortal<DepthwiseProvider>(); }

}  // namespace rabbet::detail::cuda
