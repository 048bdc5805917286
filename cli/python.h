// Some commands are written in Python, and the program hands over to them.
#pragma once

#include <string>
#include <vector>

namespace rabbet::cli {

/// Becomes an interpreter that runs `call` after importing `main` from the module. The `words` are its sys.argv[1:].
[[noreturn]] void hand_over(const std::string& command, const std::string& extra, const std::string& module,
                            const std::string& call, const std::vector<std::string>& words);

}  // namespace rabbet::cli
