#include "plan/plan.h"

#include <algorithm>

#include "core/per_thread.h"
#include "plan/instance_pool.h"

namespace rabbet::detail {
namespace {

/// Launching a graph costs about as much as launching two kernels.
constexpr size_t fewest_recorded_tasks = 3;

bool touches_caller_buffers(const Plan::Task& task) {
  const auto is_callers = [](const Plan::Place& place) { return place.space == Plan::Place::Space::caller; };
  return std::ranges::any_of(task.inputs, is_callers) || std::ranges::any_of(task.outputs, is_callers);
}

std::byte* block_of(const Plan::Instance& instance) { return instance.block ? instance.block->data() : nullptr; }

}  // namespace

Plan::Plan(DeviceImpl& device, Parts parts, bool persistent)
    : device_(device),
      parts_(std::move(parts)),
      segments_(segments(false)),
      bound_segments_(segments(true)),
      keeps_instances_(persistent && std::ranges::any_of(segments_, &Segment::recorded)) {}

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
    play(new_instance(stream), segments_, addresses, stream);
    return;
  }
  InstancePool& pool = InstancePool::of(device_);
  std::optional<Instance> idle = pool.take(this, stream);
  Instance instance = idle ? std::move(*idle) : new_instance(stream);
  // A shape that comes only once is not worth recording.
  if (instance.recordings.empty() && has_run_.exchange(true)) record(instance, segments_, addresses, stream);
  play(instance, segments_, addresses, stream);
  pool.give(this, stream, std::move(instance));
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
  if (instance.recordings.empty()) record(instance, segments_, {}, stream);
  pool.give(this, stream, std::move(instance));
}

Plan::Instance Plan::bind(Addresses addresses, StreamImpl& stream) const {
  Instance instance = new_instance(stream);
  record(instance, bound_segments_, addresses, stream);
  return instance;
}

void Plan::run_bound(const Instance& instance, Addresses addresses, StreamImpl& stream) const {
  play(instance, bound_segments_, addresses, stream);
}

Plan::Instance Plan::new_instance(StreamImpl& stream) const {
  // Nothing writes a constant, so announcing the stream once covers every call of the instance.
  for (const BufferPtr& constant : parts_.constants) constant->read_on(stream);
  const size_t bytes = parts_.explanation.activation_bytes + parts_.explanation.workspace_bytes;
  return {bytes > 0 ? device_.allocate(bytes) : nullptr};
}

void Plan::record(Instance& instance, const std::vector<Segment>& segments, Addresses addresses,
                  StreamImpl& stream) const {
  for (const Segment& segment : segments) {
    const auto work = [&](StreamImpl& capturing) {
      launch(segment.begin, segment.end, addresses, block_of(instance), capturing);
    };
    instance.recordings.push_back(segment.recorded ? stream.capture(work) : nullptr);
  }
}

void Plan::play(const Instance& instance, const std::vector<Segment>& segments, Addresses addresses,
                StreamImpl& stream) const {
  for (size_t i = 0; i < segments.size(); ++i) {
    if (!instance.recordings.empty() && instance.recordings[i]) {
      instance.recordings[i]->replay(stream);
    } else {
      launch(segments[i].begin, segments[i].end, addresses, block_of(instance), stream);
    }
  }
}

void Plan::launch(size_t begin, size_t end, Addresses addresses, std::byte* block, StreamImpl& stream) const {
  // Kept between calls: an eager operation has no time to allocate.
  auto& inputs = per_thread<std::vector<const void*>, Plan>();
  auto& outputs = per_thread<std::vector<void*>, Plan>();
  for (const Task& task : std::span(parts_.tasks).subspan(begin, end - begin)) {
    inputs.clear();
    outputs.clear();
    for (const Place& place : task.inputs) inputs.push_back(address_of(place, addresses, block));
    for (const Place& place : task.outputs) outputs.push_back(address_of(place, addresses, block));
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
