// The engine's locks and Python's never meet: the engine runs without the GIL, and drops Python's objects later.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace rabbet::python {

namespace nb = nanobind;

/// Gives up the GIL until the end of the scope.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

/// An owner that any thread may drop under any lock. `release` runs soon after, with the GIL, unless Python has ended.
std::shared_ptr<void> deferred_owner(void* resource, void (*release)(void*));
std::shared_ptr<void> deferred_owner(nb::handle object);

/// Releases what was dropped so far at the end of the scope, which is cheaper than interrupting the main thread for it.
class ReleasePoint {
 public:
  ReleasePoint();
  ~ReleasePoint();
  ReleasePoint(const ReleasePoint&) = delete;
  ReleasePoint& operator=(const ReleasePoint&) = delete;
};

/// For `atexit`.
void stop_releasing();

}  // namespace rabbet::python
