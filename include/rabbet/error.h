#pragma once

#include <stdexcept>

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

}  // namespace rabbet
