// What every generated kernel stands on: element types, arrays of them in registers, and vector loads and stores.
// The kernel defines `Index` first: int wherever that can reach every element.
#pragma once

#include "backends/cuda/runtime/device/sizes.h"
#include "core/float8.h"
#include "graph/scalar_math.h"

using namespace rabbet::detail::cuda;
using namespace rabbet::detail::math;

// Under RABBET_MAX_ARCH it is lower than what the code is compiled for.
#ifndef RABBET_ARCH
#define RABBET_ARCH __CUDA_ARCH__
#endif

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct f8e4m3 {
  u8 bits;
};
struct f8e5m2 {
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T>
RABBET_INLINE T to_compute(T value) {
  return value;
}

RABBET_INLINE f32 to_compute(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

RABBET_INLINE f32 to_compute(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

RABBET_INLINE f32 to_compute(f8e5m2 value) { return to_compute(f16{u16(value.bits << 8)}); }

RABBET_INLINE f32 to_compute(f8e4m3 value) {
#if RABBET_ARCH >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(value.bits)));
  return to_compute(f16{u16(pair)});
#else
  return E4M3::decode(value.bits);
#endif
}

RABBET_INLINE u16 cvt_rn_e4m3x2(f32 low, f32 high) {
#if RABBET_ARCH >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return E4M3::encode(low) | E4M3::encode(high) << 8;
#endif
}

template <class T>
using Compute = decltype(to_compute(T()));

template <class T>
RABBET_INLINE T to_storage(Compute<T> value) {
  T stored;
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
  } else if constexpr (is_same<T, bf16>) {
#if RABBET_ARCH >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
#else
    const u32 bits = __float_as_uint(value);
    stored.bits = is_nan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  } else if constexpr (is_same<T, f8e4m3>) {
    stored.bits = cvt_rn_e4m3x2(value, 0);
  } else if constexpr (is_same<T, f8e5m2>) {
    stored.bits = E5M2::encode(value);
  } else {
    stored = value;
  }
  return stored;
}

template <class T>
RABBET_INLINE Compute<T> rounded(Compute<T> value) {
  return to_compute(to_storage<T>(value));
}

template <class T>
RABBET_INLINE T lowest() {
  if constexpr (is_float<T>)
    return -infinity<T>();
  else
    return is_bool<T> ? T(0) : lowest_integer<T>;
}

template <class T>
RABBET_INLINE T highest() {
  if constexpr (is_float<T>)
    return infinity<T>();
  else
    return highest_integer<T>;
}

/// To 2 ulp of f32. Results below 2^-126 are flushed to zero.
RABBET_INLINE f32 ex2_approx(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr f32 log2_e = 1.4426950408889634f;

// Activations for 16-bit results. The exact ones would cost more than the memory does.

struct fast_sigmoid_op {
  RABBET_INLINE static f32 apply(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + ex2_approx(-log2_e * x)));
    return x;
  }
};

struct fast_silu_op {
  RABBET_INLINE static f32 apply(f32 x) { return x * fast_sigmoid_op::apply(x); }
};

struct fast_gelu_tanh_op {
  RABBET_INLINE static f32 apply(f32 x) {
    return x * fast_sigmoid_op::apply(x * (1.5957691216057307f + 0.071354816272600249f * x * x));
  }
};

/// x * Phi(x), for f16. A polynomial that falls for ever fits log2 Phi(-t). The error of Phi(-t) is below 2e-7 plus
/// 5e-6 of itself, which is 1/100 of f16's rounding.
struct fast_gelu_op {
  RABBET_INLINE static f32 apply(f32 x) {
    constexpr f32 fit[] = {-4.80652552e-4f, 7.14645701e-3f, -5.20234073e-2f, -0.459712406f, -1.15095728f, -1.0000066f};
    f32 tail = fit[0];
    UNROLL for (int i = 1; i < 6; ++i) tail = fmaf(tail, fabsf(x), fit[i]);
    return x * fabsf(f32(x > 0) - ex2_approx(tail));
  }
};

/// Keeps the compiler from putting off the work that gives an address in global memory, such as until after a wait.
template <class T>
RABBET_INLINE T* computed_now(T* address) {
  u64 global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  return static_cast<T*>(__cvta_global_to_generic(global));
}

// Programmatic dependent launch (PDL): from sm_90 on, a kernel may begin while those ahead of it still run.

/// The next kernel may be set up, and read its constants, once every block has said this.
RABBET_INLINE void griddepcontrol_launch_dependents() {
#if RABBET_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Until then a kernel may read only constants, and write nothing. Some thread of each block must get here before the
/// block ends: that is all that orders the next kernel behind the previous one.
RABBET_INLINE void griddepcontrol_wait() {
#if RABBET_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Values in registers.
template <class T, int N>
struct Array {
  T elements[N];
  RABBET_INLINE T& operator[](int i) { return elements[i]; }
  RABBET_INLINE const T& operator[](int i) const { return elements[i]; }
};

template <class T, int N>
RABBET_INLINE Array<Compute<T>, N> to_compute(const Array<T, N>& stored) {
  Array<Compute<T>, N> wide;
  UNROLL for (int i = 0; i < N; ++i) wide[i] = to_compute(stored[i]);
  return wide;
}

/// Two values in one instruction, which can apply a ReLU for nothing. It keeps NaN.
template <class T, bool Relu = false>
RABBET_INLINE u32 cvt_rn_x2(f32 low, f32 high) {
  u32 pair;
#define CONVERT(how) asm("cvt.rn" how ".f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high))
  if constexpr (is_same<T, f16> && Relu) CONVERT(".relu.f16x2");
  if constexpr (is_same<T, f16> && !Relu) CONVERT(".f16x2");
  if constexpr (is_same<T, bf16> && Relu) CONVERT(".relu.bf16x2");
  if constexpr (is_same<T, bf16> && !Relu) CONVERT(".bf16x2");
#undef CONVERT
  return pair;
}

template <class To, class From>
RABBET_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, bool Relu = false, int N>
RABBET_INLINE Array<T, N> to_storage(const Array<Compute<T>, N>& wide) {
  if constexpr (RABBET_ARCH >= 800 && (is_same<T, f16> || is_same<T, bf16>) && N % 2 == 0) {
    Array<u32, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = cvt_rn_x2<T, Relu>(wide[2 * i], wide[2 * i + 1]);
    return bits_as<Array<T, N>>(pairs);
  } else if constexpr (is_same<T, f8e4m3> && !Relu && N % 2 == 0) {
    Array<u16, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = cvt_rn_e4m3x2(wide[2 * i], wide[2 * i + 1]);
    return bits_as<Array<T, N>>(pairs);
  } else {
    Array<T, N> stored;
    UNROLL for (int i = 0; i < N; ++i) stored[i] =
        to_storage<T>(Relu && is_negative(wide[i]) ? Compute<T>(0) : wide[i]);
    return stored;
  }
}

template <int Bytes>
auto word_of() {
  if constexpr (Bytes == 1) return u8();
  if constexpr (Bytes == 2) return u16();
  if constexpr (Bytes == 4) return u32();
  if constexpr (Bytes == 8) return uint2();
  if constexpr (Bytes > 8) return uint4();
}

/// The type that moves this many bytes in one instruction, or 16 of them at a time.
template <int Bytes>
using Word = decltype(word_of<Bytes>());

/// Rounds to i8 or u8, and saturates. Hopper does two in one instruction.
template <class T, int N>
RABBET_INLINE Array<T, N> to_codes(const Array<f32, N>& values) {
  if constexpr (RABBET_ARCH >= 750 && (N == 2 || N == 4)) {
    u32 word = 0;
    UNROLL for (int i = N - 2; i >= 0; i -= 2) {
      const int low = __float2int_rn(values[i]), high = __float2int_rn(values[i + 1]);
      if constexpr (is_signed<T>)
        asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(low), "r"(high));
      else
        asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(low), "r"(high));
    }
    return bits_as<Array<T, N>>(Word<N>(word));
  } else {
    Array<T, N> codes;
    UNROLL for (int i = 0; i < N; ++i) codes[i] = convert<T>(rintf(values[i]));
    return codes;
  }
}

/// The other way. Each code becomes the low byte of a large float, since converting is slower than adding.
template <class T, int N>
RABBET_INLINE Array<f32, N> from_codes(const Array<T, N>& codes) {
  static_assert(N <= 4);
  const u32 word = bits_as<Word<N>>(codes) ^ (is_signed<T> ? 0x80808080 : 0);
  Array<f32, N> values;
  UNROLL for (int i = 0; i < N; ++i) values[i] =
      __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - (is_signed<T> ? 0x1p23f + 128 : 0x1p23f);
  return values;
}

/// The same times a scale, for nothing: the large float's product with it is exact.
template <int N>
RABBET_INLINE Array<f32, N> from_codes(const Array<u8, N>& codes, f32 scale) {
  Array<f32, N> values;
  UNROLL for (int i = 0; i < N; ++i) values[i] =
      fmaf(__uint_as_float(__byte_perm(bits_as<Word<N>>(codes), 0x4b000000, 0x7440 + i)), scale, scale * -0x1p23f);
  return values;
}

template <int N, class T>
RABBET_INLINE Array<T, N> load_vector(const T* from) {
  using W = Word<N * sizeof(T)>;
  W words[N * sizeof(T) / sizeof(W)];
  UNROLL for (int i = 0; i < sizeof words / sizeof(W); ++i) words[i] = reinterpret_cast<const W*>(from)[i];
  Array<T, N> array;
  memcpy(&array, words, sizeof array);
  return array;
}

template <int N, class T>
RABBET_INLINE void store_vector(T* to, const Array<T, N>& array) {
  using W = Word<N * sizeof(T)>;
  W words[N * sizeof(T) / sizeof(W)];
  memcpy(words, &array, sizeof array);
  UNROLL for (int i = 0; i < sizeof words / sizeof(W); ++i) reinterpret_cast<W*>(to)[i] = words[i];
}

/// How the elements of an array lie in memory.
enum class Access {
  vector,     ///< Side by side, and aligned.
  broadcast,  ///< All in one place.
  strided,
  transposed,  ///< Apart, but a tile's rows are side by side and aligned.
};

RABBET_INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Elements from `count` on lie outside the tensor, and are zero.
template <Access How, int N, class T>
RABBET_INLINE Array<T, N> load_elements(const T* from, Index stride, int count) {
  if (How == Access::vector && count == N) return load_vector<N>(from);
  Array<T, N> array{};
  UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) array[i] = from[How == Access::broadcast ? 0 : How == Access::vector ? i : i * stride];
  }
  return array;
}

template <Access How, int N, class T>
RABBET_INLINE void store_elements(T* to, Index stride, int count, const Array<T, N>& array) {
  if (How == Access::vector && count == N) return store_vector(to, array);
  UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) to[How == Access::vector ? i : i * stride] = array[i];
  }
}

/// A number that is passed by value.
template <class T>
struct alignas(8) Immediate {
  T value;
};

struct Workspace {
  void* address;
  template <class T>
  RABBET_INLINE operator T*() const {
    return static_cast<T*>(address);
  }
};

/// 0 <= i < end, in one comparison.
RABBET_INLINE bool is_below(int i, int end) { return u32(i) < u32(end); }
RABBET_INLINE bool is_below(i64 i, i64 end) { return u64(i) < u64(end); }

template <int Rank>
using Coords = Array<Index, Rank>;

/// Negative indices count from the end. One out of range is reported and read as 0, as a fault would kill the context.
template <class I>
RABBET_INLINE Index checked_index(I given, i64 size, int* fault) {
  const u64 index = is_negative(given) ? given + size : i64(given);
  if (index >= size) *fault = 1;
  return index < size ? Index(index) : 0;
}
