// Several strided copies and fills in one launch, with a row of blocks for each.
#pragma once

#include "core/box.h"

using rabbet::detail::Box;

struct BoxList {
  Box boxes[Box::most_in_a_launch];
};

template <class Word>
__forceinline__ void move(const Box& box, char* to, long long offset) {
  *reinterpret_cast<Word*>(to) = box.from ? *reinterpret_cast<const Word*>(box.from + offset) : Word(box.word);
}

extern "C" __global__ void __launch_bounds__(256) rabbet_copy_boxes(const __grid_constant__ BoxList list) {
  const Box& box = list.boxes[blockIdx.y];
  const long long count = box.sizes[0] * box.sizes[1] * box.sizes[2] * box.sizes[3];
  for (long long i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) {
    char* to = box.to;
    long long offset = 0, rest = i;
#pragma unroll
    for (int axis = Box::rank - 1; axis >= 0; --axis) {
      const long long outer = rest < box.sizes[axis] ? 0 : rest / box.sizes[axis], at = rest - outer * box.sizes[axis];
      to += at * box.to_strides[axis];
      offset += at * box.from_strides[axis];
      rest = outer;
    }
    if (box.element == 1) move<unsigned char>(box, to, offset);
    if (box.element == 2) move<unsigned short>(box, to, offset);
    if (box.element == 4) move<unsigned>(box, to, offset);
    if (box.element == 8) move<unsigned long long>(box, to, offset);
    if (box.element == 16) {
      *reinterpret_cast<ulonglong2*>(to) =
          box.from ? *reinterpret_cast<const ulonglong2*>(box.from + offset) : ulonglong2{box.word, box.word};
    }
  }
  __threadfence();  // the next kernel may read these before it waits
}
