// The part of NCCL's interface that Rabbet calls, declared here so that building needs no NCCL.
#pragma once

#include <array>

#include "backends/collectives/collective.h"
#include "backends/cuda/runtime/driver.h"

namespace rabbet::detail::cuda::nccl {

// NOLINTBEGIN(performance-enum-size, readability-identifier-naming): these are NCCL's
enum class Result : int { success = 0, in_progress = 7 };
enum class Type : int { u8 = 1, u32 = 3, u64 = 5, f32 = 7, f64 = 8 };
enum class Operation : int { sum = 0, max = 2 };
using Comm = struct OpaqueComm*;
struct UniqueId {
  std::array<char, 128> bytes;
};

// Only their types are used.
Result ncclGetVersion(int* version);
const char* ncclGetErrorString(Result result);
const char* ncclGetLastError(Comm comm);
Result ncclGetUniqueId(UniqueId* id);
Result ncclCommInitRank(Comm* comm, int size, UniqueId id, int rank);
Result ncclCommGetAsyncError(Comm comm, Result* error);
Result ncclCommAbort(Comm comm);
Result ncclCommDestroy(Comm comm);
Result ncclGroupStart();
Result ncclGroupEnd();
Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Operation op, Comm comm, CUstream stream);
Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Comm comm, CUstream stream);
// NOLINTEND(performance-enum-size, readability-identifier-naming)

const Library& library();
using cuda::check;
void check(Result result, const char* call);

#define RABBET_NCCL(function, ...) RABBET_CHECKED(library, function, __VA_ARGS__)

}  // namespace rabbet::detail::cuda::nccl
