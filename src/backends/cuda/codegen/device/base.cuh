// What every generated kernel stands on: element types, packs of them, and index arithmetic.
// The kernel defines `Index` first: int wherever that can reach every element.
// Every field of a parameter struct is 8 bytes wide, so the host writes parameters as a list of words.
#pragma once

#include "backends/cuda/runtime/device/sizes.h"
#include "graph/scalar_math.h"

using namespace rabbet::detail::cuda;
using namespace rabbet::detail::math;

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

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

/// From how a value is stored to how it is computed with.
template <class T>
RABBET_INLINE T widen(T value) {
  return value;
}

RABBET_INLINE f32 widen(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

RABBET_INLINE f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

template <class T>
using Wide = decltype(widen(T()));

template <class T>
RABBET_INLINE T narrow(Wide<T> value) {
  T stored;
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
  } else if constexpr (is_same<T, bf16>) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
#else
    const u32 bits = __float_as_uint(value);
    stored.bits = is_nan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  } else {
    stored = value;
  }
  return stored;
}

template <class T>
RABBET_INLINE Wide<T> rounded(Wide<T> value) {
  return widen(narrow<T>(value));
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
RABBET_INLINE f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr f32 log2_e = 1.4426950408889634f;

// Activations for narrow results. The exact ones would cost more than the memory does.

struct quick_sigmoid_op {
  RABBET_INLINE static f32 apply(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + quick_exp2(-log2_e * x)));
    return x;
  }
};

struct quick_silu_op {
  RABBET_INLINE static f32 apply(f32 x) { return x * quick_sigmoid_op::apply(x); }
};

struct quick_gelu_tanh_op {
  RABBET_INLINE static f32 apply(f32 x) {
    return x * quick_sigmoid_op::apply(x * (1.5957691216057307f + 0.071354816272600249f * x * x));
  }
};

/// x * Phi(x), for f16. log2 Phi(-t) is fitted on [0, 6] to a relative error in Phi of 1e-5, a fiftieth of that type's
/// rounding.
struct quick_gelu_op {
  RABBET_INLINE static f32 apply(f32 x) {
    constexpr f32 fit[] = {-1.83474536e-06f, 6.15971235e-05f,  -9.30516685e-04f, 8.50786160e-03f,
                           -5.39600093e-02f, -4.58464464e-01f, -1.15125100e+00f, -9.99995303e-01f};
    const f32 t = fminf(fabsf(x), 6);
    f32 tail = fit[0];
    UNROLL for (int i = 1; i < 8; ++i) tail = fmaf(tail, t, fit[i]);
    return fmaf(-t, quick_exp2(tail), x < 0 ? x * 0 : x);  // -inf gives NaN, as the formula does
  }
};

// On Hopper every launch is a dependent one: it may begin while the kernels ahead of it still run.

/// The next kernel may be set up, and read its constants, once every block has said this.
RABBET_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Until then a kernel may read only constants, and write nothing. Some thread of each block must get here before the
/// block ends: that is all that orders the next kernel behind the previous one.
RABBET_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Values in registers.
template <class T, int N>
struct Pack {
  T lanes[N];
  RABBET_INLINE T& operator[](int i) { return lanes[i]; }
  RABBET_INLINE const T& operator[](int i) const { return lanes[i]; }
};

template <class T, int N>
RABBET_INLINE Pack<Wide<T>, N> widen(const Pack<T, N>& stored) {
  Pack<Wide<T>, N> wide;
  UNROLL for (int i = 0; i < N; ++i) wide[i] = widen(stored[i]);
  return wide;
}

