// The tensors that a compiled function takes for constants.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "api/tensor_impl.h"

namespace rabbet::detail {

/// A function's snapshots. All its plans share them, so each sees a tensor, or a part of it, as the first did.
class Snapshots {
 public:
  std::shared_ptr<const Snapshot> of(const TensorImpl& tensor);
  /// Lets go of those whose tensors are gone.
  void prune();

 private:
  struct Entry {
    std::weak_ptr<Buffer> source;
    std::shared_ptr<const Snapshot> snapshot;
  };
  std::map<std::tuple<std::uint64_t, const std::byte*, const std::byte*>, Entry> entries_;
  size_t credit_ = 0;  ///< Calls and new bytes pay for a walk over the entries, or many segments take quadratic time.
};

/// What one plan depends on.
class Captures {
 public:
  /// Gives the tensor that the plan is to read in its place. `snapshots` is null for a plan that is not kept.
  TensorImpl add(const TensorImpl& tensor, Snapshots* snapshots);
  /// Those that were made before that moment. The plan has its own equals of the rest.
  void add(const Captures& others, std::uint64_t moment);

  /// Whether Rabbet has written one since.
  bool were_written() const;
  /// Whether one that the plan reads in place has been shared since, so that the plan must give way to one of its copy.
  bool were_shared() const;

 private:
  std::map<BufferPtr, std::uint64_t> versions_;
  std::map<std::shared_ptr<const Snapshot>, std::uint64_t> in_place_;  ///< With the buffer's id.
  mutable std::uint64_t late_copies_seen_ = 0;
  mutable std::uint64_t writes_seen_ = 0;
};

}  // namespace rabbet::detail
