#include "allocation/failing_new.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

// The linker's bounds of this program's code.
extern "C" const char __executable_start[];  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char etext[];

namespace rabbet::test {
namespace {

std::atomic<std::int64_t> countdown = -1;
std::atomic<Callers> victims = Callers::all;
std::atomic<std::int64_t> live = 0;

void* try_allocate(std::size_t bytes, std::size_t alignment, const void* caller) {
  const bool counts = victims == Callers::all || (caller >= __executable_start && caller < etext);
  if (counts && countdown >= 0 && countdown.fetch_sub(1) == 0) return nullptr;
  void* block = nullptr;
  if (posix_memalign(&block, std::max(alignment, alignof(std::max_align_t)), bytes) != 0) return nullptr;
  ++live;
  return block;
}

void* or_throw(void* block) { return block != nullptr ? block : throw std::bad_alloc(); }

void release(void* block) {
  if (block != nullptr) --live;
  std::free(block);
}

}  // namespace

void fail_allocation(std::int64_t n, Callers callers) {
  victims = callers;
  countdown = n;
}

bool stop_failing() { return countdown.exchange(-1) < 0; }

std::int64_t live_allocations() { return live; }

}  // namespace rabbet::test

using rabbet::test::or_throw;
using rabbet::test::release;
using rabbet::test::try_allocate;

// The forms for arrays call these.
void* operator new(std::size_t bytes) { return or_throw(try_allocate(bytes, 1, __builtin_return_address(0))); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return or_throw(try_allocate(bytes, static_cast<std::size_t>(alignment), __builtin_return_address(0)));
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return try_allocate(bytes, 1, __builtin_return_address(0));
}
void operator delete(void* block) noexcept { release(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { release(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { release(block); }
void operator delete(void* block, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept { release(block); }
