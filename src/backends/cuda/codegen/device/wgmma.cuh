// Hopper's asynchronous warpgroup MMA: D[64 x N] += A[64 x 16] * B[16 x N]. In TF32 it is 8 deep, which is as many
// bytes.
#pragma once

#include "backends/cuda/codegen/device/tma.cuh"

constexpr u32 mma_k = 16;

/// A warp has 16 rows. Of each 8 columns, lane i holds 2 * (i % 4) and the next, in rows i / 4 and then i / 4 + 8.
template <int N>
using Accumulators = Array<f32, N / 2>;

/// An operand in boxes that TMA wrote. It is K-major, unless it is `MnMajor`.
template <bool MnMajor>
struct SmemDescriptor {
  u32 start;                                ///< In units of 16 bytes.
  u32 eight_rows = 8 * box_row_bytes / 16;  ///< From one run of eight to the next, likewise.

  RABBET_INLINE static SmemDescriptor at(u32 address) { return {address % (1 << 18) / 16}; }  // less the CTA's rank
  RABBET_INLINE SmemDescriptor after(u32 bytes) const { return {start + bytes / 16, eight_rows}; }
  RABBET_INLINE SmemDescriptor at_k(u32 i) const { return after(i * mma_k * (MnMajor ? box_row_bytes : 2)); }

  RABBET_INLINE u64 descriptor() const {
    constexpr u64 swizzle_128 = 1, next_box = box_columns * box_row_bytes / 16;
    return swizzle_128 << 62 | u64(eight_rows) << 32 | (MnMajor ? next_box << 16 : 0) | start;
  }
};

template <class T, int N>
struct Wgmma;

// The instruction wants every accumulator spelled out, so each width is a specialization.
// clang-format off
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define EIGHT "%0,%1,%2,%3,%4,%5,%6,%7"
#define THIRTY EIGHT ",%8,%9" TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define NINETY SIXTY TEN(6) TEN(7) TEN(8)
#define ACC_16(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ACC_32(c, i) ACC_16(c, i), ACC_16(c, i + 8)
#define ACC_64(c, i) ACC_32(c, i), ACC_32(c, i + 16)
#define ACC_112(c, i) ACC_64(c, i), ACC_32(c, i + 32), ACC_16(c, i + 48)
#define ACC_128(c, i) ACC_64(c, i), ACC_64(c, i + 32)
#define ACC_192(c, i) ACC_128(c, i), ACC_64(c, i + 64)
#define ACC_224(c, i) ACC_192(c, i), ACC_32(c, i + 96)
#define ACC_256(c, i) ACC_128(c, i), ACC_128(c, i + 64)
#define OPCODE(T, N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T

