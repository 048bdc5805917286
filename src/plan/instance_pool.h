#pragma once

#include <list>
#include <mutex>

#include "plan/plan.h"

namespace rabbet::detail {

/// A device's blocks of activations, and the plan instances that were captured over them. A block stays with one
/// stream, whose order alone keeps calls apart, so all the plans that run there share it. The least recently used go
/// when they hold more than an eighth of the memory, and all go when memory runs out.
class InstancePool : Immovable {
  struct Held {
    const Plan* plan;
    size_t bytes;
    Plan::Instance instance;
  };
  using Instances = std::list<Held>;  ///< Most recently used first.

  struct Block {
    const StreamImpl* stream;
    bool is_leased = false;
    BufferPtr memory;
    size_t bytes = 0;
    Instances instances;
  };

 public:
  static InstancePool& of(DeviceImpl& device);

  /// A plan's instance, with a block to itself until the end of the scope. A new instance has no block yet.
  class Lease : Immovable {
   public:
    Lease(const Plan& plan, const StreamImpl& stream, size_t bytes);
    ~Lease();

    Plan::Instance& instance() { return held_.front().instance; }
    const BufferPtr& block() const { return block_->memory; }

   private:
    /// Once this has run, so will the destructor, even if the other constructor throws.
    Lease(InstancePool& pool, const StreamImpl& stream);

    InstancePool& pool_;
    std::list<Block>::iterator block_;
    Instances held_;
  };

  /// Null drops every plan's. A block goes too if the plans that remain need less than half of it.
  void drop(const Plan* plan);

 private:
  explicit InstancePool(DeviceImpl& device);

  size_t most_bytes_;
  std::mutex mutex_;
  std::list<Block> blocks_;  ///< Most recently used first.
};

}  // namespace rabbet::detail
