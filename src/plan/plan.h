#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "plan/settings.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

struct ValueLayout {
  TensorSpec spec;
  Strides strides;
};

/// Steps, and where each finds its operands. It never changes once built, and any number of threads may run it.
class Plan : Immovable, public std::enable_shared_from_this<Plan> {
 public:
  /// The address of the first element of each argument, and then of each result.
  using Addresses = std::span<std::byte* const>;
  using Observer = std::function<void(const Step& step, const ValueLayout& output, std::byte* address)>;

  struct Place {
    enum class Space : std::uint8_t { caller, block, constant };
    Space space = Space::block;
    size_t index = 0;  ///< Among the caller's addresses, or among the constants.
    int64_t offset = 0;
  };

  struct Task {
    std::shared_ptr<const Kernel> kernel;
    std::vector<Place> inputs;
    std::vector<Place> outputs;
    std::vector<ValueLayout> output_layouts;
    bool backward = false;
    bool is_collective = false;
    size_t lane = 0;  ///< See schedule.h.
    size_t workspace_offset = 0;
    std::vector<size_t> waits;  ///< For these tasks of other lanes.
    bool is_awaited = false;
  };

  /// Memory that a plan keeps between calls, perhaps together with other plans.
  struct Holding {
    const void* what;
    size_t bytes;
  };

  struct Parts {
    std::vector<Task> tasks;
    std::vector<BufferPtr> constants;
    std::vector<ValueLayout> results;
    std::map<size_t, ValueLayout> updates;  ///< The arguments that it writes to.
    std::vector<Holding> holdings;
    std::vector<Passing> passing;
    std::vector<size_t> staged_offsets;  ///< By address.
    Explanation explanation;             ///< The block holds its activation bytes, and then its workspace.
  };

  /// The copies around a call, each given the block. `before` must not let the next launch start early.
  struct Staging {
    std::function<void(std::byte* block)> before;
    std::function<void(std::byte* block)> after;
  };

  using CapturedGraphs =
      std::vector<std::unique_ptr<CapturedGraph>>;  ///< For each range. Null if it is launched directly.

  /// Addresses that calls keep coming with, as those of a loop do.
  struct CachedGraph {
    std::vector<std::byte*> addresses;
    int64_t calls = 0;
    CapturedGraphs graphs;  ///< Of every step, once there have been enough calls.
  };

  /// The memory of one call, and the graphs that were captured for it.
  struct Instance {
    BufferPtr block;
    CapturedGraphs graphs;
    std::vector<std::byte*> updated;         ///< The addresses of updated arguments that those hold, or will.
    std::vector<CachedGraph> cached_graphs;  ///< The most recent first.
    int64_t patience = 0;  ///< The calls before one is captured. It doubles, so that capturing never dominates.
  };

  /// A persistent plan keeps its instances between calls.
  Plan(DeviceImpl& device, Parts parts, bool persistent);
  ~Plan();

  DeviceImpl& device() const { return device_; }
  const std::vector<ValueLayout>& results() const { return parts_.results; }
  const std::map<size_t, ValueLayout>& updates() const { return parts_.updates; }
  const std::vector<Holding>& holdings() const { return parts_.holdings; }
  const Explanation& explanation() const { return parts_.explanation; }
  Passing passing(size_t address) const { return parts_.passing[address]; }
  size_t staged_offset(size_t address) const { return parts_.staged_offsets[address]; }

  /// On the current stream, which the caller has announced to the arguments' and results' buffers.
  void run(Addresses addresses, StreamImpl& stream, const Staging* staging = nullptr) const;
  /// Launches one step at a time, and shows each output.
  void run(Addresses addresses, StreamImpl& stream, const Observer& observe) const;
  /// The explanation, with each step timed alone. Without `staging`, `arguments` holds no results: those go to scratch
  /// memory.
  Explanation profile(Addresses arguments, StreamImpl& stream, const Staging* staging = nullptr) const;
  /// Captures the graphs ahead of the first call on this stream.
  void prepare(StreamImpl& stream) const;

  /// An instance whose graphs hold the caller's addresses too.
  Instance bind(Addresses addresses, StreamImpl& stream) const;
  void run_bound(const Instance& instance, Addresses addresses, StreamImpl& stream) const;

 private:
  /// Consecutive tasks that are either one graph or launched directly.
  struct LaunchRange {
    size_t begin;
    size_t end;
    bool captured;
  };

  std::vector<LaunchRange> ranges(bool capture_caller_buffers) const;
  bool touches_passing_buffers(const Task& task) const;
  bool has_same_updates(Instance& instance, Addresses addresses) const;
  bool can_hold_addresses(const Task& task) const;
  int64_t least_patience() const { return parts_.passing.empty() ? 16 : 2; }
  size_t block_bytes() const;
  void run_instance(Instance& instance, Addresses addresses, StreamImpl& stream) const;
  /// With a block of its own, unless it is given one.
  Instance new_instance(StreamImpl& stream, BufferPtr block = nullptr) const;
  const CapturedGraphs* cached_graph_for(Instance& instance, Addresses addresses, StreamImpl& stream) const;
  CapturedGraphs capture(const std::vector<LaunchRange>& ranges, Addresses addresses, std::byte* block,
                         StreamImpl& stream) const;
  void replay(const std::vector<LaunchRange>& ranges, const CapturedGraphs& graphs, Addresses addresses,
              std::byte* block, StreamImpl& stream) const;
  void launch(size_t begin, size_t end, Addresses addresses, std::byte* block, StreamImpl& stream) const;
  void launch_in_lanes(const LaunchRange& range, Addresses addresses, std::byte* block, StreamImpl& capturing) const;
  inline void launch_step(size_t step, const Launch& launch) const;
  double time_step(size_t step, Addresses addresses, std::byte* block, StreamImpl& stream) const;
  std::byte* workspace_of(const Task& task, std::byte* block) const {
    return block + parts_.explanation.activation_bytes + task.workspace_offset;
  }
  std::byte* address_of(const Place& place, Addresses addresses, std::byte* block) const;

  DeviceImpl& device_;
  Parts parts_;
  std::vector<LaunchRange> ranges_;
  std::vector<LaunchRange> bound_ranges_;
  bool keeps_instances_;
  bool caches_graphs_;
  mutable std::atomic<bool> has_run_ = false;
};

}  // namespace rabbet::detail
