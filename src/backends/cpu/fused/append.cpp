#include "backends/cpu/fused/kernels.h"
#include "core/boxes.h"

namespace rabbet::detail::cpu {
namespace {

class AppendKernel final : public Kernel {
 public:
  explicit AppendKernel(const Group& group)
      : rows_input_(group.input_index(group.anchor()->operands[1])),
        start_input_(group.input_index(group.anchor()->operands[2])),
        rows_(group.input(rows_input_)),
        cache_strides_(group.output(0).strides),
        row_bytes_(cache_strides_[group.anchor()->as<Append>().axis] * static_cast<int64_t>(size_of(rows_.dtype))) {}

  void launch(const Launch& launch) const override {
    const int64_t start = *static_cast<const int64_t*>(launch.inputs[start_input_]);
    Boxes boxes;
    boxes.copy({static_cast<std::byte*>(launch.outputs[0]) + start * row_bytes_, cache_strides_},
               {static_cast<std::byte*>(const_cast<void*>(launch.inputs[rows_input_])), rows_.strides}, rows_.shape,
               size_of(rows_.dtype));
    boxes.run(launch.stream);
  }

 private:
  size_t rows_input_;
  size_t start_input_;
  Node rows_;
  Strides cache_strides_;
  int64_t row_bytes_;
};

}  // namespace

std::unique_ptr<Kernel> make_append(const Group& group) { return std::make_unique<AppendKernel>(group); }

}  // namespace rabbet::detail::cpu
