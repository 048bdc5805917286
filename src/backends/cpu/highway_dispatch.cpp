// The two functions of libhwy that Rabbet calls, for an x86-64 build that has Highway's headers alone.
#include <hwy/targets.h>

namespace hwy {

int64_t SupportedTargets() {  // NOLINT(readability-identifier-naming)
  int64_t targets = HWY_STATIC_TARGET;
#if HWY_ARCH_X86_64 && HWY_COMPILER_GCC_ACTUAL
  // Highway's targets add these two to the standard levels.
  if (!__builtin_cpu_supports("aes") || !__builtin_cpu_supports("pclmul")) return targets;
  if (__builtin_cpu_supports("x86-64-v3")) targets |= HWY_AVX2;
  if (__builtin_cpu_supports("x86-64-v4")) targets |= HWY_AVX3;
  if ((targets & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bitalg") &&
      __builtin_cpu_supports("avx512vpopcntdq") && __builtin_cpu_supports("vaes") &&
      __builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("gfni")) {
    targets |= HWY_AVX3_DL;
  }
#endif
  return targets;
}

ChosenTarget& GetChosenTarget() {  // NOLINT(readability-identifier-naming)
  static ChosenTarget chosen;
  return chosen;
}

}  // namespace hwy
