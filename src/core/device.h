#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/arena.h"
#include "core/buffer.h"
#include "core/stream.h"
#include "rabbet/device.h"

namespace rabbet::detail {

/// All that planning needs to know about a device, as plain data, so that a plan can be predicted anywhere.
struct Target {
  DeviceKind kind = DeviceKind::cpu;
  int compute_capability = 0;
  int processors = 1;
  int64_t shared_bytes_per_sm = 0;
  bool has_mma_sync = false;  ///< m16n8k16, with cp.async and bf16.
  bool has_wgmma = false;
  bool has_tma = false;
  bool has_clusters = false;
  bool has_pdl = false;  ///< Programmatic dependent launch.
  /// Whether they multiply 16 bits well over six times as fast as the ordinary cores do f32. GeForce's do not.
  bool has_fast_tensor_cores = false;

  bool has_fp8() const { return compute_capability >= 89; }

  /// Without `processors`, it has those of that architecture's best-known card.
  static Target gpu(int compute_capability, int processors = 0);
  static Target gpu(const DeviceProperties& device) { return gpu(device.compute_capability, device.processors); }
  bool is_gpu() const { return kind == DeviceKind::cuda; }
};

/// A device's memory and streams. Devices are never destroyed: tensors with static lifetime may outlast anything.
class DeviceImpl : Immovable {
 public:
  DeviceImpl(DeviceKind kind, int index, DeviceProperties properties, std::unique_ptr<MemorySource> memory);
  virtual ~DeviceImpl() = default;

  DeviceKind kind() const { return kind_; }
  bool is_cpu() const { return kind_ == DeviceKind::cpu; }
  int index() const { return index_; }
  const std::string& name() const { return name_; }
  const DeviceProperties& properties() const { return properties_; }
  /// On the CPU it counts only the calling thread's share of the cores.
  Target target() const;

  Arena& arena() { return arena_; }
  /// Ready on the current stream.
  BufferPtr allocate(std::size_t bytes);
  /// Registers a way to drop memory that is only kept for speed. It is called before an allocation fails.
  void add_cache(std::function<void()> drop);
  void trim();

  /// This thread's.
  StreamImpl& current_stream() { return *current_stream_slot(); }
  std::shared_ptr<StreamImpl>& current_stream_slot();
  /// A stream of the caller's own, which is recycled when the last copy of the pointer goes.
  virtual std::shared_ptr<StreamImpl> lease_stream() = 0;
  virtual std::shared_ptr<StreamImpl> wrap_stream(void* native) = 0;
  /// Throws unless kernels on this device can reach the range.
  virtual void check_address(const void* /*begin*/, std::size_t /*bytes*/) {}

  /// Holds `owner` until the work now on those streams is done.
  void keep_until_done(const std::shared_ptr<const void>& owner, std::span<StreamImpl* const> users) noexcept;
  void release_finished_owners();

  /// Held while timing candidates, which must have the device to themselves.
  std::mutex& tuning_mutex() { return tuning_mutex_; }

 private:
  struct Kept {
    std::shared_ptr<const void> owner;
    EventPtr event;
  };

  void drop_caches();

  DeviceKind kind_;
  int index_;
  std::size_t slot_;
  std::string name_;
  DeviceProperties properties_;
  Arena arena_;
  std::mutex tuning_mutex_;

  std::mutex mutex_;
  std::vector<std::function<void()>> caches_;
  std::deque<Kept> kept_;
};

}  // namespace rabbet::detail
