#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace rabbet {

/// Every failure that Rabbet reports. The message names the operation and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An allocation failed. Nothing is lost: smaller work still runs.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Is told when work goes on, but far slower than this machine could do it: a GPU or a library is unusable. The message
/// says why, and what to install. There is no handler at first. It runs on the thread that made the call, and may
/// throw.
void set_warning_handler(std::function<void(const std::string& message)> handler);

}  // namespace rabbet
