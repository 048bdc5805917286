#include "plan/plan.h"

#include <algorithm>
#include <utility>

#include "core/joined_capture.h"
#include "core/per_thread.h"
#include "core/text.h"
#include "plan/instance_pool.h"
#include "plan/timing.h"

namespace rabbet::detail {
namespace {

/// Launching a graph costs about as much as launching two kernels.
constexpr size_t fewest_captured_tasks = 3;
constexpr size_t most_cached_graphs = 4;

bool touches_caller_buffers(const Plan::Task& task) {
  const auto is_callers = [](const Plan::Place& place) { return place.space == Plan::Place::Space::caller; };
  return std::ranges::any_of(task.inputs, is_callers) || std::ranges::any_of(task.outputs, is_callers);
}

/// A library may capture a copy or a fill, which unlike a launch holds on to the allocation behind an address.
bool can_outlive_its_buffers(const Plan::Task& task) {
  return task.kernel->only_launches || !touches_caller_buffers(task);
}

std::byte* block_of(const Plan::Instance& instance) { return instance.block ? instance.block->data() : nullptr; }

class ProfilerRange : Immovable {
 public:
  ProfilerRange(const Profiler& profiler, const Step& step) : profiler_(profiler) {
    profiler.begin_range(cat(join(step.operations, " + "), step.labels.empty() ? "" : ": ", join(step.labels, ", ")));
  }
  ~ProfilerRange() { profiler_.end_range(); }

