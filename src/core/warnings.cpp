#include "core/warnings.h"

#include <mutex>
#include <utility>

#include "rabbet/error.h"

namespace rabbet {
namespace {

struct Warnings {
  std::mutex mutex;
  std::function<void(const std::string&)> handler;

  static Warnings& instance() {
    static auto* const warnings = new Warnings;
    return *warnings;
  }
};

}  // namespace

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(Warnings::instance().mutex);
  std::swap(Warnings::instance().handler, handler);
}

void detail::warn(const std::string& message) {
  std::unique_lock lock(Warnings::instance().mutex);
  const auto handler = Warnings::instance().handler;
  lock.unlock();
  if (handler) handler(message);
}

}  // namespace rabbet
