#include "backends/cpu/fused/program.h"

#include <algorithm>

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t cache_line = 64;

}  // namespace

Section Program::add_section() {
  sections_.emplace_back();
  return sections_.size() - 1;
}

Slot Program::add(Section section, Instruction instruction) {
  instruction.section = section;
  instructions_.push_back(std::move(instruction));
  sections_[section].push_back(instructions_.size() - 1);
  return instructions_.size() - 1;
}

void Program::finish() {
  // Sections repeat, so a value that another one reads needs a buffer to itself.
  std::vector<bool> shared(instructions_.size());
  std::vector<Slot> last_reader(instructions_.size());
  for (Slot slot = 0; slot < instructions_.size(); ++slot) {
    last_reader[slot] = slot;
    for (const Slot read : instructions_[slot].reads) {
      last_reader[read] = slot;
      if (instructions_[read].section != instructions_[slot].section) shared[read] = true;
    }
  }

  const int64_t elements = space.first_tile().size();
  std::vector<Slot> dead;
  for (const std::vector<Slot>& section : sections_) {
    for (const Slot slot : section) {
      Instruction& instruction = instructions_[slot];
      const auto spare = std::ranges::find(dead, instruction.element_bytes,
                                           [&](Slot other) { return instructions_[other].element_bytes; });
      if (shared[slot] || spare == dead.end()) {
        instruction.offset = frame_bytes_;
        // The extra line keeps buffers from falling on the same cache sets.
        frame_bytes_ += round_up(elements * instruction.element_bytes, cache_line) + cache_line;
      } else {
        instruction.offset = instructions_[*spare].offset;
        dead.erase(spare);
      }
      const auto release = [&](Slot value) {
        if (shared[value] || last_reader[value] != slot) return;
        dead.push_back(value);
        last_reader[value] = instructions_.size();
      };
      std::ranges::for_each(instruction.reads, release);
      release(slot);
    }
  }
}

int64_t Program::grain(int64_t elements) const {
  constexpr int64_t least_work = 1 << 16;
  int64_t cost = 1;
  for (const Instruction& instruction : instructions_) cost += instruction.section == prologue ? 0 : instruction.cost;
  return ceil_div(ceil_div(least_work, cost), elements);
}

Frame::Frame(const Program& program, std::span<const void* const> inputs, std::span<void* const> outputs)
    : program_(program), inputs_(inputs), outputs_(outputs) {
  allocate();
  run(Program::prologue, program.space.first_tile());
}

Frame::Frame(const Frame& parent) : program_(parent.program_), inputs_(parent.inputs_), outputs_(parent.outputs_) {
  allocate();
  std::copy_n(parent.values_, program_.instructions_.size(), values_);
}

void Frame::allocate() {
  const size_t slots = program_.instructions_.size();
  memory_ = std::make_unique_for_overwrite<std::byte[]>(slots * sizeof(void*) + cache_line + program_.frame_bytes_);
  values_ = reinterpret_cast<const void**>(memory_.get());
  std::fill_n(values_, slots, nullptr);
  buffers_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<std::uintptr_t>(values_ + slots), cache_line));
}

void Frame::run(Section section, const Tile& tile) {
  for (const Slot slot : program_.sections_[section]) {
    const Instruction& instruction = program_.instructions_[slot];
    void* buffer = buffers_ + instruction.offset;
    if (!instruction.store) {
      values_[slot] = instruction.run(*this, tile, buffer);
      continue;
    }
    const Patch place = patch(instruction.store->track, tile);
    void* memory = advance(outputs_[instruction.store->output], place.start * instruction.element_bytes);
    values_[slot] = instruction.run(*this, tile, place.is_dense(tile) ? memory : buffer);
    if (values_[slot] != memory) {
      instruction.store->copy(memory, place.steps, values_[slot], tile.dense(), tile.rows, tile.columns);
    }
  }
}

}  // namespace rabbet::detail::cpu
