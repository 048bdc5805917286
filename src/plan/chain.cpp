#include "plan/chain.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plan/rig.h"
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

/// A plan, recorded on made-up operands.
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
  return assignment.kernel->capturable && Rig::suits(assignment.piece.group);
}

}  // namespace

void tune_in_chain(const Graph& graph, std::vector<Assignment>& assignments, const std::vector<Contest*>& contests,
                   const TrialAssembler& assemble, const PlanSettings& settings,
                   const std::function<bool()>& is_out_of_time) {
  std::vector<Contest*> undecided;
  std::map<const Contest*, size_t> steps_of;
  double estimate = 0;
  for (Contest* contest : contests) {
    estimate += contest->microseconds().value_or(0);
    if (++steps_of[contest] == 1 && !contest->finalists().empty()) undecided.push_back(contest);
  }
  if (assignments.size() < 3 || undecided.empty() || estimate > longest_plan_microseconds || is_out_of_time() ||
      !std::ranges::all_of(assignments, is_safe_on_made_up_data)) {
    return;
  }
  std::ranges::stable_sort(undecided, std::greater{}, [&](const Contest* one) { return steps_of[one]; });
  const auto assign = [&](const Contest* contest, const std::shared_ptr<const Kernel>& kernel) {
    for (size_t i = 0; i < contests.size(); ++i) {
      if (contests[i] == contest) assignments[i].kernel = kernel;
    }
  };
  const int repeats = std::clamp(static_cast<int>(round_microseconds / std::max(estimate, 1.0)), 1, 8);

  const PrivateStream stream(*settings.device);
  try {
    const Group whole{graph};
    const Rig rig(whole, *settings.device);
    const std::vector<std::byte*> addresses = rig.addresses();
    Trial holder(assemble(assignments), addresses);
    // A new winner changes what suits its neighbours, so a full tuning goes round again.
    int laps = settings.options.tune == Tune::full ? most_laps : 1;
    for (bool improved = true; std::exchange(improved, false) && laps > 0; --laps) {
      for (Contest* contest : undecided) {
        for (const auto& finalist : contest->finalists()) {
          if (is_out_of_time()) break;
          assign(contest, finalist);
          Trial challenger(assemble(assignments), addresses);
          // Only now: deriving a trial's constants may check a library's kernel, which takes this lock too.
          const std::scoped_lock lock(settings.device->tuning_mutex());
          if (!beats(challenger, holder, repeats) || !contest->promote(finalist)) continue;
          holder = std::move(challenger);
          improved = true;
        }
        assign(contest, contest->kernel());
      }
    }
  } catch (const Error&) {
    // No room for two plans, or a finalist that fails among others. The winners so far stand.
    for (const Contest* contest : undecided) assign(contest, contest->kernel());
  }
}

}  // namespace rabbet::detail
