#include "plan/timing.h"

#include <algorithm>

namespace rabbet::detail {

double microseconds_of(const std::function<void()>& work, StreamImpl& stream) {
  const EventPtr start = stream.record(StreamImpl::Timing::on);
  work();
  const EventPtr end = stream.record(StreamImpl::Timing::on);
  end->synchronize();
  return 1e3 * end->milliseconds_since(*start);
}

double microseconds_a_launch(const std::function<void(StreamImpl&)>& launch, bool capturable, StreamImpl& stream,
                             double to_beat) {
  launch(stream);  // loads its code
  double estimate = microseconds_of([&] { launch(stream); }, stream);
  constexpr double launch_noise = 50;
  const auto looks_slow = [&] { return estimate > 2 * to_beat + launch_noise; };
  // On the host, one try may have lost its core for a few milliseconds.
  for (int retry = 0; retry < 2 && !stream.asynchronous() && looks_slow() && estimate < 2 * to_beat + 1e4; ++retry)
    estimate = std::min(estimate, microseconds_of([&] { launch(stream); }, stream));
  if (looks_slow() || !capturable) return estimate;

  // Replayed back to back, as in a plan, so that the host's part does not count.
  const int repeats = std::clamp(static_cast<int>(400 / std::max(estimate, 1.0)), 1, 20);
  const auto graph = stream.capture([&](StreamImpl& capturing) {
    for (int i = 0; i < repeats; ++i) launch(capturing);
  });
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < (estimate > 2e4 ? 1 : 3); ++round) {
    if (stream.asynchronous()) graph->replay(stream);  // keeps the device busy while the timed one is queued
    best = std::min(best, microseconds_of([&] { graph->replay(stream); }, stream) / repeats);
  }
  return best;
}

}  // namespace rabbet::detail
