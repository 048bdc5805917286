#include "core/faulting_stream.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "core/device.h"
#include "core/faults.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

/// One for all streams, since periods link them. It is taken at a wait and where a tensor changes streams.
std::mutex periods_mutex;

/// What the last word that was set on a device held. Periods pass on only that there was a fault.
Fault& last_fault_on(const DeviceImpl& device) { return immortal<std::map<const DeviceImpl*, Fault>>()[&device]; }

}  // namespace

std::uint64_t next_moment() {
  static std::atomic<std::uint64_t> count = 0;
  return count.fetch_add(1, std::memory_order_relaxed) + 1;
}

FaultingStream::FaultingStream(DeviceImpl& device, const Profiler* profiler, std::shared_ptr<int> word)
    : StreamImpl(device, true, profiler), word_(std::move(word)) {}

void FaultingStream::report_faults() {
  const std::scoped_lock lock(periods_mutex);
  if (is_faulty()) {
    end_faulty_periods();
  } else {
    end_period(false);
  }
  if (std::exchange(owes_report_, false)) throw_fault();
}

void FaultingStream::inherit_faults(FaultingStream& writer, std::uint64_t written) {
  const std::scoped_lock lock(periods_mutex);
  if (written < writer.period_start_) return;
  // A stream that is never waited for must not gather periods without end.
  std::erase_if(inherited_, [](const auto& period) { return period->open_on == nullptr && !period->faulty; });
  if (std::ranges::any_of(inherited_, &Period::faulty)) return;
  const auto inherit = [&](const std::shared_ptr<Period>& period) {
    if (period != period_ && std::ranges::count(inherited_, period) == 0) inherited_.push_back(period);
  };
  if (!writer.period_) writer.period_ = std::make_shared<Period>(Period{&writer});
  inherit(writer.period_);
  std::ranges::for_each(writer.inherited_, inherit);
}

void FaultingStream::vouch_for(std::uint64_t written) {
  const bool is_callers = &device().current_stream() == this;
  const std::scoped_lock lock(periods_mutex);
  if (written < period_start_ || !is_faulty()) return;
  end_faulty_periods();
  owes_report_ = !is_callers;
  throw_fault();
}

bool FaultingStream::start_afresh() {
  const std::scoped_lock lock(periods_mutex);
  if (is_faulty()) return false;
  end_period(false);
  owes_report_ = false;
  return true;
}

void FaultingStream::settle() {
  const std::scoped_lock lock(periods_mutex);
  if (!is_faulty()) end_period(false);
}

bool FaultingStream::word_is_set() const { return std::atomic_ref(*word_).load() != 0; }

bool FaultingStream::is_faulty() const {
  return word_is_set() || std::ranges::any_of(inherited_, [](const auto& period) {
           return period->open_on != nullptr ? period->open_on->word_is_set() : period->faulty;
         });
}

void FaultingStream::end_period(bool faulty) {
  if (faulty) {
    if (const int word = std::atomic_ref(*word_).exchange(0)) last_fault_on(device()) = static_cast<Fault>(word);
    owes_report_ = true;
  }
  if (period_) *std::exchange(period_, nullptr) = {nullptr, faulty};
  inherited_.clear();
  period_start_ = next_moment();
}

/// Those of the streams that the fault came through too, or their next results would be blamed for it.
void FaultingStream::end_faulty_periods() {
  for (const auto& period : inherited_) {
    if (period->open_on != nullptr && period->open_on->is_faulty()) period->open_on->end_period(true);
  }
  end_period(true);
}

void FaultingStream::throw_fault() const { fail(text_of(last_fault_on(device())), ", on ", device().name()); }

}  // namespace rabbet::detail
