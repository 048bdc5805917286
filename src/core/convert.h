// Conversion between arithmetic types. The host compiler and NVRTC both read this file, so it includes nothing.
#pragma once

#ifdef __CUDACC__
#define RABBET_INLINE __device__ __forceinline__
#else
#define RABBET_INLINE [[gnu::always_inline]] inline
#endif

namespace rabbet::detail::math {

template <class T>
inline constexpr bool is_bool = false;
template <>
inline constexpr bool is_bool<bool> = true;
template <class T>
inline constexpr bool is_float = !is_bool<T> && T(0.5) != T(0);
template <class T>
inline constexpr bool is_signed = T(-1) < T(0);

template <class T>
inline constexpr int bits_in = 8 * sizeof(T);
template <class T>
inline constexpr T lowest_integer = is_signed<T> ? T(1ULL << (bits_in<T> - 1)) : T(0);
template <class T>
inline constexpr T highest_integer = T(~0ULL >> (64 - bits_in<T> + is_signed<T>));

/// static_cast, except that a float saturates on its way to an integer, and NaN gives 0.
template <class To, class From>
RABBET_INLINE To convert(From value) {
  if constexpr (is_float<From> && !is_float<To> && !is_bool<To>) {
    if (value != value) return 0;
    if (value <= From(lowest_integer<To>)) return lowest_integer<To>;
    if (value >= From(highest_integer<To>)) return highest_integer<To>;
  }
  return static_cast<To>(value);
}

}  // namespace rabbet::detail::math
