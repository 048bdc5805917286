// What the C API's handles hold, and the guard that keeps exceptions from crossing it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "rabbet/c_api.h"
#include "rabbet/device.h"
#include "rabbet/error.h"
#include "rabbet/tensor.h"

struct RabbetTensor {
  rabbet::Tensor tensor;
};

struct RabbetStream {
  std::shared_ptr<const rabbet::Stream> stream;
};

namespace rabbet::detail::c_api {

/// Call it in a handler.
RabbetStatus* status_of_exception(const char* function) noexcept;

template <class Work>
RabbetStatus* guarded(const char* function, const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return status_of_exception(function);
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(std::string(name) + " is null");
  return pointer;
}
#define RABBET_REQUIRED(argument) rabbet::detail::c_api::required(argument, #argument)

/// Makes the caller's stream current, if there is one.
class OnStream {
 public:
  explicit OnStream(const RabbetStream* stream) {
    if (stream != nullptr) scope_.emplace(*stream->stream);
  }

 private:
  std::optional<StreamScope> scope_;
};

}  // namespace rabbet::detail::c_api
