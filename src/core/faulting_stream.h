// How a kernel's bad index becomes an error for whoever reads its result, or a value derived from that.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/stream.h"

namespace rabbet::detail {

/// A number that is greater at each call. It dates buffers, their writes and the streams' waits.
std::uint64_t next_moment();

/// A stream whose kernels set a word when they meet a bad index.
///
/// The word does not say which kernel it was, so all that the stream writes between two waits shares one fate: that is
/// a period. A stream that reads from another's open period inherits its fate. Each stream reports a fault once.
class FaultingStream : public StreamImpl {
 public:
  FaultingStream(DeviceImpl& device, const Profiler* profiler, std::shared_ptr<int> word);

  /// In host memory that kernels can reach.
  int* fault() const { return word_.get(); }

  /// Call when this stream's work has finished.
  void report_faults() final;
  /// This stream is about to use what `writer` wrote at that moment.
  void inherit_faults(FaultingStream& writer, std::uint64_t written);
  /// The host has waited for what this stream wrote at that moment. Throws if that cannot be trusted.
  void vouch_for(std::uint64_t written);
  /// Prepares a stream without work for a new user. False if it has a fault that its results have yet to report.
  bool start_afresh();

 protected:
  const std::shared_ptr<int>& shared_word() const { return word_; }
  /// Call when this stream's work has finished. Without a fault, its results are beyond doubt from then on.
  void settle();

 private:
  struct Period {
    FaultingStream* open_on;  ///< Null once it has ended.
    bool faulty = false;
  };

  bool word_is_set() const;
  bool is_faulty() const;
  void end_period(bool faulty);
  void end_faulty_periods();
  [[noreturn]] void throw_fault() const;

  std::shared_ptr<int> word_;
  std::uint64_t period_start_ = 0;
  std::shared_ptr<Period> period_;  ///< Null until another stream reads from it.
  std::vector<std::shared_ptr<Period>> inherited_;
  bool owes_report_ = false;  ///< A reader met the fault first.
};

}  // namespace rabbet::detail
