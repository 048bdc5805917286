// A product in blocks: some rows of a stay in the second-level cache while panels of b pass through the first.
#include <cstring>

#include "backends/cpu/fused/epilogue.h"
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/gemm/operands.h"
#include "core/parallel.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t max_depth = 384;
constexpr int64_t max_rows = 240;
constexpr int64_t block_bytes = 192 << 10;

/// Integers wrap around, so one signed type serves each size and those below it.
DType sum_type(DType dtype) {
  return is_floating(dtype) ? compute_type(dtype) : size_of(dtype) <= 4 ? DType::i32 : DType::i64;
}

PanelKernel panel_kernel(DType type) {
  const MicroKernels& kernels = micro_kernels();
  return type == DType::f32   ? kernels.f32
         : type == DType::f64 ? kernels.f64
         : type == DType::i32 ? kernels.i32
                              : kernels.i64;
}

/// The right-hand operands, as panels that are one micro-kernel wide. A packing may outlive its kernel.
struct Panels {
  std::shared_ptr<const Operands> operands;
  int64_t width;
  int64_t element_bytes;

  int64_t count() const { return ceil_div(operands->n, width); }
  int64_t row_bytes() const { return width * element_bytes; }
  int64_t offset(int64_t item, int64_t panel, int64_t depth) const {
    return ((item * count() + panel) * operands->k + depth) * row_bytes();
  }

  void pack(const void* b, int64_t item, int64_t panel, Range depth, void* to) const {
    const Range columns{panel * width, std::min(operands->n, (panel + 1) * width)};
    if (columns.size() < width) std::memset(to, 0, depth.size() * row_bytes());
    operands->right(b, item, depth, columns, to, width);
  }

  void pack_all(const void* b, void* to) const {
    parallel_ranges(operands->distinct_rights * count(), ceil_div<int64_t>(2048, operands->k),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i)
                        pack(b, i / count(), i % count(), {0, operands->k}, advance(to, offset(0, i, 0)));
                    });
  }
};

class BlockedProduct final : public Kernel {
 public:
  BlockedProduct(const Group& group, DType type, bool pack_first)
      : a_input_(operand_input(group, 0)),
        b_input_(operand_input(group, 1)),
        bytes_(static_cast<int64_t>(size_of(type))),
        kernel_(panel_kernel(type)),
        operands_((group.anchored_by<Conv>() ? conv_operands : matmul_operands)(group, type)),
        panels_{operands_, kernel_.width, bytes_},
        workers_(static_cast<double>(operands_->items * panels_.count() * kernel_.width) *
                 static_cast<double>(operands_->k * std::max(operands_->m, register_rows))),
        depth_blocks_(ceil_div(operands_->k, max_depth)) {
    const Operands& shape = *operands_;
    if (shape.n % kernel_.width == 0) in_registers_ = RegisterEpilogue::of(group);
    if (group.has_packable_weights() && shape.distinct_rights > 0) {
      packings.push_back({b_input_, cat("panels/", shape.reading, '/', shape.distinct_rights, '/', kernel_.width),
                          static_cast<size_t>(panels_.offset(shape.distinct_rights, 0, 0)),
                          [panels = panels_](auto from, void* to, StreamImpl&) { panels.pack_all(from[0], to); }});
    }

    pack_first_ = pack_first && packings.empty() && shape.distinct_rights > 0;

    const int64_t depth = ceil_div(shape.k, depth_blocks_);
    grid_.row_blocks = ceil_div(shape.m, std::min(max_rows, block_bytes / (depth * bytes_)));
    grid_.column_blocks = ceil_div(panels_.count(), (in_registers_ ? 1024 : 256) / kernel_.width);
    grid_.balance(workers_, shape.items, shape.m, panels_.count(), kernel_.width);
    const int64_t rows = ceil_div(shape.m, grid_.row_blocks);

    panel_offset_ = shape.in_place ? 0 : round_up(rows * depth * bytes_, 64);
    sums_offset_ = panel_offset_ + (!is_packed() ? round_up(depth * panels_.row_bytes(), 64) : 0);
    if (in_registers_) {
      pitch_ = group.output(0).shape[column_axis(group)];
      overwritable = in_registers_->overwritable();
    } else {
      pitch_ = ceil_div(panels_.count(), grid_.column_blocks) * kernel_.width;
      in_cache_.emplace(group, type, pitch_, std::min(pitch_, shape.n));
    }
    workspace_bytes = workers_.reserve(sums_offset_ + (in_registers_ ? 0 : rows * pitch_ * bytes_));
    packed_offset_ = static_cast<int64_t>(workspace_bytes);
    if (pack_first_) workspace_bytes += panels_.offset(shape.distinct_rights, 0, 0);
  }

