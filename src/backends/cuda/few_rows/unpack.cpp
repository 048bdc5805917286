#include "backends/cuda/few_rows/unpack.h"

#include "backends/cuda/few_rows/packed_operands.h"

namespace rabbet::detail::cuda {

std::unique_ptr<Kernel> load_unpack(const Group& group, DeviceImpl& device) {
  constexpr int64_t cta_threads = 256;
  const Node& result = group.output(0);
  const std::optional<PackedInputs> weights = PackedInputs::of(group, result);
  if (!weights) fail("its weights are not constants that it can unpack");

  Writer writer(group);
  auto& params = writer.param<UnpackParams>("UnpackParams", "unpack");
  weights->bind(writer, params.weights);
  params.steps = index_space<2>({weights->tiles(), weights->steps()});
  params.n = static_cast<int>(result.shape[0]);
  params.k = static_cast<int>(result.shape[1]);
  const char* const access = params.k % 8 == 0 ? "Access::vector" : "Access::strided";
  writer.line(instance("unpack", weights->format(), weights->zero_type(), access), "(p.unpack, ",
              writer.patched(cat(result.dtype, '*'), ParamPatch::output), ");");
  KernelSpec spec = writer.finish({"few_rows/device/pack.cuh"}, {.most_threads = cta_threads, .waits_by_itself = true},
                                  {{ceil_div(params.steps.count * warp_size, cta_threads), 1, cta_threads}});
  spec.takes_most_shared_memory = true;
  return weights->load_reader(std::move(spec), device);
}

}  // namespace rabbet::detail::cuda
