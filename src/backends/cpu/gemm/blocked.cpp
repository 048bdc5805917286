// A product in blocks: some rows of a stay in the second-level cache while panels of b pass through the first.
#include "backends/cpu/fused/epilogue.h"
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/gemm/panels.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t max_rows = 240;
constexpr int64_t block_bytes = 192 << 10;

class BlockedProduct final : public Kernel {
 public:
  BlockedProduct(const Group& group, bool pack_first)
      : a_input_(operand_input(group, 0)),
        panels_(make_panels(group)),
        operands_(panels_->operands.get()),
        width_(panels_->width),
        bytes_(static_cast<int64_t>(size_of(panels_->sum_type))),
        workers_(static_cast<double>(operands_->items * panels_->count() * width_) *
                 static_cast<double>(operands_->k * std::max(operands_->m, register_rows))),
        runs_(ceil_div(operands_->k, panels_->run)),
        depth_blocks_(ceil_div(runs_, panels_->max_depth / panels_->run)) {
    const Operands& shape = *operands_;
    if (shape.n % width_ == 0) in_registers_ = RegisterEpilogue::of(group);
    if (has_constant_panels(group) && shape.distinct_rights > 0) {
      packings.push_back({panels_->inputs[0],
                          panels_->format,
                          static_cast<size_t>(panels_->bytes()),
                          [panels = panels_](auto from, void* to, StreamImpl&) { panels->pack_all(from, to); },
                          {panels_->inputs.begin() + 1, panels_->inputs.end()}});
    }

    pack_first_ = pack_first && packings.empty() && shape.distinct_rights > 0;

    const int64_t depth = ceil_div(runs_, depth_blocks_) * panels_->run;
    const auto row_bytes = depth * static_cast<int64_t>(size_of(panels_->left_type));
    grid_.row_blocks = ceil_div(shape.m, std::min(max_rows, block_bytes / row_bytes));
    grid_.column_blocks = ceil_div(panels_->count(), (in_registers_ ? 1024 : 256) / width_);
    grid_.balance(workers_, shape.items, shape.m, panels_->count(), width_);
    const int64_t rows = ceil_div(shape.m, grid_.row_blocks);

    panel_offset_ = shape.in_place ? 0 : round_up(rows * row_bytes, 64);
    floats_offset_ = panel_offset_ + (!is_packed() ? round_up(panels_->offset(0, 0, depth), 64) : 0);
    sums_offset_ = floats_offset_ + round_up(depth * panels_->scratch_row_bytes, 64);
    if (in_registers_) {
      pitch_ = group.output(0).shape[column_axis(group)];
      overwritable = in_registers_->overwritable();
    } else {
      pitch_ = ceil_div(panels_->count(), grid_.column_blocks) * width_;
      in_cache_.emplace(group, panels_->sum_type, pitch_, std::min(pitch_, shape.n));
    }
    workspace_bytes = workers_.reserve(sums_offset_ + (in_registers_ ? 0 : rows * pitch_ * bytes_));
    packed_offset_ = static_cast<int64_t>(workspace_bytes);
    if (pack_first_) workspace_bytes += panels_->bytes();
  }

  void launch(const Launch& launch) const override {
    if (pack_first_) panels_->pack_all(panels_->sources(launch), advance(launch.workspace, packed_offset_));
    workers_.run(launch, operands_->items * grid_.size(), [this, &launch](int64_t task, void* scratch) {
      const int64_t block = task % grid_.size();
      run_block(launch, task / grid_.size(), part_of(operands_->m, grid_.row_blocks, block % grid_.row_blocks),
                part_of(panels_->count(), grid_.column_blocks, block / grid_.row_blocks), scratch);
    });
  }

 private:
  bool is_packed() const { return pack_first_ || !packings.empty(); }

  void run_block(const Launch& launch, int64_t item, Range rows, Range panels, void* scratch) const {
    const Operands& operands = *operands_;
    const int64_t first_row = item * operands.item_rows + rows.begin;
    const int64_t first_column = item * operands.item_columns + panels.begin * width_;
    const int64_t corner = first_row * pitch_ + first_column;
    void* const sums = in_registers_ ? advance(launch.outputs[0], corner * bytes_) : advance(scratch, sums_offset_);
    const void* const b = pack_first_ ? advance(launch.workspace, packed_offset_) : launch.inputs[panels_->inputs[0]];
    const auto packed = [&](int64_t panel, int64_t depth) {
      return advance(b, panels_->offset(operands.distinct_rights > 1 ? item : 0, panel, depth));
    };

    for (int64_t step = 0; step < depth_blocks_; ++step) {
      const Range runs = part_of(runs_, depth_blocks_, step);
      const Range depth{runs.begin * panels_->run, std::min(operands.k, runs.end * panels_->run)};
      const bool last = step + 1 == depth_blocks_;
      const Operands::Block a = operands.left(launch.inputs[a_input_], item, rows, depth, scratch);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const int64_t column = (panel - panels.begin) * width_;
        PanelProduct product{.a = a.first,
                             .a_pitch = a.pitch,
                             .c = advance(sums, column * bytes_),
                             .c_pitch = pitch_,
                             .rows = rows.size(),
                             .depth = depth.size()};
        // The residual goes in first, before the sums can overwrite it.
        if (in_registers_) product.finish = in_registers_->at(launch, first_column + column, corner + column);
        if (step > 0) product.finish = {.addend = product.c, .bounds = product.finish.bounds};
        if (!last) product.finish.bounds = nullptr;
        if (!is_packed()) {
          panels_->pack(panels_->sources(launch), item, panel, depth, advance(scratch, panel_offset_));
          product.panel = product.next_panel = advance(scratch, panel_offset_);
        } else {
          product.panel = packed(panel, depth.begin);
          product.next_panel =
              panel + 1 < panels.end ? packed(panel + 1, depth.begin) : packed(panels.begin, last ? 0 : depth.end);
        }
        panels_->multiply(product, advance(scratch, floats_offset_));
      }
    }
    if (in_cache_) {
      const int64_t columns = std::min(operands.n, panels.end * width_) - panels.begin * width_;
      in_cache_->run(launch, sums, {first_row, first_row + rows.size()}, {first_column, first_column + columns});
    }
  }

  size_t a_input_;
  std::shared_ptr<const Panels> panels_;
  const Operands* operands_;
  int64_t width_;  ///< Of a panel.
  int64_t bytes_;  ///< Of a sum.
  Workers workers_;
  int64_t runs_;
  int64_t depth_blocks_;
  Grid grid_;
  // One of these two is the epilogue. With the second, the sums go to a thread's scratch memory.
  std::optional<RegisterEpilogue> in_registers_;
  std::optional<BlockEpilogue> in_cache_;
  int64_t pitch_ = 0;  ///< Of the sums.
  // Scratch memory holds a block of a, a panel of b, that as floats, and the sums, or those of them that need a place.
  int64_t panel_offset_ = 0;
  int64_t floats_offset_ = 0;
  int64_t sums_offset_ = 0;
  bool pack_first_ = false;
  int64_t packed_offset_ = 0;  ///< In the workspace, after the threads' own parts.
};

}  // namespace

std::unique_ptr<Kernel> make_blocked_product(const Group& group, bool pack_first) {
  return std::make_unique<BlockedProduct>(group, pack_first);
}

}  // namespace rabbet::detail::cpu
