#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "api/ranged_trace.h"
#include "api/segmented.h"

namespace rabbet::detail {

struct Specialization;

/// What the calls with one set of types and ranks have shown of their lengths. Not thread-safe.
class LengthHistory {
 public:
  struct Entry {
    std::shared_ptr<const RangedTrace> trace;
    std::shared_ptr<const Specialization> common;  ///< What its buckets share. It has no plan.
    size_t buckets = 0;                            ///< Those that calls have waited for.
  };

  explicit LengthHistory(bool may_speculate) : may_speculate_(may_speculate) {}

  /// Notes a call that has no plan for its own shapes. False if it should get one: the first two shapes do, since many
  /// programs have no more, and so does one that keeps coming. A decoder's hints overrule both.
  bool wants_range(const std::vector<Tensor>& arguments, std::string_view key, const LengthHints& hints);
  const AxisKinds& kinds() const { return kinds_; }

  /// The most recent that the arguments match.
  std::pair<Entry*, RangedTrace::Match> find(const std::vector<Tensor>& arguments);
  Entry* find(const RangedTrace& trace);
  void add(Entry entry);

  bool speculates() const { return may_speculate_ && distrust_ == 0; }
  /// For some calls, after one whose assumption was wrong.
  void stop_speculating();

 private:
  bool may_speculate_;
  std::vector<Shape> first_;
  AxisKinds kinds_;
  std::vector<size_t> early_;  ///< Hashes of keys.
  std::map<size_t, int> repeats_;
  int calls_ = 0;
  int distrust_ = 0;
  std::list<Entry> entries_;
};

}  // namespace rabbet::detail
