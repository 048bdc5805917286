// Each `write` adds one struct's words in the order of the device headers.
#include "backends/cuda/hopper/program.h"

#include <algorithm>
#include <array>

namespace rabbet::detail::cuda::hopper {
namespace {

TensorMapSpec with_box(TensorMapSpec spec, int64_t rows) {
  spec.box_rows = rows;
  return spec;
}

class ProgramWriter {
 public:
  ProgramWriter(const Group& group, const Problem& problem, const Schedule& schedule)
      : group_(group), problem_(problem), schedule_(schedule), tiling_(schedule.tiling), writer_(group) {}

  Program write() {
    const Layer& layer = problem_.layer;
    const std::string product = write_product();
    const std::string outlet = write_outlet(layer, schedule_.outlet.exit);
    std::string sequel;
    if (problem_.sequel) {
      const Term& term = problem_.sequel->terms[0];
      sequel = writer_.field("TensorMap", "weights");
      writer_.tensor_map(term.right, with_box(term.right_map, schedule_.sequel_columns));
      sequel += ", " + write_outlet(*problem_.sequel, schedule_.sequel_outlet.exit);
    }
    writer_.line("using Tiles = Tiling<", problem_.dtype, ", ", tiling_.groups, ", ", tiling_.slabs, ", ",
                 tiling_.columns, ", ", tiling_.teams, ", ", spelled(tiling_.paired), ", ",
                 spelled(layer.terms[0].right_across), ">;");
    writer_.define_immediates();
    const std::string arguments =
        cat(product, ", ", outlet, ", ", layer.epilogue.write(writer_, tiling_.parts > 0 ? 4 : 2));

    const std::string kernel = problem_.sequel ? "chained" : tiling_.parts > 0 ? "split" : "persistent";
    if (problem_.sequel) {
      const std::string epilogue = problem_.sequel->epilogue.write(writer_, 2);
      writer_.line("run_chained<Tiles, ", tiling_.chained_registers(), ", ", schedule_.sequel_columns, ", ",
                   schedule_.outlet.buffers, ", ", schedule_.sequel_outlet.buffers, ">(", arguments, ", ", sequel, ", ",
                   epilogue, ");");
    } else {
      writer_.line("run_", kernel, "<Tiles, ", tiling_.parts > 0 ? tiling_.parts : schedule_.outlet.buffers, ">(",
                   arguments, ");");
    }

    const int64_t threads = warp_size * (tiling_.warps() + (problem_.sequel ? group_warps : 1));
    Program program =
        writer_.finish({cat("hopper/device/", kernel, ".cuh")}, {threads, tiling_.parts > 0 ? 1 : tiling_.share, true},
                       {{schedule_.blocks, 1, threads, schedule_.shared_bytes}});
    program.cluster = tiling_.paired ? 2 : std::max<int64_t>(tiling_.parts, 1);
    program.takes_most_shared_memory = true;
    // Each element of a residual is read once, by the warp that then writes it.
    const NodeId residual = (layer.stored ? layer : *problem_.sequel).epilogue.residual;
    if (residual != no_node && group_.graph.use_counts()[residual] == 1)
      program.overwritable = {group_.input_index(residual)};
    return program;
  }

 private:
  std::string write_product() {
    const Layer& layer = problem_.layer;
    std::string name = writer_.field(cat("Product<", layer.terms.size(), '>'), "product");
    for (const Term& term : layer.terms) write_term(term);
    for (const int64_t size : {schedule_.column_tiles, schedule_.row_tiles, layer.image[1], layer.image[0]})
      writer_.divisor(size);
    writer_.words(
        {schedule_.tiles, layer.steps(), schedule_.stages, static_cast<int64_t>(problem_.has_constant_weights)});
    writer_.slot(Program::Slot::backward);
    writer_.align_for_tensor_map();
    return name;
  }

  void write_term(const Term& term) {
    const int64_t right_rows = term.right_across ? box_columns : tiling_.columns / (tiling_.paired ? 2 : 1);
    writer_.tensor_map(term.left, with_box(term.left_map, tiling_.rows()));
    writer_.tensor_map(term.right, with_box(term.right_map, right_rows));
    writer_.words({term.steps()});
    writer_.divisor(term.tap_steps());
    writer_.divisor(term.filter[1]);
    writer_.words({static_cast<int64_t>(term.left_map.walk.has_value())});
    for (const Shape* pair : {&term.stride, &term.dilation, &term.padding}) writer_.words(*pair);
    for (const TensorMapSpec* map : {&term.left_map, &term.right_map})
      writer_.words({static_cast<int64_t>(problem_.layer.planes > 1 && map->sizes[2] > 1)});
    writer_.align_for_tensor_map();
  }

  std::string write_outlet(const Layer& layer, Exit exit) {
    constexpr std::array exits{"boxes", "runs", "vectors", "scalars", "nowhere"};
    const Epilogue& epilogue = layer.epilogue;
    std::string name =
        writer_.field(cat("Outlet<", problem_.dtype, ", ", group_.graph[epilogue.result].dtype, ", ",
                          epilogue.bias_type(), ", ", spelled(epilogue.residual != no_node), ", ",
                          spelled(epilogue.has_loads()), ", Exit::", exits.at(static_cast<size_t>(exit)), '>'),
                      cat("outlet", epilogue.result));
    write_map(layer, exit == Exit::boxes ? epilogue.result : no_node);
    write_map(layer, tiling_.parts == 0 ? epilogue.residual : no_node);
    epilogue.write_rows(writer_, layer.stored ? epilogue.result : no_node);
    epilogue.write_rows(writer_, epilogue.residual);
    epilogue.write_bias(writer_);
    writer_.words({layer.rows, layer.columns()});
    writer_.align_for_tensor_map();
    return name;
  }

  void write_map(const Layer& layer, NodeId id) {
    if (id == no_node) return writer_.words(std::vector<int64_t>(tensor_map_bytes / sizeof(int64_t)));
    const int64_t stride = layer.epilogue.row_stride(id).value_or(0);
    writer_.tensor_map(id, {{layer.columns(), layer.rows, layer.planes}, {stride, layer.rows * stride}, warp_rows});
  }

  const Group& group_;
  const Problem& problem_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  Writer writer_;
};

}  // namespace

Program program_for(const Group& group, const Problem& problem, const Schedule& schedule) {
  return ProgramWriter(group, problem, schedule).write();
}

}  // namespace rabbet::detail::cuda::hopper
