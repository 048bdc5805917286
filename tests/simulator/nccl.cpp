// A stand-in for NCCL with one rank, which can play what another rank's fault would do to it. From the 100th operation
// that runs on, RABBET_SIMULATOR_NCCL makes it "stall" until it is aborted, also report an "error", or see "other"
// data.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string_view>

namespace {

struct Comm;

struct Operation {
  Comm* comm;
  const void* from;
  void* to;
  size_t bytes;
};

struct Comm {
  std::atomic<int> error = 0;
  std::atomic<bool> is_aborted = false;
  int operations_run = 0;
  std::deque<Operation> operations;  ///< A graph may replay any of them.
};

constexpr std::array<size_t, 9> type_bytes{1, 1, 4, 4, 8, 8, 2, 4, 8};
constexpr int remote_error = 6;

void run(void* data) {
  const auto& [comm, from, to, bytes] = *static_cast<Operation*>(data);
  const char* setting = secure_getenv("RABBET_SIMULATOR_NCCL");
  const std::string_view fault = ++comm->operations_run >= 100 && setting != nullptr ? setting : "";
  if (fault == "error") comm->error = remote_error;
  if (fault == "error" || fault == "stall") comm->is_aborted.wait(false);
  std::memmove(to, from, bytes);
  if (fault == "other") ++*static_cast<char*>(to);
}

int enqueue(Comm* comm, const void* from, void* to, size_t bytes, CUstream stream) {
  static auto* const launch = reinterpret_cast<decltype(&cuLaunchHostFunc)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuLaunchHostFunc"));
  return static_cast<int>(launch(stream, run, &comm->operations.emplace_back(comm, from, to, bytes)) != CUDA_SUCCESS);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int ncclGetVersion(int* version) {
  *version = 21300;
  return 0;
}
const char* ncclGetErrorString(int /*result*/) { return "invalid usage"; }
const char* ncclGetLastError(void* /*comm*/) { return "the simulator has one rank"; }
int ncclGetUniqueId(void* /*id*/) { return 0; }

int ncclCommInitRank(void** comm, int size, std::array<char, 128> /*id*/, int /*rank*/) {
  if (size > 1) return 5;
  *comm = new Comm;
  return 0;
}

int ncclCommGetAsyncError(void* comm, int* error) {
  *error = static_cast<Comm*>(comm)->error;
  return 0;
}

int ncclCommAbort(void* comm) {
  static_cast<Comm*>(comm)->is_aborted = true;
  static_cast<Comm*>(comm)->is_aborted.notify_all();
  return 0;
}

int ncclCommDestroy(void* comm) {
  delete static_cast<Comm*>(comm);
  return 0;
}

int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }

int ncclAllReduce(const void* from, void* to, size_t count, int type, int /*op*/, void* comm, CUstream stream) {
  return enqueue(static_cast<Comm*>(comm), from, to, count * type_bytes.at(type), stream);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int /*root*/, void* comm, CUstream stream) {
  return enqueue(static_cast<Comm*>(comm), from, to, count * type_bytes.at(type), stream);
}
}
// NOLINTEND(readability-identifier-naming)
