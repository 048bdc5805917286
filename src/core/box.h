// A strided copy, as the host and the GPU both read it.
#pragma once

namespace rabbet::detail {

struct Box {
  static constexpr int rank = 4;
  static constexpr int most_in_a_launch = 12;

  char* to;
  const char* from;         ///< Null for a fill.
  unsigned long long word;  ///< What a fill repeats.
  long long element;        ///< Its bytes: a power of two, up to 16.
  long long sizes[rank];
  long long to_strides[rank];  ///< In bytes.
  long long from_strides[rank];
};

}  // namespace rabbet::detail
