// One thread for work that nobody waits for yet. It lives only while there is some.
#pragma once

#include <functional>

namespace rabbet::detail::background {

/// A task that gives false could not start, and is tried again. Its errors are dropped: whoever needs its result does
/// the work again, and meets them. A fork and the end of the process cancel all tasks.
void submit(const void* owner, std::function<bool()> task) noexcept;
/// Waits for the one that is running, if it is theirs.
void cancel(const void* owner);

}  // namespace rabbet::detail::background
