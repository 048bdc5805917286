#include "core/warnings.h"

#include <mutex>
#include <utility>

#include "core/stream.h"
#include "rabbet/error.h"

namespace rabbet {
namespace {

struct Warnings {
  std::mutex mutex;
  std::function<void(const std::string&)> handler;
};

}  // namespace

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(detail::immortal<Warnings>().mutex);
  std::swap(detail::immortal<Warnings>().handler, handler);
}

void detail::warn(const std::string& message) {
  std::unique_lock lock(detail::immortal<Warnings>().mutex);
  const auto handler = detail::immortal<Warnings>().handler;
  lock.unlock();
  if (handler) handler(message);
}

}  // namespace rabbet
