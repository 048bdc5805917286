// Pinned host memory, and the copies between pageable memory and a GPU that go through it.
#include <algorithm>
#include <deque>
#include <thread>

#include "backends/cpu/cpu.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/device.h"
#include "core/parallel.h"

namespace rabbet::detail::cuda {
namespace {

/// While the host fills or drains one piece, the bus carries another.
constexpr size_t piece_bytes = size_t{8} << 20;
constexpr size_t most_staging_bytes = size_t{128} << 20;

/// Every GPU can reach it. It comes from a primary context, since it would go with one that the caller destroys.
class PinnedMemory final : public MemorySource {
 public:
  std::byte* acquire(size_t bytes) override {
    if (context_ == nullptr) context_ = context_of(device_in_use());
    const ContextScope scope(context_);
    void* region = nullptr;
    const CUresult result = RABBET_SYMBOL(driver, cuMemHostAlloc)(&region, bytes, CU_MEMHOSTALLOC_PORTABLE);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "cuMemHostAlloc");
    return static_cast<std::byte*>(region);
  }

  void release(std::byte* region) noexcept override {
    const ContextScope scope(context_);
    RABBET_SYMBOL(driver, cuMemFreeHost)(region);
  }

 private:
  CUcontext context_ = nullptr;
};

Arena* new_pinned_arena(std::string name) {
  auto* arena = new Arena(std::move(name), std::make_unique<PinnedMemory>());
  cpu::device().add_cache([arena] { arena->trim(); });
  return arena;
}

Arena& staging_arena() {
  static Arena* const arena = [] {
    Arena* made = new_pinned_arena("the staging pool");
    made->set_limit(most_staging_bytes);
    return made;
  }();
  return *arena;
}

/// Null if other threads hold the whole pool.
std::unique_ptr<Buffer> try_piece(size_t bytes) {
  try {
    return std::make_unique<Buffer>(staging_arena(), bytes, cpu::device().current_stream(), true);
  } catch (const OutOfMemory&) {
    if (staging_arena().stats().reserved == 0) throw;
    std::this_thread::yield();
    return nullptr;
  }
}

}  // namespace

Arena& pinned_arena() {
  static Arena* const arena = new_pinned_arena("pinned host memory");
  return *arena;
}

void CudaStream::upload(void* to, const void* from, size_t bytes) {
  check_not_captured();
  const ContextScope scope(context_);
  for (size_t done = 0; done < bytes;) {
    const size_t size = std::min(piece_bytes, bytes - done);
    const std::unique_ptr<Buffer> piece = try_piece(size);
    if (!piece) continue;
    parallel_copy(piece->data(), static_cast<const char*>(from) + done, size);
    piece->read_on(*this);  // the pool takes it back when the copy is done
    copy(static_cast<char*>(to) + done, piece->data(), size);
    done += size;
  }
}

void CudaStream::download(void* to, const void* from, size_t bytes) {
  check_not_captured();
  struct InFlight {
    std::unique_ptr<Buffer> piece;
    EventPtr arrival;
    size_t size;
  };
  const ContextScope scope(context_);
  std::deque<InFlight> queue;
  for (size_t asked = 0, done = 0; done < bytes;) {
    const size_t size = std::min(piece_bytes, bytes - asked);
    if (std::unique_ptr<Buffer> piece = size > 0 && queue.size() < 2 ? try_piece(size) : nullptr) {
      piece->write_on(*this);
      copy(piece->data(), static_cast<const char*>(from) + asked, size);
      queue.push_back({std::move(piece), record(Timing::off), size});
      asked += size;
    } else if (!queue.empty()) {
      queue.front().arrival->synchronize();
      parallel_copy(static_cast<char*>(to) + done, queue.front().piece->data(), queue.front().size);
      done += queue.front().size;
      queue.pop_front();
    }
  }
}

}  // namespace rabbet::detail::cuda