 private:
  const Profiler& profiler_;
};

[[gnu::cold, gnu::noinline]] void launch_in_range(const Kernel& kernel, const Launch& launch, const Step& step) {
  const ProfilerRange range(*launch.stream.profiler(), step);
  kernel.launch(launch);
}

}  // namespace

Plan::Plan(DeviceImpl& device, Parts parts, bool persistent)
    : device_(device),
      parts_(std::move(parts)),
      ranges_(ranges(false)),
      bound_ranges_(ranges(true)),
      keeps_instances_(persistent &&
                       std::ranges::any_of(parts_.passing.empty() ? ranges_ : bound_ranges_, &LaunchRange::captured)),
      caches_graphs_(parts_.passing.empty() ? std::ranges::all_of(parts_.tasks, can_outlive_its_buffers)
                                            : contains(parts_.passing, Passing::steady)) {
  if (keeps_instances_) InstancePool::of(device_);  // making the pool can fail, and the destructor must not
}

Plan::~Plan() {
  if (keeps_instances_) InstancePool::of(device_).drop(this);
}

std::vector<Plan::LaunchRange> Plan::ranges(bool capture_caller_buffers) const {
  std::vector<LaunchRange> result;
  for (size_t i = 0; i < parts_.tasks.size(); ++i) {
    const Task& task = parts_.tasks[i];
    const bool captured = !device_.is_cpu() && task.kernel->capturable &&
                          (capture_caller_buffers ? can_hold_addresses(task) : !touches_passing_buffers(task));
    if (result.empty() || result.back().captured != captured) result.push_back({i, i, captured});
    result.back().end = i + 1;
  }
  for (LaunchRange& range : result) {
    if (!capture_caller_buffers && range.end - range.begin < fewest_captured_tasks) range.captured = false;
  }
  return result;
}

/// Arguments that a plan updates, such as weights, stay where they are from call to call.
bool Plan::touches_passing_buffers(const Task& task) const {
  const auto passes = [&](const Place& place) {
    return place.space == Place::Space::caller && !parts_.updates.contains(place.index);
  };
  return !can_outlive_its_buffers(task) || std::ranges::any_of(task.inputs, passes) ||
         std::ranges::any_of(task.outputs, passes);
}

/// If not, the instance forgets the graphs that hold them.
bool Plan::has_same_updates(Instance& instance, Addresses addresses) const {
  instance.updated.resize(parts_.updates.size());
  bool are_same = true;
  auto held = instance.updated.begin();
  for (const auto& [i, layout] : parts_.updates) are_same &= std::exchange(*held++, addresses[i]) == addresses[i];
  if (!are_same) instance.graphs.clear();
  return are_same;
}

bool Plan::can_hold_addresses(const Task& task) const {
  if (parts_.passing.empty()) return true;
  const auto is_fresh = [&](const Place& place) {
    return place.space == Place::Space::caller && passing(place.index) == Passing::fresh;
  };
  return can_outlive_its_buffers(task) && std::ranges::none_of(task.inputs, is_fresh) &&
         std::ranges::none_of(task.outputs, is_fresh);
}

void Plan::run(Addresses addresses, StreamImpl& stream, const Staging* staging) const {
  const auto staged = [&](const Instance& instance, const auto& work) {
    if (staging != nullptr) staging->before(block_of(instance));
    work();
    if (staging != nullptr) staging->after(block_of(instance));
  };
  JoinedCapture* const capture = JoinedCapture::of(stream);
  if (capture != nullptr) {
    for (size_t i = 0; i < parts_.tasks.size(); ++i) {
      if (!parts_.tasks[i].kernel->capturable)
        fail(join(parts_.explanation.steps[i].operations, " + "), " cannot be part of the CUDA graph being captured");
    }
    capture->keep(shared_from_this());
  }
  // A graph cannot be launched into a capture, and the caller's may run beside any other use of a shared block.
  if (!keeps_instances_ || capture != nullptr) {
    const Instance instance = new_instance(stream);
    return staged(instance, [&] { launch(0, parts_.tasks.size(), addresses, block_of(instance), stream); });
  }
  InstancePool::Lease lease(*this, stream, block_bytes());
  Instance& instance = lease.instance();
  if (!instance.block) instance = new_instance(stream, lease.block());
  staged(instance, [&] { run_instance(instance, addresses, stream); });
}

void Plan::run_instance(Instance& instance, Addresses addresses, StreamImpl& stream) const {
  if (const CapturedGraphs* whole = caches_graphs_ ? cached_graph_for(instance, addresses, stream) : nullptr)
    return replay(bound_ranges_, *whole, addresses, block_of(instance), stream);
  // A shape that comes only once is not worth capturing. Nor are the stretches between steady addresses.
  const bool expects_whole = contains(parts_.passing, Passing::steady) && instance.patience <= 4 * least_patience();
  const bool repeats = has_same_updates(instance, addresses);
  if (instance.graphs.empty() && !expects_whole && has_run_.exchange(true) && repeats)
    instance.graphs = capture(ranges_, addresses, block_of(instance), stream);
  replay(ranges_, instance.graphs, addresses, block_of(instance), stream);
}

/// Switching between a CUDA graph and a direct launch idles the GPU for microseconds. When calls repeat the same
/// addresses, capture the whole plan as one graph.
const Plan::CapturedGraphs* Plan::cached_graph_for(Instance& instance, Addresses addresses, StreamImpl& stream) const {
  std::vector<CachedGraph>& cached_graphs = instance.cached_graphs;
  auto found = std::ranges::find_if(cached_graphs, [&](const CachedGraph& cached) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (cached.addresses[i] != addresses[i] && (parts_.passing.empty() || passing(i) == Passing::steady))
        return false;
    }
    return true;
  });
  if (found == cached_graphs.end()) {
    if (cached_graphs.size() == most_cached_graphs) cached_graphs.pop_back();
    found = cached_graphs.insert(cached_graphs.end(), CachedGraph{{addresses.begin(), addresses.end()}});
  }
  std::rotate(cached_graphs.begin(), found, found + 1);
  CachedGraph& cached = cached_graphs.front();
  ++cached.calls;
  if (cached.graphs.empty() && cached.calls >= instance.patience) {
    instance.patience *= 2;
    cached.calls = 0;
    cached.graphs = capture(bound_ranges_, addresses, block_of(instance), stream);
  }
  // Each sequence has a cache of its own, so one graph that has paid off speaks for the next.
  if (!parts_.passing.empty() && !cached.graphs.empty() && cached.calls == 2 * least_patience())
    instance.patience = least_patience();
  return cached.graphs.empty() ? nullptr : &cached.graphs;
}

