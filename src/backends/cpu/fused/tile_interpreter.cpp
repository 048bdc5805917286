#include "backends/cpu/fused/tile_interpreter.h"

#include <algorithm>

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t cache_line = 64;

}  // namespace

Section TileInterpreter::add_section() {
  sections_.emplace_back();
  return sections_.size() - 1;
}

Register TileInterpreter::add(Section section, Instruction instruction) {
  instruction.section = section;
  instructions_.push_back(std::move(instruction));
  sections_[section].push_back(instructions_.size() - 1);
  return instructions_.size() - 1;
}

void TileInterpreter::finish() {
  // Sections repeat, so a value that another one reads needs a buffer to itself.
  std::vector<bool> shared(instructions_.size());
  std::vector<Register> last_reader(instructions_.size());
  for (Register reg = 0; reg < instructions_.size(); ++reg) {
    last_reader[reg] = reg;
    for (const Register read : instructions_[reg].reads) {
      last_reader[read] = reg;
      if (instructions_[read].section != instructions_[reg].section) shared[read] = true;
    }
  }

  const int64_t elements = space.first_tile().size();
  std::vector<Register> dead;
  for (const std::vector<Register>& section : sections_) {
    for (const Register reg : section) {
      Instruction& instruction = instructions_[reg];
      const auto spare = std::ranges::find(dead, instruction.element_bytes,
                                           [&](Register other) { return instructions_[other].element_bytes; });
      if (shared[reg] || spare == dead.end()) {
        instruction.offset = frame_bytes_;
        // The extra line keeps buffers from falling on the same cache sets.
        frame_bytes_ += round_up(elements * instruction.element_bytes, cache_line) + cache_line;
      } else {
        instruction.offset = instructions_[*spare].offset;
        dead.erase(spare);
      }
      const auto release = [&](Register value) {
        if (shared[value] || last_reader[value] != reg) return;
        dead.push_back(value);
        last_reader[value] = instructions_.size();
      };
      std::ranges::for_each(instruction.reads, release);
      release(reg);
    }
  }
}

int64_t TileInterpreter::grain(int64_t elements) const {
  constexpr int64_t least_work = 1 << 16;
  int64_t cost = 1;
  for (const Instruction& instruction : instructions_) cost += instruction.section == prologue ? 0 : instruction.cost;
  return ceil_div(ceil_div(least_work, cost), elements);
}

Frame::Frame(const TileInterpreter& interpreter, std::span<const void* const> inputs, std::span<void* const> outputs)
    : interpreter_(interpreter), inputs_(inputs), outputs_(outputs) {
  allocate();
  run(TileInterpreter::prologue, interpreter.space.first_tile());
}

Frame::Frame(const Frame& parent)
    : interpreter_(parent.interpreter_), inputs_(parent.inputs_), outputs_(parent.outputs_) {
  allocate();
  std::copy_n(parent.values_, interpreter_.instructions_.size(), values_);
}

void Frame::allocate() {
  const size_t registers = interpreter_.instructions_.size();
  memory_ =
      std::make_unique_for_overwrite<std::byte[]>(registers * sizeof(void*) + cache_line + interpreter_.frame_bytes_);
  values_ = reinterpret_cast<const void**>(memory_.get());
  std::fill_n(values_, registers, nullptr);
  buffers_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<std::uintptr_t>(values_ + registers), cache_line));
}

void Frame::run(Section section, const Tile& tile) {
  for (const Register reg : interpreter_.sections_[section]) {
    const Instruction& instruction = interpreter_.instructions_[reg];
    void* buffer = buffers_ + instruction.offset;
    if (!instruction.store) {
      values_[reg] = instruction.run(*this, tile, buffer);
      continue;
    }
    const Patch place = patch(instruction.store->track, tile);
    void* memory = advance(outputs_[instruction.store->output], place.start * instruction.element_bytes);
    values_[reg] = instruction.run(*this, tile, place.is_dense(tile) ? memory : buffer);
    if (values_[reg] != memory)
      instruction.store->copy(memory, place.steps, values_[reg], tile.dense(), tile.rows, tile.columns);
  }
}

}  // namespace rabbet::detail::cpu
