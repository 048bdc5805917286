#include "core/buffer.h"

#include <algorithm>

#include "core/device.h"
#include "core/faulting_stream.h"
#include "core/poison.h"
#include "core/shapes.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

/// One for all buffers, since each is captured and shared once at most.
std::mutex snapshots_mutex;
std::atomic<std::uint64_t> late_copy_count = 0;
std::atomic<std::uint64_t> watched_write_count = 1;

std::uint64_t last_written(const Buffer& buffer) { return std::max(buffer.id(), buffer.version()); }

/// Orders `stream` behind the buffer's writer, whose bad index then spoils what `stream` computes too.
void follow_writer(StreamImpl& stream, StreamImpl* writer, const Buffer& buffer) {
  if (writer == nullptr || writer == &stream) return;
  stream.follow(*writer);
  auto* const source = dynamic_cast<FaultingStream*>(writer);
  if (source == nullptr) return;
  if (auto* const heir = dynamic_cast<FaultingStream*>(&stream)) heir->inherit_faults(*source, last_written(buffer));
}

void check_writer(StreamImpl* writer, const Buffer& buffer) {
  if (auto* const source = dynamic_cast<FaultingStream*>(writer)) source->vouch_for(last_written(buffer));
}

}  // namespace

Buffer::Buffer(Arena& arena, std::size_t bytes, StreamImpl& stream, bool pinned)
    : device_(stream.device()),
      arena_(&arena),
      chunk_(arena.allocate(bytes, stream)),
      data_(chunk_->data),
      bytes_(bytes),
      pinned_(pinned),
      id_(next_moment()),
      last_user_(&stream),
      writer_(&stream) {
  if (device_.is_cpu() && !pinned_) unpoison(data_, bytes);
}

Buffer::Buffer(DeviceImpl& device, const std::shared_ptr<void>& memory, std::size_t bytes, bool read_only)
    : Buffer(device, memory.get(), memory, read_only) {
  bytes_ = bytes;
  shared_ = false;
}

Buffer::Buffer(DeviceImpl& device, void* data, std::shared_ptr<const void> owner, bool read_only)
    : device_(device),
      owner_(std::move(owner)),
      data_(static_cast<std::byte*>(data)),
      read_only_(read_only),
      shared_(true),
      id_(next_moment()) {}

Buffer::~Buffer() {
  std::span<StreamImpl* const> users(&writer_, writer_ != nullptr ? 1 : 0);
  if (!readers_.empty()) {
    if (writer_ != nullptr) readers_.push_back(writer_);  // read_on left room for this
    users = readers_;
  }
  if (arena_ != nullptr && device_.is_cpu() && !pinned_) poison(data_, chunk_->size);
  if (arena_ != nullptr) arena_->free(chunk_, users);
  if (owner_ != nullptr) device_.keep_until_done(owner_, users);
}

void Buffer::read_on(StreamImpl& stream) {
  if (last_user_.load(std::memory_order_acquire) == &stream) return;
  const std::scoped_lock lock(mutex_);
  if (writer_ != &stream && std::ranges::find(readers_, &stream) == readers_.end()) {
    follow_writer(stream, writer_, *this);
    if (!stream.asynchronous()) check_writer(writer_, *this);  // the host has just waited for it
    readers_.reserve(readers_.size() + 2);
    readers_.push_back(&stream);
  }
  last_user_.store(&stream, std::memory_order_release);
}

void Buffer::write_on(StreamImpl& stream) {
  if (read_only_) fail("cannot write to a read-only tensor: clone it first");
  const std::scoped_lock lock(mutex_);
  follow_writer(stream, writer_, *this);
  for (StreamImpl* reader : readers_) stream.follow(*reader);
  readers_.clear();
  writer_ = &stream;
  last_user_.store(&stream, std::memory_order_release);
  version_.store(next_moment(), std::memory_order_relaxed);
  if (is_watched_.load(std::memory_order_relaxed)) ++watched_write_count;
}

std::uint64_t Buffer::watched_writes() { return watched_write_count.load(std::memory_order_acquire); }

void Buffer::report_faults() {
  const std::scoped_lock lock(mutex_);
  check_writer(writer_, *this);
}

std::uint64_t Snapshot::late_copies() { return late_copy_count.load(std::memory_order_acquire); }

std::shared_ptr<const Snapshot> Buffer::snapshot(const std::byte* begin, std::size_t bytes) {
  const std::scoped_lock lock(snapshots_mutex);
  std::shared_ptr<Snapshot> snapshot = uncopied_.lock();
  if (snapshot && snapshot->version == version()) return snapshot;
  snapshot = std::make_shared<Snapshot>(version());
  if (is_shared()) {
    copy_into(*snapshot, begin, bytes);
  } else {
    uncopied_ = snapshot;
  }
  return snapshot;
}

void Buffer::share() {
  if (is_shared()) return;
  const std::scoped_lock lock(snapshots_mutex);
  if (const std::shared_ptr<Snapshot> snapshot = uncopied_.lock(); snapshot && snapshot->version == version()) {
    copy_into(*snapshot, data_, bytes_);
    ++late_copy_count;
  }
  uncopied_.reset();
  shared_.store(true, std::memory_order_release);
}

void Buffer::copy_into(Snapshot& snapshot, const std::byte* begin, std::size_t bytes) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(begin) % vector_bytes;  // so that it is aligned alike
  snapshot.copy = device_.allocate(lead + bytes);
  snapshot.origin = begin - lead;
  transfer(*snapshot.copy, snapshot.copy->data() + lead, *this, begin, bytes);
  // Another library's write would wait neither for the copy, nor for the plans that read this buffer in place.
  StreamImpl& stream = device_.current_stream();
  {
    const std::scoped_lock lock(mutex_);
    for (StreamImpl* reader : readers_) stream.follow(*reader);
  }
  stream.synchronize();
  snapshot.is_copied = true;
}

void transfer(Buffer& to, std::byte* to_address, Buffer& from, const std::byte* from_address, std::size_t bytes) {
  const auto is_pageable = [](const Buffer& buffer) { return buffer.device().is_cpu() && !buffer.pinned(); };
  StreamImpl& stream = (to.device().is_cpu() ? from : to).device().current_stream();
  // The host itself copies pageable memory, to or from a staging buffer.
  from.read_on(is_pageable(from) ? from.device().current_stream() : stream);
  to.write_on(is_pageable(to) ? to.device().current_stream() : stream);
  if (bytes == 0) return;
  if (is_pageable(to)) {
    stream.download(to_address, from_address, bytes);
    stream.report_faults();
  } else if (is_pageable(from)) {
    stream.upload(to_address, from_address, bytes);
  } else {
    stream.copy(to_address, from_address, bytes);
  }
}

}  // namespace rabbet::detail