void Plan::run(Addresses addresses, StreamImpl& stream, const Observer& observe) const {
  const Instance instance = new_instance(stream);
  for (size_t i = 0; i < parts_.tasks.size(); ++i) {
    launch(i, i + 1, addresses, block_of(instance), stream);
    const Task& task = parts_.tasks[i];
    for (size_t k = 0; k < task.outputs.size(); ++k) {
      observe(parts_.explanation.steps[i], task.output_layouts[k],
              address_of(task.outputs[k], addresses, block_of(instance)));
    }
  }
}

Explanation Plan::profile(Addresses arguments, StreamImpl& stream, const Staging* staging) const {
  std::vector<std::byte*> addresses(arguments.begin(), arguments.end());
  std::vector<BufferPtr> scratch;
  const auto scratch_for = [&](const ValueLayout& value, const std::byte* original) {
    const Extent extent = extent_of(value.spec.shape, value.strides);
    const auto element = static_cast<int64_t>(size_of(value.spec.dtype));
    const size_t lead = extent.lead(element);
    std::byte* first = scratch.emplace_back(device_.allocate(lead + extent.end * element))->data() + lead;
    if (original != nullptr && extent.size() > 0)
      stream.copy(first + extent.begin * element, original + extent.begin * element, extent.size() * element);
    return first;
  };
  for (const ValueLayout& result : std::span(parts_.results).first(staging != nullptr ? 0 : parts_.results.size()))
    addresses.push_back(scratch_for(result, nullptr));
  for (const auto& [i, layout] : parts_.updates) addresses[i] = scratch_for(layout, addresses[i]);
  const Instance instance = new_instance(stream);
  if (staging != nullptr) staging->before(block_of(instance));
  Explanation timed = parts_.explanation;
  const std::scoped_lock lock(device_.tuning_mutex());
  for (size_t i = 0; i < timed.steps.size(); ++i) {
    if (parts_.tasks[i].is_collective) {
      launch(i, i + 1, addresses, block_of(instance), stream);
    } else {
      timed.steps[i].microseconds = time_step(i, addresses, block_of(instance), stream);
    }
  }
  stream.synchronize();
  stream.report_faults();
  return timed;
}

/// Leaves the step's outputs as one launch would.
double Plan::time_step(size_t step, Addresses addresses, std::byte* block, StreamImpl& stream) const {
  const Task& task = parts_.tasks[step];
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  for (const Place& place : task.inputs) inputs.push_back(address_of(place, addresses, block));
  for (const Place& place : task.outputs) outputs.push_back(address_of(place, addresses, block));
  // Repeated in place, a step would feed on its own output.
  std::vector<BufferPtr> aside;
  for (size_t i = 0; i < outputs.size() && !contains(parts_.explanation.steps[step].operations, Append::name); ++i) {
    if (contains(inputs, outputs[i]))
      outputs[i] = aside.emplace_back(device_.allocate(byte_count(task.output_layouts[i].spec)))->data();
  }
  const auto once = [&](StreamImpl& on) {
    launch_step(step, {inputs, outputs, workspace_of(task, block), on, task.backward});
  };
  const double microseconds = microseconds_a_launch(once, task.kernel->capturable, stream);
  if (!aside.empty()) launch(step, step + 1, addresses, block, stream);
  return microseconds;
}

void Plan::prepare(StreamImpl& stream) const {
  if (!keeps_instances_ || contains(parts_.passing, Passing::steady) || !parts_.updates.empty()) return;
  InstancePool::Lease lease(*this, stream, block_bytes());
  Instance& instance = lease.instance();
  if (!instance.block) instance = new_instance(stream, lease.block());
  if (instance.graphs.empty()) instance.graphs = capture(ranges_, {}, block_of(instance), stream);
}

Plan::Instance Plan::bind(Addresses addresses, StreamImpl& stream) const {
  Instance instance = new_instance(stream);
  instance.graphs = capture(bound_ranges_, addresses, block_of(instance), stream);
  return instance;
}

void Plan::run_bound(const Instance& instance, Addresses addresses, StreamImpl& stream) const {
  replay(bound_ranges_, instance.graphs, addresses, block_of(instance), stream);
}

