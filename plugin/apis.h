// The two C interfaces that the plug-in stands between. Inside it, a failure of either is an exception.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "rabbet/c_api.h"

namespace rabbet::plugin {

/// onnxruntime 1.24 is the first to tell a scalar from a value of unknown rank.
constexpr std::uint32_t api_version = 24;
static_assert(ORT_API_VERSION >= api_version);

constexpr const char* provider_name = "RabbetExecutionProvider";

struct Free {
  void operator()(RabbetStatus* status) const { rabbet_status_free(status); }
  void operator()(RabbetOptions* options) const { rabbet_options_free(options); }
  void operator()(RabbetModel* model) const { rabbet_model_free(model); }
  void operator()(RabbetTensor* tensor) const { rabbet_tensor_free(tensor); }
};

template <class T>
using Owned = std::unique_ptr<T, Free>;

inline void check(RabbetStatus* status) {
  if (const Owned<RabbetStatus> owned(status); owned) throw std::runtime_error(rabbet_status_message(status));
}

/// What a function of the C API gives in its last argument.
template <class T, class Function, class... Arguments>
Owned<T> make(Function function, Arguments... arguments) {
  T* made = nullptr;
  check(function(arguments..., &made));
  return Owned<T>(made);
}

/// Not ORT_EP_FAIL, on which onnxruntime's Python package would move the session to the CPU.
template <class Work>
OrtStatus* status_of(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Ort::Exception& error) {
    return Ort::GetApi().CreateStatus(error.GetOrtErrorCode(), error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, error.what());
  }
}

inline void log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message) {
  const Ort::Status ignored(
      Ort::GetApi().Logger_LogMessage(logger, level, message.c_str(), "rabbet", 0, provider_name));
}

/// Null stands for an optional input or output that is left out.
inline std::string name_of(Ort::ConstValueInfo value) { return value != nullptr ? value.GetName() : ""; }

}  // namespace rabbet::plugin
