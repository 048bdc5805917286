#pragma once

#include <functional>
#include <limits>

#include "core/stream.h"

namespace rabbet::detail {

/// Between events around the work, which it queues on the stream. Waits for it.
double microseconds_of(const std::function<void()>& work, StreamImpl& stream);

/// The time of one launch among others. One that is clearly slower than `to_beat` gets one try.
double microseconds_a_launch(const std::function<void(StreamImpl&)>& launch, bool capturable, StreamImpl& stream,
                             double to_beat = std::numeric_limits<double>::infinity());

}  // namespace rabbet::detail