#define WGMMA(T, N, acc, o1, o2, o3, o4, o5, o6)                                                                       \
  template <>                                                                                                          \
  struct Wgmma<T, N> {                                                                                                 \
    /* Unless it `Adds`, D = A * B. */                                                                                 \
    template <bool Adds = true, bool AMnMajor, bool BMnMajor>                                                          \
    RABBET_INLINE static void mma_async(Accumulators<N>& d, SmemDescriptor<AMnMajor> a, SmemDescriptor<BMnMajor> b) {  \
      asm volatile(OPCODE(T, N) " {" acc "}, %" #o1 ", %" #o2 ", %" #o3 ", 1, 1, %" #o4 ", %" #o5 ";"                  \
                   : ACC_##N("+f", 0)                                                                                  \
                   : "l"(a.descriptor()), "l"(b.descriptor()), "n"(int(Adds)), "n"(int(AMnMajor)), "n"(int(BMnMajor)));\
    }                                                                                                                  \
    template <bool MnMajor>                                                                                            \
    RABBET_INLINE static void mma_async(Accumulators<N>& d, const Array<u32, 4>& a, SmemDescriptor<MnMajor> b) {       \
      asm volatile(OPCODE(T, N) " {" acc "}, {%" #o1 ",%" #o2 ",%" #o3 ",%" #o4 "}, %" #o5 ", 1, 1, 1, %" #o6 ";"      \
                   : ACC_##N("+f", 0)                                                                                  \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int(MnMajor)));              \
    }                                                                                                                  \
    /* D = A * B. */                                                                                                   \
    RABBET_INLINE static void start_async(Accumulators<N>& d, const Array<u32, 4>& a, SmemDescriptor<false> b) {       \
      asm volatile(OPCODE(T, N) " {" acc "}, {%" #o1 ",%" #o2 ",%" #o3 ",%" #o4 "}, %" #o5 ", 0, 1, 1, 0;"             \
                   : ACC_##N("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));              \
    }                                                                                                                  \
  };
#define WGMMA_TF32(T, N, acc, o1, o2, o3, o4, o5, o6)                                                                  \
  template <>                                                                                                          \
  struct Wgmma<T, N> {                                                                                                 \
    RABBET_INLINE static void mma_async(Accumulators<N>& d, SmemDescriptor<false> a, SmemDescriptor<false> b) {        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" acc "}, %" #o1 ", %" #o2 ", 1, 1, 1;"   \
                   : ACC_##N("+f", 0) : "l"(a.descriptor()), "l"(b.descriptor()));                                     \
    }                                                                                                                  \
    RABBET_INLINE static void mma_async(Accumulators<N>& d, const Array<u32, 4>& a, SmemDescriptor<false> b) {         \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" acc "}, "                               \
                   "{%" #o1 ",%" #o2 ",%" #o3 ",%" #o4 "}, %" #o5 ", 1, 1, 1;"                                         \
                   : ACC_##N("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));              \
    }                                                                                                                  \
  };
#define EVERY_WIDTH(WGMMA, T)                                                                                          \
  WGMMA(T, 32, EIGHT ",%8,%9,%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21)                                         \
  WGMMA(T, 64, THIRTY ",%30,%31", 32, 33, 34, 35, 36, 37)                                                              \
  WGMMA(T, 112, THIRTY TEN(3) TEN(4) ",%50,%51,%52,%53,%54,%55", 56, 57, 58, 59, 60, 61)                               \
  WGMMA(T, 128, SIXTY ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69)                                                      \
  WGMMA(T, 192, NINETY ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101)                                           \
  WGMMA(T, 224, NINETY TEN(9) TEN(10) ",%110,%111", 112, 113, 114, 115, 116, 117)                                      \
  WGMMA(T, 256, NINETY TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133)
EVERY_WIDTH(WGMMA, f16)
EVERY_WIDTH(WGMMA, bf16)
EVERY_WIDTH(WGMMA_TF32, f32)
// clang-format on

/// Between other uses of registers and the MMAs that take them.
RABBET_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RABBET_INLINE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
RABBET_INLINE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Every warp of a warpgroup says one of these, to share the CTA's registers unevenly.
template <int Count>
RABBET_INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
RABBET_INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// For an A that a loop keeps in registers, and that only wgmma reads: ptxas 13.0 may give those registers away after
/// the first turn. `zero` must be one that it cannot see.
RABBET_INLINE void redefine(u32& value, u32 zero) { value ^= zero; }

template <class T, int N>
RABBET_INLINE void redefine(Array<T, N>& values, u32 zero) {
  UNROLL for (T& value : values.elements) redefine(value, zero);
}

/// For registers that an MMA will overwrite.
RABBET_INLINE void undefine(i32& value) { asm volatile("" : "=r"(value)); }
RABBET_INLINE void undefine(f32& value) { asm volatile("" : "=f"(value)); }

template <class T, int N>
RABBET_INLINE void undefine(Array<T, N>& values) {
  UNROLL for (T& value : values.elements) undefine(value);
}

// The compiler does not know that wgmma is asynchronous: these keep it from moving a register's use across a wait.
RABBET_INLINE void fence_operand(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
RABBET_INLINE void fence_operand(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
RABBET_INLINE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int N>
RABBET_INLINE void fence_operand(Array<T, N>& values) {
  UNROLL for (T& value : values.elements) fence_operand(value);
}
