#include "plan/autotuner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plan/kernel_bench.h"
#include "plan/timing.h"

namespace rabbet::detail {
namespace {

/// In a longer plan, one step's share is lost in the noise, and its tensors are too large for any cache anyway.
constexpr double longest_plan_microseconds = 3000;
constexpr double round_microseconds = 600;
constexpr int rounds = 6;
constexpr int most_laps = 3;

/// Made-up data may hold a bad index, and that must not be reported to the caller.
class PrivateStream : Immovable {
 public:
  explicit PrivateStream(DeviceImpl& device)
      : device_(device), callers_(std::exchange(device.current_stream_slot(), device.lease_stream())) {}
  ~PrivateStream() {
    const std::shared_ptr<StreamImpl> own = std::exchange(device_.current_stream_slot(), std::move(callers_));
    try {
      own->synchronize();
      own->report_faults();
    } catch (...) {  // NOLINT(bugprone-empty-catch): left there, it would reach the readers of the trials' constants
    }
  }

 private:
  DeviceImpl& device_;
  std::shared_ptr<StreamImpl> callers_;
};

/// A plan, captured on made-up operands.
class Trial {
 public:
  Trial(std::unique_ptr<Plan> plan, Plan::Addresses addresses) : plan_(std::move(plan)), addresses_(addresses) {
    stream().synchronize();  // its constants must be complete
    instance_ = plan_->bind(addresses_, stream());
  }

  double microseconds(int repeats) const {
    run();  // keeps the device busy while the timed ones are queued
    const auto run_all = [&] {
      for (int i = 0; i < repeats; ++i) run();
    };
    return microseconds_of(run_all, stream()) / repeats;
  }

 private:
  StreamImpl& stream() const { return plan_->device().current_stream(); }
  void run() const { plan_->run_bound(instance_, addresses_, stream()); }

  std::unique_ptr<Plan> plan_;
  Plan::Addresses addresses_;
  Plan::Instance instance_;
};

/// They take turns, since a GPU's clock drifts. The challenger may lose one round.
bool beats(const Trial& challenger, const Trial& holder, int repeats) {
  int losses = 0;
  for (int round = 0; round < rounds && losses <= 1; ++round) {
    const double to_beat = holder.microseconds(repeats);
    losses += static_cast<int>(challenger.microseconds(repeats) > 0.9995 * to_beat);
  }
  return losses <= 1;
}

bool is_safe_on_made_up_data(const Assignment& assignment) {
  return assignment.kernel->capturable && KernelBench::suits(assignment.piece.group);
}

}  // namespace

void tune_in_plan(const Graph& graph, std::vector<Assignment>& assignments, const std::vector<KernelSearch*>& searches,
                  const TrialAssembler& assemble, const PlanSettings& settings,
                  const std::function<bool()>& is_out_of_time) {
  std::vector<KernelSearch*> undecided;
  std::map<const KernelSearch*, size_t> steps_of;
  double estimate = 0;
  for (KernelSearch* search : searches) {
    estimate += search->selection().microseconds().value_or(0);
    if (++steps_of[search] == 1 && !search->runners_up().empty()) undecided.push_back(search);
  }
  if (assignments.size() < 3 || undecided.empty() || estimate > longest_plan_microseconds || is_out_of_time() ||
      !std::ranges::all_of(assignments, is_safe_on_made_up_data)) {
    return;
  }
  std::ranges::stable_sort(undecided, std::greater{}, [&](const KernelSearch* one) { return steps_of[one]; });
  const auto assign = [&](const KernelSearch* search, const std::shared_ptr<const Kernel>& kernel) {
    for (size_t i = 0; i < searches.size(); ++i) {
      if (searches[i] == search) assignments[i].kernel = search->adapted(kernel, assignments[i].piece.group);
    }
  };
  const int repeats = std::clamp(static_cast<int>(round_microseconds / std::max(estimate, 1.0)), 1, 8);

  const PrivateStream stream(*settings.device);
  try {
    const Group whole{graph};
    const KernelBench bench(whole, *settings.device);
    const std::vector<std::byte*> addresses = bench.addresses();
    Trial holder(assemble(assignments), addresses);
    // A new winner changes what suits its neighbours, so a full tuning goes round again.
    int laps = settings.options.tune == Tune::full ? most_laps : 1;
    for (bool improved = true; std::exchange(improved, false) && laps > 0; --laps) {
      for (KernelSearch* search : undecided) {
        for (const auto& runner_up : search->runners_up()) {
          if (is_out_of_time()) break;
          assign(search, runner_up);
          Trial challenger(assemble(assignments), addresses);
          // Only now: deriving a trial's constants may check a library's kernel, which takes this lock too.
          const std::scoped_lock lock(settings.device->tuning_mutex());
          if (!beats(challenger, holder, repeats) || !search->promote(runner_up)) continue;
          holder = std::move(challenger);
          improved = true;
        }
        assign(search, search->selection().kernel);
      }
    }
  } catch (const Error&) {
    // No room for two plans, or a runner-up that fails among others. The winners so far stand.
    for (const KernelSearch* search : undecided) assign(search, search->selection().kernel);
  }
}

}  // namespace rabbet::detail