  void launch(const Launch& launch) const override {
    if (pack_first_) panels_.pack_all(launch.inputs[b_input_], advance(launch.workspace, packed_offset_));
    workers_.run(launch, operands_->items * grid_.size(), [this, &launch](int64_t task, void* scratch) {
      const int64_t block = task % grid_.size();
      run_block(launch, task / grid_.size(), part_of(operands_->m, grid_.row_blocks, block % grid_.row_blocks),
                part_of(panels_.count(), grid_.column_blocks, block / grid_.row_blocks), scratch);
    });
  }

 private:
  bool is_packed() const { return pack_first_ || !packings.empty(); }

  void run_block(const Launch& launch, int64_t item, Range rows, Range panels, void* scratch) const {
    const Operands& operands = *operands_;
    const int64_t first_row = item * operands.item_rows + rows.begin;
    const int64_t first_column = item * operands.item_columns + panels.begin * kernel_.width;
    const int64_t corner = first_row * pitch_ + first_column;
    void* const sums = in_registers_ ? advance(launch.outputs[0], corner * bytes_) : advance(scratch, sums_offset_);
    const void* const b = pack_first_ ? advance(launch.workspace, packed_offset_) : launch.inputs[b_input_];
    const auto packed = [&](int64_t panel, int64_t depth) {
      return advance(b, panels_.offset(operands.distinct_rights > 1 ? item : 0, panel, depth));
    };

    for (int64_t step = 0; step < depth_blocks_; ++step) {
      const Range depth = part_of(operands.k, depth_blocks_, step);
      const bool last = step + 1 == depth_blocks_;
      const Operands::Block a = operands.left(launch.inputs[a_input_], item, rows, depth, scratch);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const int64_t column = (panel - panels.begin) * kernel_.width;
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
          panels_.pack(b, item, panel, depth, advance(scratch, panel_offset_));
          product.panel = product.next_panel = advance(scratch, panel_offset_);
        } else {
          product.panel = packed(panel, depth.begin);
          product.next_panel =
              panel + 1 < panels.end ? packed(panel + 1, depth.begin) : packed(panels.begin, last ? 0 : depth.end);
        }
        kernel_.multiply(product);
      }
    }
    if (in_cache_) {
      const int64_t columns = std::min(operands.n, panels.end * kernel_.width) - panels.begin * kernel_.width;
      in_cache_->run(launch, sums, {first_row, first_row + rows.size()}, {first_column, first_column + columns});
    }
  }

  size_t a_input_;
  size_t b_input_;
  int64_t bytes_;
  PanelKernel kernel_;
  std::shared_ptr<const Operands> operands_;
  Panels panels_;
  Workers workers_;
  int64_t depth_blocks_;
  Grid grid_;
  // One of these two is the epilogue. With the second, the sums go to a thread's scratch memory.
  std::optional<RegisterEpilogue> in_registers_;
  std::optional<BlockEpilogue> in_cache_;
  int64_t pitch_ = 0;  ///< Of the sums.
  // Scratch memory holds a block of a, a panel of b and the sums, or those of them that need a place.
  int64_t panel_offset_ = 0;
  int64_t sums_offset_ = 0;
  bool pack_first_ = false;
  int64_t packed_offset_ = 0;  ///< In the workspace, after the threads' own parts.
};

}  // namespace

std::unique_ptr<Kernel> make_blocked_product(const Group& group, bool pack_first) {
  return std::make_unique<BlockedProduct>(group, sum_type(group.anchor()->dtype), pack_first);
}

}  // namespace rabbet::detail::cpu
