// Reductions that may depend on one another. A block of lanes goes through every stage while it is in the cache.
#include <algorithm>

#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/fused/translator.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

/// The axes as the input that covers the most memory lays them out.
Axes walking_order(const Group& group, const Shape& shape) {
  Strides best = row_major_strides(shape);
  int64_t most = 1;
  for (const NodeId id : group.graph.inputs) {
    const Node& input = group.graph[id];
    const int64_t covered = std::min(input.size(), extent_of(input.shape, input.strides).size());
    if (covered > most) best = broadcast_strides(input.shape, input.strides, shape.size());
    most = std::max(most, covered);
  }
  Axes order = memory_order(shape, best);
  std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
  return order;
}

class ReductionKernel final : public Kernel {
 public:
  explicit ReductionKernel(const Group& group) : interpreter_(group.graph.operand(*group.anchor(), 0).shape) {
    const std::vector<int> stages = group.reduction_levels();
    stages_.resize(std::ranges::max(stages) + 1);
    Translator translator(group, interpreter_);
    cut(group);
    for (size_t stage = 0; stage < stages_.size(); ++stage) translate(group, stages, stage, translator);
    interpreter_.finish();
    grain_ = interpreter_.grain(interpreter_.space.first_tile().size() * sweep_tiles_);
    overwritable = overwritable_inputs(group);
  }

  void launch(const Launch& launch) const override {
    if (parts_ > 1) {
      run_blocks(launch, 0, blocks_);
    } else {
      parallel_ranges(blocks_, grain_, [this, &launch](int64_t begin, int64_t end) { run_blocks(launch, begin, end); });
    }
  }

 private:
  struct Fold {
    NodeId node;
    std::shared_ptr<const Reducer> reducer;
    Register totals;
  };

  /// Works on the results so far, one a lane, and then sweeps along the lanes for the next ones.
  struct Stage {
    Section lanes = 0;
    std::optional<Section> sweep;
    std::vector<Fold> folds;
  };

  void cut(const Group& group) {
    Space& space = interpreter_.space;
    const Axes& axes = group.anchor()->as<Reduce>().axes;
    const Axes order = walking_order(group, space.shape());
    const Axes kept = axes_among(order, axes, false);
    const bool wants_position = group.finds_position();
    along_rows_ = kept.empty() || kept.back() != order.back();
    kept_ = space.nest(kept);
    reduced_ = space.nest(wants_position ? axes : axes_among(order, axes, true));
    size_t rows = reduced_.last;
    if (along_rows_ && space.size(reduced_.last) < 16 && space.size(kept_.last) >= 16) {
      // Rows too short for vectors are gathered into columns, along the longest loop that may be walked out of turn.
      along_rows_ = false;
      for (size_t loop = reduced_.first; loop < reduced_.last && !wants_position; ++loop) {
        if (space.size(loop) > space.size(rows)) rows = loop;
      }
      space.cut(rows, kept_.last, 2 * tile_elements, tile_elements / 8);
    } else if (along_rows_) {
      // A row that is one tile keeps its values from stage to stage.
      const bool whole_rows = space.size(reduced_.last) <= 16 * tile_elements;
      space.cut(kept_.last, reduced_.last, 2 * tile_elements, whole_rows ? 16 * tile_elements : 2 * tile_elements);
    } else {
      space.cut(rows, kept_.last, tile_elements, tile_elements);
    }
    blocks_ = space.tile_count(kept_);
    sweep_tiles_ = space.tile_count(reduced_);
    // Few long lanes are shared out in parts. Their number depends on the shape alone, and so do the result's bits.
    if (blocks_ < 16) parts_ = std::clamp<int64_t>(sweep_tiles_ * space.first_tile().size() >> 15, 1, 64);
  }

