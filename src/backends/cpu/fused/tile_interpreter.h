// An interpreter that works a tile at a time, so that its dispatch costs little and its values stay in the cache.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "backends/cpu/fused/space.h"

namespace rabbet::detail::cpu {

class Frame;

/// Names an instruction, and the value that it gives.
using Register = size_t;
/// A run of instructions that are executed together.
using Section = size_t;

struct Instruction {
  /// Gives the dense value over a tile: in `buffer`, or where it already lies.
  using Run = std::function<const void*(const Frame& frame, const Tile& tile, void* buffer)>;

  struct Store {
    size_t output;
    Track track;
    RectangleCopy copy;
  };

  Run run;
  std::vector<Register> reads;
  DType dtype = DType::f32;
  int64_t element_bytes = static_cast<int64_t>(size_of(dtype));
  int64_t cost = 1;  ///< For an element, in additions.
  std::optional<Store> store;
  Section section = 0;
  int64_t offset = 0;  ///< Of its buffer in a frame.
};

class TileInterpreter {
 public:
  /// Holds what is the same in every tile.
  static constexpr Section prologue = 0;

  explicit TileInterpreter(Shape shape) : space(std::move(shape)) {}

  Section add_section();
  Register add(Section section, Instruction instruction);
  Instruction& operator[](Register reg) { return instructions_[reg]; }
  /// Places the buffers. Those of values that are dead are used again.
  void finish();

  /// How many parts, of `elements` elements each, are worth waking a thread for.
  int64_t grain(int64_t elements) const;

  Space space;

 private:
  friend class Frame;

  std::vector<Instruction> instructions_;
  std::vector<std::vector<Register>> sections_{1};
  int64_t frame_bytes_ = 0;
};

/// One thread's values.
class Frame {
 public:
  /// Runs the prologue.
  Frame(const TileInterpreter& interpreter, std::span<const void* const> inputs, std::span<void* const> outputs);
  /// For another thread, which may read the values that `parent` holds now.
  Frame(const Frame& parent);
  Frame& operator=(const Frame&) = delete;

  void run(Section section, const Tile& tile);

  const void* input(size_t i) const { return inputs_[i]; }
  Patch patch(Track track, const Tile& tile) const { return interpreter_.space.patch(track, tile); }
  const void* operator[](Register reg) const { return values_[reg]; }
  /// A value that later instructions update.
  void* accumulator(Register reg) const { return const_cast<void*>(values_[reg]); }
  void redirect(Register reg, void* accumulator) { values_[reg] = accumulator; }

 private:
  void allocate();

  const TileInterpreter& interpreter_;
  std::span<const void* const> inputs_;
  std::span<void* const> outputs_;
  std::unique_ptr<std::byte[]> memory_;
  const void** values_ = nullptr;
  std::byte* buffers_ = nullptr;
};

}  // namespace rabbet::detail::cpu
