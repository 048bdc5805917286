#include "plan/plan.h"

#include <algorithm>

#include "core/per_thread.h"
#include "plan/instance_pool.h"

namespace rabbet::detail {
namespace {

/// Launching a graph costs about as much as launching two kernels.
constexpr size_t fewest_recorded_tasks = 3;
constexpr size_t most_habits = 4;

bool touches_caller_buffers(const Plan::Task& task) {
  const auto is_callers = [](const Plan::Place& place) { return place.space == Plan::Place::Space::caller; };
  return std::ranges::any_of(task.inputs, is_callers) || std::ranges::any_of(task.outputs, is_callers);
}

/// A library may record a copy or a fill, which unlike a launch holds on to the allocation behind an address.
bool can_outlive_its_buffers(const Plan::Task& task) {
  return task.kernel->only_launches || !touches_caller_buffers(task);
}

std::byte* block_of(const Plan::Instance& instance) { return instance.block ? instance.block->data() : nullptr; }

}  // namespace

Plan::Plan(DeviceImpl& device, Parts parts, bool persistent)
    : device_(device),
      parts_(std::move(parts)),
      segments_(segments(false)),
      bound_segments_(segments(true)),
      keeps_instances_(persistent && std::ranges::any_of(segments_, &Segment::recorded)),
      forms_habits_(std::ranges::all_of(parts_.tasks, can_outlive_its_buffers)) {}

Plan::~Plan() {
  if (keeps_instances_) InstancePool::of(device_).drop(this);
}

std::vector<Plan::Segment> Plan::segments(bool record_caller_buffers) const {
  std::vector<Segment> result;
  for (size_t i = 0; i < parts_.tasks.size(); ++i) {
    const Task& task = parts_.tasks[i];
    const bool recorded =
        !device_.is_cpu() && task.kernel->capturable && (record_caller_buffers || !touches_caller_buffers(task));
    if (result.empty() || result.back().recorded != recorded) result.push_back({i, i, recorded});
    result.back().end = i + 1;
  }
  for (Segment& segment : result) {
    if (!record_caller_buffers && segment.end - segment.begin < fewest_recorded_tasks) segment.recorded = false;
  }
  return result;
}

void Plan::run(Addresses addresses, StreamImpl& stream) const {
  if (!keeps_instances_) {
    const Instance instance = new_instance(stream);
    launch(0, parts_.tasks.size(), addresses, block_of(instance), stream);
    return;
  }
  InstancePool& pool = InstancePool::of(device_);
  std::optional<Instance> idle = pool.take(this, stream);
  Instance instance = idle ? std::move(*idle) : new_instance(stream);
  if (const Recordings* whole = forms_habits_ ? recordings_for_habit(instance, addresses, stream) : nullptr) {
    play(bound_segments_, *whole, addresses, block_of(instance), stream);
  } else {
    // A shape that comes only once is not worth recording.
    if (instance.recordings.empty() && has_run_.exchange(true))
      instance.recordings = record(segments_, addresses, block_of(instance), stream);
    play(segments_, instance.recordings, addresses, block_of(instance), stream);
  }
  pool.give(this, stream, std::move(instance));
}

/// Each border between a graph and a direct launch idles the GPU for microseconds. A habit's one graph has none.
const Plan::Recordings* Plan::recordings_for_habit(Instance& instance, Addresses addresses, StreamImpl& stream) const {
  std::vector<Habit>& habits = instance.habits;
  auto found =
      std::ranges::find_if(habits, [&](const Habit& habit) { return std::ranges::equal(habit.addresses, addresses); });
  if (found == habits.end()) {
    if (habits.size() == most_habits) habits.pop_back();
    found = habits.insert(habits.end(), Habit{{addresses.begin(), addresses.end()}});
  }
  std::rotate(habits.begin(), found, found + 1);
  Habit& habit = habits.front();
  if (habit.recordings.empty() && ++habit.calls >= instance.patience) {
    instance.patience *= 2;
    habit.recordings = record(bound_segments_, addresses, block_of(instance), stream);
  }
  return habit.recordings.empty() ? nullptr : &habit.recordings;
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

void Plan::prepare(StreamImpl& stream) const {
  if (!keeps_instances_) return;
  InstancePool& pool = InstancePool::of(device_);
  std::optional<Instance> idle = pool.take(this, stream);
  Instance instance = idle ? std::move(*idle) : new_instance(stream);
  if (instance.recordings.empty()) instance.recordings = record(segments_, {}, block_of(instance), stream);
  pool.give(this, stream, std::move(instance));
}

Plan::Instance Plan::bind(Addresses addresses, StreamImpl& stream) const {
  Instance instance = new_instance(stream);
  instance.recordings = record(bound_segments_, addresses, block_of(instance), stream);
  return instance;
}

void Plan::run_bound(const Instance& instance, Addresses addresses, StreamImpl& stream) const {
  play(bound_segments_, instance.recordings, addresses, block_of(instance), stream);
}

Plan::Instance Plan::new_instance(StreamImpl& stream) const {
  // Nothing writes a constant, so announcing the stream once covers every call of the instance.
  for (const BufferPtr& constant : parts_.constants) constant->read_on(stream);
  const size_t bytes = parts_.explanation.activation_bytes + parts_.explanation.workspace_bytes;
  return {bytes > 0 ? device_.allocate(bytes) : nullptr};
}

Plan::Recordings Plan::record(const std::vector<Segment>& segments, Addresses addresses, std::byte* block,
                              StreamImpl& stream) const {
  Recordings recordings;
  for (const Segment& segment : segments) {
    const auto work = [&](StreamImpl& capturing) { launch(segment.begin, segment.end, addresses, block, capturing); };
    recordings.push_back(segment.recorded ? stream.capture(work) : nullptr);
  }
  return recordings;
}

void Plan::play(const std::vector<Segment>& segments, const Recordings& recordings, Addresses addresses,
                std::byte* block, StreamImpl& stream) const {
  for (size_t i = 0; i < segments.size(); ++i) {
    if (!recordings.empty() && recordings[i]) {
      recordings[i]->replay(stream);
    } else {
      launch(segments[i].begin, segments[i].end, addresses, block, stream);
    }
  }
}

void Plan::launch(size_t begin, size_t end, Addresses addresses, std::byte* block, StreamImpl& stream) const {
  // Kept between calls: an eager operation has no time to allocate.
  auto& operands = per_thread<std::vector<void*>, Plan>();
  for (const Task& task : std::span(parts_.tasks).subspan(begin, end - begin)) {
    if (operands.size() < task.inputs.size() + task.outputs.size())
      operands.resize(task.inputs.size() + task.outputs.size());
    void** next = operands.data();
    for (const Place& place : task.inputs) *next++ = address_of(place, addresses, block);
    for (const Place& place : task.outputs) *next++ = address_of(place, addresses, block);
    const std::span inputs(operands.data(), task.inputs.size());
    const std::span outputs(next - task.outputs.size(), next);
    task.kernel->launch({inputs, outputs, block + parts_.explanation.activation_bytes, stream, task.backward});
  }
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
