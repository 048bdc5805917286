// A bitonic sort of every line at once. Lines are padded to a power of two and laid end to end. The steps that compare
// within a tile run in shared memory, and each longer one is a launch.
#pragma once

#include "backends/cuda/codegen/device/params.h"
#include "backends/cuda/generated/device/sizes.h"

/// An unsigned number that sorts as the value does, with NaN last and -0 as 0.
template <class T>
RABBET_INLINE auto sort_key(T value) {
  if constexpr (is_same<T, f32>) {
    const u32 bits = __float_as_uint(value == 0 ? 0.0f : value);
    return is_nan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  } else if constexpr (is_same<T, f64>) {
    const u64 bits = __double_as_longlong(value == 0 ? 0.0 : value);
    return is_nan(value) ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
  } else if constexpr (sizeof(T) == 8) {
    return u64(value) ^ u64(is_signed<T>) << 63;
  } else {
    return u32(value) ^ u32(is_signed<T>) << 31;
  }
}

template <class T, int Rank, bool Descending>
struct Sort {
  using Key = decltype(sort_key(Compute<T>()));

  /// No two are equal, which makes the sort stable.
  struct alignas(2 * sizeof(Key)) Entry {
    Key key, position;
    RABBET_INLINE bool operator<(const Entry& other) const {
      return key != other.key ? key < other.key : position < other.position;
    }
  };

  i64 run, distance;  ///< The length of the runs being merged, and the first step's reach. A run of 0 starts the sort.
  IndexSpace<Rank> lines;
  Operand<const T, Rank> in;
  Operand<i64, Rank> out;
  i64 in_step, out_step, length, padded_bits;
  Entry* entries;

  RABBET_INLINE void operator()() const {
    if (distance >= sort_tile) return compare(entries, 0, i64(blockIdx.x) * sort_threads + threadIdx.x, run, distance);

    __shared__ Entry tile[sort_tile];
    const i64 first = i64(blockIdx.x) * sort_tile, padded = 1ll << padded_bits;
    for (int i = threadIdx.x; i < sort_tile; i += sort_threads)
      tile[i] = run == 0 ? read(first + i) : entries[first + i];
    const i64 last_run = run == 0 ? min(padded, i64(sort_tile)) : run;
    for (i64 merged = run == 0 ? 2 : run; merged <= last_run; merged *= 2) {
      for (int reach = min(merged, i64(sort_tile)) / 2; reach > 0; reach /= 2) {
        __syncthreads();
        compare(tile, first, threadIdx.x, merged, reach);
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < sort_tile; i += sort_threads) {
      if (last_run == padded)
        write(first + i, tile[i]);
      else
        entries[first + i] = tile[i];
    }
  }

 private:
  RABBET_INLINE i64 within_line(i64 place) const { return place & ((1ll << padded_bits) - 1); }
  RABBET_INLINE bool is_padding(i64 place) const {
    return place >> padded_bits >= lines.count || within_line(place) >= length;
  }

  RABBET_INLINE Entry read(i64 place) const {
    if (is_padding(place)) return {~Key(0), ~Key(0)};
    const Key key = sort_key(to_compute(in.address(lines.coords(place >> padded_bits))[within_line(place) * in_step]));
    return {Descending ? ~key : key, Key(within_line(place))};
  }

  RABBET_INLINE void write(i64 place, const Entry& entry) const {
    if (!is_padding(place))
      out.address(lines.coords(place >> padded_bits))[within_line(place) * out_step] = entry.position;
  }

  /// Orders one pair. `data` starts at place `first`. Runs alternate in direction, and a whole line ascends.
  RABBET_INLINE void compare(Entry* data, i64 first, i64 pair, i64 merged, i64 reach) const {
    const i64 low = 2 * pair - (pair & (reach - 1));
    const Entry a = data[low], b = data[low + reach];
    if ((b < a) == ((within_line(first + low) & merged) == 0)) data[low] = b, data[low + reach] = a;
  }
};