  void translate(const Group& group, const std::vector<int>& stages, size_t index, Translator& translator) {
    const Graph& graph = group.graph;
    const Shape& reduced = group.anchor()->shape;
    const auto on_lanes = [&](NodeId id) { return broadcast_shapes(graph[id].shape, reduced) == reduced; };
    Stage& stage = stages_[index];

    stage.lanes = translator.begin_lanes(along_rows_ ? Steps{1, 0} : Steps{0, 1});
    for (const Fold& fold : index == 0 ? std::span<Fold>() : stages_[index - 1].folds) {
      const auto finish = [fold](const Frame& frame, const Tile& tile, void* to) {
        fold.reducer->finish(frame[fold.totals], to, tile.size());
        return to;
      };
      translator.define(fold.node, translator.add({finish, {fold.totals}, fold.reducer->result_type}));
    }
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.is<Elementwise>() && stages[id] == index && on_lanes(id)) translator.value(id);
      if (!node.is<Reduce>() || stages[id] != index + 1) continue;
      const auto reducer = make_reducer(node.as<Reduce>().kind, compute_type(node.as<Reduce>().operand_type));
      const auto start = [reducer](const Frame&, const Tile& tile, void* totals) {
        reducer->start(totals, tile.size());
        return totals;
      };
      stage.folds.push_back({id, reducer, translator.add({.run = start, .element_bytes = Reducer::accumulator_bytes})});
    }
    std::vector<size_t> full_outputs;
    for (size_t output = 0; output < graph.outputs.size(); ++output) {
      if (stages[graph.outputs[output]] != index) continue;
      on_lanes(graph.outputs[output]) ? translator.store(output) : full_outputs.push_back(output);
    }
    if (stage.folds.empty() && full_outputs.empty()) return;

    stage.sweep = translator.begin_tiles(sweep_tiles_ == 1);
    for (const size_t output : full_outputs) translator.store(output);
    for (const Fold& fold : stage.folds) {
      const Node& node = graph[fold.node];
      const Register operand = translator.value(node.operands[0], compute_type(node.as<Reduce>().operand_type));
      const Register values = translator.convert(operand, fold.reducer->value_type);
      const auto run = [this, fold, values](const Frame& frame, const Tile& tile, void*) {
        (*fold.reducer.*(along_rows_ ? &Reducer::fold_rows : &Reducer::fold_columns))(
            frame.accumulator(fold.totals), frame[values], tile.rows, tile.columns,
            interpreter_.space.position(tile, reduced_));
        return nullptr;
      };
      translator.add({.run = run, .reads = {fold.totals, values}, .element_bytes = 0});
    }
  }

  void run_blocks(const Launch& launch, int64_t begin, int64_t end) const {
    Frame frame(interpreter_, launch.inputs, launch.outputs);
    for (int64_t block = begin; block < end; ++block) {
      Tile lanes;
      interpreter_.space.seek(lanes, kept_, block);
      (along_rows_ ? lanes.columns : lanes.rows) = 1;
      for (const Stage& stage : stages_) {
        frame.run(stage.lanes, lanes);
        if (!stage.sweep) continue;
        parts_ > 1 ? sweep_in_parts(frame, stage, lanes) : sweep(frame, stage, lanes, 0, sweep_tiles_);
      }
    }
  }

  void sweep(Frame& frame, const Stage& stage, Tile tile, int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      interpreter_.space.seek(tile, reduced_, i);
      frame.run(*stage.sweep, tile);
    }
  }

  void sweep_in_parts(Frame& frame, const Stage& stage, const Tile& lanes) const {
    const int64_t bytes = round_up(lanes.size() * Reducer::accumulator_bytes, 64);
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(parts_ * stage.folds.size() * bytes);
    const auto totals = [&](int64_t part, size_t fold) { return &memory[(part * stage.folds.size() + fold) * bytes]; };
    parallel_ranges(parts_, 1, [&](int64_t begin, int64_t end) {
      Frame own(frame);
      for (int64_t part = begin; part < end; ++part) {
        for (size_t i = 0; i < stage.folds.size(); ++i) {
          stage.folds[i].reducer->start(totals(part, i), lanes.size());
          own.redirect(stage.folds[i].totals, totals(part, i));
        }
        sweep(own, stage, lanes, sweep_tiles_ * part / parts_, sweep_tiles_ * (part + 1) / parts_);
      }
    });
    for (int64_t part = 0; part < parts_; ++part) {
      for (size_t i = 0; i < stage.folds.size(); ++i)
        stage.folds[i].reducer->merge(frame.accumulator(stage.folds[i].totals), totals(part, i), lanes.size());
    }
  }

  TileInterpreter interpreter_;
  std::vector<Stage> stages_;
  bool along_rows_ = true;  ///< Each row of a tile is a lane; else each column.
  Loops kept_;
  Loops reduced_;
  int64_t blocks_ = 1;       ///< Of lanes.
  int64_t sweep_tiles_ = 1;  ///< Along one block.
  int64_t parts_ = 1;
  int64_t grain_ = 1;
};

}  // namespace

std::unique_ptr<Kernel> make_reduction(const Group& group) { return std::make_unique<ReductionKernel>(group); }

}  // namespace rabbet::detail::cpu
