// Recurrences whose weights fit into the registers and the shared memory of one cluster.
#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/recurrence_cell.h"
#include "backends/cuda/recurrence/device/sizes.h"
#include "graph/recurrence.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int most_recurrence_threads = 512;
constexpr int most_recurrence_size = 2048;  ///< Past what any cluster holds.

/// An estimate, for one step of all rows.
int64_t step_cycles(const RecurrenceTiling& tiling, const RecurrenceSizes& sizes, const Target& target) {
  const int64_t warps = tiling.threads() / warp_size;
  const int64_t loads = warps * (tiling.k_tiles() * (tiling.element_bytes == 2 ? 4 : 2 * tiling.rows) +
                                 8 * (tiling.k_tiles() - tiling.held_tiles()));
  const int64_t arithmetic = ceil_div(warps, 4) * tiling.k_tiles() * (tiling.element_bytes == 2 ? 32 : 8 * tiling.rows);
  const int64_t cells = 200 + 100 * ceil_div(tiling.rows * tiling.units, 4 * warp_size);
  // Clusters leave some SMs of each GPC unused.
  const int64_t at_once =
      std::max(1, tiling.ctas() > 2 ? target.processors * 7 / 8 / tiling.ctas() : target.processors / tiling.ctas());
  const int64_t waves = ceil_div(sizes.directions * ceil_div(sizes.batch, tiling.rows), at_once);
  return waves * (std::max(loads, arithmetic) + cells + (tiling.ctas() > 1 ? 700 : 100));
}

/// Nothing if none fits, or if two launches a step are likely to be faster.
std::optional<RecurrenceTiling> best_tiling(const Group& group, const Target& target) {
  const RecurrenceSizes sizes(group);
  const auto bytes = static_cast<int>(size_of(group.anchor()->dtype));
  if (bytes > 4 || (bytes == 2 && !target.has_mma_sync) || sizes.size > most_recurrence_size) return std::nullopt;
  std::optional<RecurrenceTiling> best;
  int64_t least = 10000 + sizes.step_multiplications() / (int64_t{target.processors} * (bytes == 2 ? 1500 : 80));
  for (int ctas = 1; ctas <= (target.has_clusters ? 8 : 1); ++ctas) {
    for (int rows = 1; rows <= 8; rows *= 2) {
      const RecurrenceTiling tiling{bytes, static_cast<int>(sizes.gates), static_cast<int>(sizes.size),
                                    static_cast<int>(round_up(ceil_div(sizes.size, ctas), 16)), rows};
      if (tiling.threads() > most_recurrence_threads ||
          tiling.shared_bytes() + reserved_shared_bytes > target.shared_bytes_per_sm)
        continue;
      if (const int64_t cycles = step_cycles(tiling, sizes, target); cycles < least) {
        least = cycles;
        best = tiling;
      }
    }
  }
  return best;
}

class RecurrenceProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "recurrence"; }

  Fit accepts(const Group& group, const Target& target) const override {
    if (!group.anchored_by<Recurrence>()) return Fit::declined();
    if (group.anchor()->dtype == DType::f64) return Fit::declined("it takes f16, bf16 and f32");
    return best_tiling(group, target) ? Fit{} : Fit::declined("the weights or the batch are too large for it");
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device,
                                const std::string& /*candidate*/) const override {
    const RecurrenceSizes sizes(group);
    const RecurrenceTiling tiling = best_tiling(group, device.target()).value();
    const Node& weights = group.graph.operand(*group.anchor(), 1);
    const bool has_vectors =
        weights.alignment == vector_bytes && tiling.size * tiling.element_bytes % vector_bytes == 0;
    Writer writer(group);
    write_recurrence(writer, group);
    writer.line(instance("PersistentRecurrence", weights.dtype, sizes.gates, sizes.states, sizes.size, tiling.units,
                         tiling.rows, has_vectors ? "Access::vector" : "Access::strided"),
                " recurrence(p.recurrence);");
    writer.line("recurrence(cell);");
    KernelSpec spec = writer.finish({"recurrence/device/persistent.cuh"}, {tiling.threads(), 1},
                                    {{ceil_div(sizes.batch, tiling.rows) * tiling.ctas(), sizes.directions,
                                      tiling.threads(), static_cast<size_t>(tiling.shared_bytes())}});
    spec.cluster = tiling.ctas();
    return load(std::move(spec), device);
  }
};

}  // namespace

const Provider& recurrence_provider() { return immortal<RecurrenceProvider>(); }

}  // namespace rabbet::detail::cuda
