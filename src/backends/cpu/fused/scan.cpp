// The running sum, in f64 or i64.
#include <algorithm>
#include <cstring>

#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/fused/translator.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

template <class T>
void accumulate(void* carries, const void* values, void* results, const Tile& tile, bool along_rows) {
  auto* carry = static_cast<T*>(carries);
  const auto* from = static_cast<const T*>(values);
  auto* to = static_cast<T*>(results);
  for (int64_t row = 0; row < tile.rows; ++row, from += tile.columns, to += tile.columns) {
    if (along_rows) {
      T sum = carry[row];
      for (int64_t i = 0; i < tile.columns; ++i) to[i] = sum += from[i];
      carry[row] = sum;
    } else {
#pragma omp simd
      for (int64_t i = 0; i < tile.columns; ++i) to[i] = carry[i] += from[i];
    }
  }
}

class ScanKernel final : public Kernel {
 public:
  explicit ScanKernel(const Group& group) : interpreter_(group.output(0).shape) {
    const Node& node = group.output(0);
    const int64_t axis = node.as<Scan>().axis;
    Translator translator(group, interpreter_);
    Space& space = interpreter_.space;
    kept_ = space.nest(axes_among(memory_order(node.shape, node.strides), {axis}, false));
    along_ = space.nest({axis});
    const bool along_rows = std::abs(node.strides[axis]) == 1 || space.size(kept_.last) == 1;
    const size_t rows = along_rows ? kept_.last : along_.last;
    space.cut(rows, along_rows ? along_.last : kept_.last, tile_elements, tile_elements);

    const DType wide = is_floating(node.dtype) ? DType::f64 : DType::i64;
    const auto clear = [](const Frame&, const Tile& tile, void* to) { return std::memset(to, 0, tile.size() * 8); };
    start_ = translator.begin_tiles();
    const Register carries = translator.add({clear, {}, wide});

    body_ = translator.begin_tiles();
    const Register values = translator.convert(translator.value(node.operands[0], compute_type(node.dtype)), wide);
    const auto run = [=](const Frame& frame, const Tile& tile, void* to) {
      (wide == DType::f64 ? accumulate<double> : accumulate<int64_t>)(frame.accumulator(carries), frame[values], to,
                                                                      tile, along_rows);
      return to;
    };
    translator.define(group.graph.outputs[0],
                      translator.add({.run = run, .reads = {carries, values}, .dtype = wide, .cost = 8}));
    translator.store(0);
    interpreter_.finish();
  }

  void launch(const Launch& launch) const override {
    const Space& space = interpreter_.space;
    const int64_t length = space.tile_count(along_);
    const int64_t grain = interpreter_.grain(length * space.first_tile().size());
    parallel_ranges(space.tile_count(kept_), grain, [&](int64_t begin, int64_t end) {
      Frame frame(interpreter_, launch.inputs, launch.outputs);
      for (int64_t block = begin; block < end; ++block) {
        Tile tile;
        space.seek(tile, kept_, block);
        frame.run(start_, tile);
        for (int64_t i = 0; i < length; ++i) {
          space.seek(tile, along_, i);
          frame.run(body_, tile);
        }
      }
    });
  }

 private:
  TileInterpreter interpreter_;
  Loops kept_;
  Loops along_;
  Section start_ = 0;
  Section body_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_scan(const Group& group) { return std::make_unique<ScanKernel>(group); }

}  // namespace rabbet::detail::cpu
