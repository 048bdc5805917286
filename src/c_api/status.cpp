#include <fmt/format.h>

#include <new>

#include "c_api/handles.h"

struct RabbetStatus {
  RabbetCode code;
  std::string message;
};

namespace {

/// For when even a status cannot be made. Its message is short enough to need no memory.
RabbetStatus* no_memory() {
  static RabbetStatus status{RABBET_OUT_OF_MEMORY, "out of memory"};
  return &status;
}

}  // namespace

RabbetStatus* rabbet::detail::c_api::status_of_exception(const char* function) noexcept {
  const auto status = [&](RabbetCode code, const char* cause) {
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): the outer handler below takes it
    return new RabbetStatus{code, fmt::format("{}: {}", function, cause)};
  };
  try {
    try {
      throw;
    } catch (const OutOfMemory& error) {
      return status(RABBET_OUT_OF_MEMORY, error.what());
    } catch (const std::bad_alloc&) {
      return status(RABBET_OUT_OF_MEMORY, "out of host memory");
    } catch (const std::exception& error) {
      return status(RABBET_ERROR, error.what());
    } catch (...) {
      return status(RABBET_ERROR, "a callback threw");
    }
  } catch (...) {
    return no_memory();
  }
}

const char* rabbet_version() { return RABBET_VERSION; }

RabbetCode rabbet_status_code(const RabbetStatus* status) { return status != nullptr ? status->code : RABBET_OK; }
const char* rabbet_status_message(const RabbetStatus* status) {
  return status != nullptr ? status->message.c_str() : "";
}

void rabbet_status_free(RabbetStatus* status) {
  if (status != no_memory()) delete status;
}

RabbetStatus* rabbet_set_warning_handler(void (*handler)(const char*, void*), void* context) {
  return rabbet::detail::c_api::guarded(__func__, [&] {
    if (handler == nullptr) return rabbet::set_warning_handler(nullptr);
    rabbet::set_warning_handler([=](const std::string& message) { handler(message.c_str(), context); });
  });
}
