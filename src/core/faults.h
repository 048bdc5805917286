// What a kernel may write to its stream's fault word.
#pragma once

#include <cstdint>
#include <string_view>

namespace rabbet::detail {

enum class Fault : std::uint8_t { none, bad_index, ranks_differ, rank_late, rank_lost };

constexpr std::string_view text_of(Fault fault) {
  switch (fault) {
    case Fault::ranks_differ:
      return "collective: the ranks disagree on the operation, or on its tensors' shapes, types, names or order";
    case Fault::rank_late: return "collective: a rank did not answer within the communicator's timeout";
    case Fault::rank_lost: return "collective: the connection to a rank was lost";
    case Fault::none:
    case Fault::bad_index: break;
  }
  return "gather or scatter: an index is out of range";
}

}  // namespace rabbet::detail
