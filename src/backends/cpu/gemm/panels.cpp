#include "backends/cpu/gemm/panels.h"

#include <cstring>
#include <numeric>

#include "backends/cpu/gemm/byte_kernels.h"
#include "backends/cpu/gemm/code_kernels.h"
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/loops/loops.h"
#include "core/parallel.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

/// Integers wrap around, so one signed type serves each size and those below it.
DType sum_type_of(DType dtype) {
  return is_floating(dtype) ? compute_type(dtype) : size_of(dtype) <= 4 ? DType::i32 : DType::i64;
}

PanelKernel panel_kernel(DType type) {
  const MicroKernels& kernels = micro_kernels();
  return type == DType::f32   ? kernels.f32
         : type == DType::f64 ? kernels.f64
         : type == DType::i32 ? kernels.i32
                              : kernels.i64;
}

/// Of a matrix or of filters, with a number in each element.
class PlainPanels final : public Panels {
 public:
  explicit PlainPanels(const Group& group) {
    const Node& node = *group.anchor();
    sum_type = sum_type_of(node.dtype);
    BlockTypes types{sum_type, sum_type};
    kernel_ = panel_kernel(sum_type);
    if (widens(node.op) && sum_type == DType::i32) {
      const DType right = group.graph.operand(node, 1).dtype;
      const ByteKernel bytes = byte_kernel(group.graph.operand(node, 0).dtype, right);
      types = {bytes.left_type, right, bytes.run};
      kernel_ = bytes.panel;
      interleave_ = bytes.interleave;
      max_depth = 768;
    }
    operands = operands_of(group, types);
    inputs = {operand_input(group, 1)};
    left_type = types.left;
    width = kernel_.width;
    run = types.run;
    run_bytes = run * width * static_cast<int64_t>(size_of(types.right));
    format = cat("panels/", operands->reading, '/', operands->distinct_rights, '/', width, '/', types.right, '/', run);
  }

  void pack(Sources from, int64_t item, int64_t panel, Range depth, void* to) const override {
    const int64_t runs = ceil_div(depth.size(), run);
    if (columns(panel).size() < width || depth.size() < runs * run) std::memset(to, 0, runs * run_bytes);
    operands->right(from[0], item, depth, columns(panel), to, width);
    if (interleave_ != nullptr) interleave_(to, runs);
  }

  void multiply(const PanelProduct& product, void* /*scratch*/) const override { kernel_.multiply(product); }

 private:
  PanelKernel kernel_{};
  void (*interleave_)(void* panel, int64_t runs) = nullptr;
};

/// Of block-quantised weights, which stay codes.
class CodePanels final : public Panels {
 public:
  explicit CodePanels(const Group& group) : blocks_(group.anchor()->as<PackedMatMul>().format) {
    const Node& node = *group.anchor();
    for (size_t i = 1; i < node.operands.size(); ++i) {
      inputs.push_back(operand_input(group, i));
      if (i > 1) parameters_.emplace_back(group.graph.operand(node, i).dtype, DType::f32);
    }
    operands = operands_of(group, {DType::f32, DType::f32});
    row_blocks_ = group.graph.operand(node, 1).shape[1];
    width = floats_.width;
    // A longer block is cut into runs, each with its scale, so that the depth can be cut too.
    run = std::gcd<int64_t>(blocks_.block, 128);
    layout_ = {.bits = blocks_.bits, .run = run, .has_zeros = parameters_.size() > 1};
    run_bytes = (std::ssize(parameters_) + layout_.words()) * width * word_bytes;
    format = cat("codes/", blocks_.bits, '/', blocks_.block, '/', operands->k, '/', width);
    in_registers_ = operands->items * operands->m <= few_code_rows && operands->k % run == 0;
    // Each weight is then used as soon as it is read, so the panels had best stream through whole.
    if (in_registers_) max_depth = 8192;
    scratch_row_bytes = in_registers_ ? 0 : width * word_bytes;
  }

  void pack(Sources from, int64_t /*item*/, int64_t panel, Range depth, void* to) const override {
    const Range some = columns(panel);
    const int64_t row_words = row_blocks_ * blocks_.block * blocks_.bits / 32;
    if (some.size() < width) std::memset(to, 0, ceil_div(depth.size(), run) * run_bytes);
    for (int64_t at = depth.begin; at < depth.end; at += run) {
      const int64_t block = some.begin * row_blocks_ + at / blocks_.block;
      for (size_t i = 0; i < parameters_.size(); ++i, to = advance(to, width * word_bytes)) {
        const Transfer& read = parameters_[i];
        read(to, {0, 1}, advance(from[i + 1], block * read.from_bytes()), {0, row_blocks_}, 1, some.size());
      }
      const void* words = advance(from[0], (some.begin * row_words + at * blocks_.bits / 32) * word_bytes);
      copy_words_(to, {width, 1}, words, {1, row_words}, layout_.words(), some.size());
      to = advance(to, layout_.words() * width * word_bytes);
    }
  }

  void multiply(const PanelProduct& product, void* scratch) const override {
    if (in_registers_) {
      kernels_.multiply(product, layout_);
      return;
    }
    kernels_.unpack(product.panel, layout_, ceil_div(product.depth, run), static_cast<float*>(scratch));
    PanelProduct unpacked = product;
    unpacked.panel = unpacked.next_panel = scratch;
    floats_.multiply(unpacked);
  }

 private:
  static constexpr int64_t word_bytes = 4;

  BlockFormat blocks_;
  int64_t row_blocks_ = 0;
  std::vector<Transfer> parameters_;  ///< The scales, and any zeros.
  RectangleCopy copy_words_ = rectangle_copy(word_bytes);
  CodeLayout layout_;
  bool in_registers_ = false;
  const CodeKernels& kernels_ = code_kernels();
  PanelKernel floats_ = micro_kernels().f32;
};

}  // namespace

std::array<const void*, 3> Panels::sources(const Launch& launch) const {
  std::array<const void*, 3> from{};
  for (size_t i = 0; i < inputs.size(); ++i) from[i] = launch.inputs[inputs[i]];
  return from;
}

void Panels::pack_all(Sources from, void* to) const {
  parallel_ranges(operands->distinct_rights * count(), ceil_div<int64_t>(2048, operands->k),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i)
                      pack(from, i / count(), i % count(), {0, operands->k}, advance(to, offset(0, i, 0)));
                  });
}

std::shared_ptr<const Panels> make_panels(const Group& group) {
  if (group.anchored_by<PackedMatMul>()) return std::make_shared<CodePanels>(group);
  return std::make_shared<PlainPanels>(group);
}

bool has_constant_panels(const Group& group) {
  const auto is_constant = [&](NodeId id) { return group.graph[id].as<Input>().constant; };
  return group.has_packable_weights() &&
         std::ranges::all_of(std::span(group.anchor()->operands).subspan(2), is_constant);
}

bool suits_codes(BlockFormat format, DType dtype) {
  return compute_type(dtype) == DType::f32 && format.bits > 1 && format.block * format.bits % 32 == 0;
}

}  // namespace rabbet::detail::cpu