size_t Plan::block_bytes() const { return parts_.explanation.activation_bytes + parts_.explanation.workspace_bytes; }

Plan::Instance Plan::new_instance(StreamImpl& stream, BufferPtr block) const {
  // Nothing writes a constant, so announcing the stream once covers every call of the instance.
  for (const BufferPtr& constant : parts_.constants) constant->read_on(stream);
  return {.block = !block && block_bytes() > 0 ? device_.allocate(block_bytes()) : std::move(block),
          .patience = least_patience()};
}

Plan::CapturedGraphs Plan::capture(const std::vector<LaunchRange>& ranges, Addresses addresses, std::byte* block,
                                   StreamImpl& stream) const {
  CapturedGraphs graphs;
  for (const LaunchRange& range : ranges) {
    const auto work = [&](StreamImpl& capturing) { launch_in_lanes(range, addresses, block, capturing); };
    graphs.push_back(range.captured ? stream.capture(work) : nullptr);
  }
  return graphs;
}

void Plan::replay(const std::vector<LaunchRange>& ranges, const CapturedGraphs& graphs, Addresses addresses,
                  std::byte* block, StreamImpl& stream) const {
  for (size_t i = 0; i < ranges.size(); ++i) {
    if (!graphs.empty() && graphs[i]) {
      graphs[i]->replay(stream);
    } else {
      launch(ranges[i].begin, ranges[i].end, addresses, block, stream);
    }
  }
}

void Plan::launch(size_t begin, size_t end, Addresses addresses, std::byte* block, StreamImpl& stream) const {
  // Kept between calls: an eager operation has no time to allocate.
  auto& operands = per_thread<std::vector<void*>, Plan>();
  for (size_t step = begin; step < end; ++step) {
    const Task& task = parts_.tasks[step];
    if (operands.size() < task.inputs.size() + task.outputs.size())
      operands.resize(task.inputs.size() + task.outputs.size());
    void** next = operands.data();
    for (const Place& place : task.inputs) *next++ = address_of(place, addresses, block);
    for (const Place& place : task.outputs) *next++ = address_of(place, addresses, block);
    const std::span inputs(operands.data(), task.inputs.size());
    const std::span outputs(next - task.outputs.size(), next);
    launch_step(step, {inputs, outputs, workspace_of(task, block), stream, task.backward});
  }
}

void Plan::launch_in_lanes(const LaunchRange& range, Addresses addresses, std::byte* block,
                           StreamImpl& capturing) const {
  const auto tasks = std::span(parts_.tasks).subspan(range.begin, range.end - range.begin);
  if (std::ranges::none_of(tasks, &Task::lane)) return launch(range.begin, range.end, addresses, block, capturing);
  std::map<size_t, StreamImpl*> lanes;
  std::map<size_t, EventPtr> events;
  for (size_t step = range.begin; step < range.end; ++step) {
    const Task& task = parts_.tasks[step];
    StreamImpl*& lane = lanes[task.lane];
    if (lane == nullptr) (lane = &capturing.lane(task.lane))->follow(capturing);
    for (const size_t earlier : task.waits) {
      if (earlier >= range.begin) lane->wait(*events.at(earlier));
    }
    launch(step, step + 1, addresses, block, *lane);
    if (task.is_awaited) events[step] = lane->record(StreamImpl::Timing::off);
  }
  for (const auto& [index, lane] : lanes) capturing.follow(*lane);
}

inline void Plan::launch_step(size_t step, const Launch& launch) const {
  const Kernel& kernel = *parts_.tasks[step].kernel;
  if (launch.stream.profiler() == nullptr) return kernel.launch(launch);
  launch_in_range(kernel, launch, parts_.explanation.steps[step]);
}

std::byte* Plan::address_of(const Place& place, Addresses addresses, std::byte* block) const {
  switch (place.space) {
    case Place::Space::caller: return addresses[place.index] + place.offset;
    case Place::Space::constant: return parts_.constants[place.index]->data() + place.offset;
    case Place::Space::block: break;
  }
  return block + place.offset;
}

}  // namespace rabbet::detail
