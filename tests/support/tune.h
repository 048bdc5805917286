#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "rabbet/options.h"

namespace rabbet::test {

/// `off` unless RABBET_TEST_TUNE says otherwise.
inline Tune tune_from_environment() {
  const char* text = std::getenv("RABBET_TEST_TUNE");
  const std::string word = text != nullptr && *text != '\0' ? text : "off";
  if (word == "off") return Tune::off;
  if (word == "quick") return Tune::quick;
  if (word == "full") return Tune::full;
  throw std::invalid_argument("RABBET_TEST_TUNE is " + word + ", not off, quick or full");
}

}  // namespace rabbet::test