/// Two values in one instruction, which can apply a ReLU for nothing. It keeps NaN.
template <class T, bool Rectify = false>
RABBET_INLINE u32 narrow_pair(f32 low, f32 high) {
  u32 pair;
#define CONVERT(how) asm("cvt.rn" how ".f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high))
  if constexpr (is_same<T, f16> && Rectify) CONVERT(".relu.f16x2");
  if constexpr (is_same<T, f16> && !Rectify) CONVERT(".f16x2");
  if constexpr (is_same<T, bf16> && Rectify) CONVERT(".relu.bf16x2");
  if constexpr (is_same<T, bf16> && !Rectify) CONVERT(".bf16x2");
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

template <class T, bool Rectify = false, int N>
RABBET_INLINE Pack<T, N> narrow_all(const Pack<Wide<T>, N>& wide) {
  if constexpr (__CUDA_ARCH__ >= 800 && !is_same<T, Wide<T>> && N % 2 == 0) {
    Pack<u32, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair<T, Rectify>(wide[2 * i], wide[2 * i + 1]);
    return bits_as<Pack<T, N>>(pairs);
  } else {
    Pack<T, N> stored;
    UNROLL for (int i = 0; i < N; ++i) stored[i] = narrow<T>(Rectify && is_negative(wide[i]) ? Wide<T>(0) : wide[i]);
    return stored;
  }
}

/// The type that moves this many bytes in one instruction, or 16 of them at a time.
template <int Bytes>
struct Word {
  using Type = uint4;
};
template <>
struct Word<8> {
  using Type = uint2;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<1> {
  using Type = u8;
};

template <int N, class T>
RABBET_INLINE Pack<T, N> load_vector(const T* from) {
  using W = typename Word<N * sizeof(T)>::Type;
  W words[N * sizeof(T) / sizeof(W)];
  UNROLL for (int i = 0; i < sizeof words / sizeof(W); ++i) words[i] = reinterpret_cast<const W*>(from)[i];
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <int N, class T>
RABBET_INLINE void store_vector(T* to, const Pack<T, N>& pack) {
  using W = typename Word<N * sizeof(T)>::Type;
  W words[N * sizeof(T) / sizeof(W)];
  memcpy(words, &pack, sizeof pack);
  UNROLL for (int i = 0; i < sizeof words / sizeof(W); ++i) reinterpret_cast<W*>(to)[i] = words[i];
}

/// How the lanes of a pack lie in memory.
enum class Access {
  vector,     ///< Side by side, and aligned.
  broadcast,  ///< All in one place.
  strided,
  transposed,  ///< Apart, but a tile's rows are side by side and aligned.
};

/// Lanes from `count` on lie outside the tensor, and are zero.
template <Access How, int N, class T>
RABBET_INLINE Pack<T, N> load_lanes(const T* from, Index stride, int count) {
  if (How == Access::vector && count == N) return load_vector<N>(from);
  Pack<T, N> pack{};
  UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) pack[i] = from[How == Access::broadcast ? 0 : How == Access::vector ? i : i * stride];
  }
  return pack;
}

template <Access How, int N, class T>
RABBET_INLINE void store_lanes(T* to, Index stride, int count, const Pack<T, N>& pack) {
  if (How == Access::vector && count == N) return store_vector(to, pack);
  UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) to[How == Access::vector ? i : i * stride] = pack[i];
  }
}

/// A number that is passed by value.
template <class T>
struct alignas(8) Immediate {
  T value;
};

/// 0 <= i < end, in one comparison.
RABBET_INLINE bool is_below(int i, int end) { return u32(i) < u32(end); }
RABBET_INLINE bool is_below(i64 i, i64 end) { return u64(i) < u64(end); }

/// Divides by multiplying (Granlund and Montgomery), for dividends below 2^31.
struct Divisor {
  i64 value, multiplier, shift;

  RABBET_INLINE Index divide(Index n) const {
    if constexpr (sizeof(Index) == 4)
      return (__umulhi(n, u32(multiplier)) + u32(n)) >> int(shift);
    else
      return u64(n) / u64(value);
  }
};

template <int Rank>
using Coords = Pack<Index, Rank>;

/// A box of positions, counted row-major.
template <int Rank>
struct Box {
  Divisor sizes[Rank];
  i64 count;

  RABBET_INLINE Coords<Rank> coords(Index position) const {
    Coords<Rank> at;
    UNROLL for (int axis = Rank - 1; axis > 0; --axis) {
      const Index outer = sizes[axis].divide(position);
      at[axis] = position - outer * Index(sizes[axis].value);
      position = outer;
    }
    at[0] = position;
    return at;
  }
};

template <class T, int Rank>
struct Operand {
  T* data;
  i64 strides[Rank];

  RABBET_INLINE Index stride(int axis) const { return Index(strides[axis]); }

  /// For coordinates that cover the axes from `First` on.
  template <int First = 0, int N>
  RABBET_INLINE Index offset(const Coords<N>& at) const {
    Index sum = 0;
    UNROLL for (int axis = 0; axis < N; ++axis) sum += at[axis] * stride(First + axis);
    return sum;
  }

  RABBET_INLINE T* address(const Coords<Rank>& at) const { return data + offset(at); }
};

/// Negative indices count from the end. One out of range is reported, and read as 0: an illegal access would end CUDA
/// for the whole process.
template <class I>
RABBET_INLINE Index checked_index(I given, i64 size, int* fault) {
  const u64 index = is_negative(given) ? given + size : i64(given);
  if (index >= size) *fault = 1;
  return index < size ? Index(index) : 0;
}
