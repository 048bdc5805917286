#pragma once

#include <string>

namespace rabbet::detail {

/// Calls the program's warning handler, if it has set one.
void warn(const std::string& message);

}  // namespace rabbet::detail
