// Collectives on GPUs, by NCCL.
#include <cstdlib>

#include "backends/cuda/nccl/watchdog.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda::nccl {

const Library& library() {
  static const auto* const loaded = [] {
    auto* made = new Library("libnccl.so.2");
    if (!made->is_loaded())
      made->explain_failure(cat("NCCL cannot be loaded (", made->failure(), "). Install nvidia-nccl-cu13 or -cu12"));
    return made;
  }();
  return *loaded;
}

void check(Result result, const char* call) {
  if (result == Result::success) return;
  const std::string_view detail = RABBET_SYMBOL(library, ncclGetLastError)(nullptr);
  fail(call, ": ", RABBET_SYMBOL(library, ncclGetErrorString)(result), detail.empty() ? "" : ": ", detail);
}

namespace {

// It runs before, between and after two votes, each a maximum over the ranks of `words`. The first vote finds ranks
// that differ. The second finds one that gave up meanwhile, whose aborted kernel may have sent the others anything.
constexpr const char* marker_source = R"(
struct Progress { int ticks, fault; };
using u64 = unsigned long long;

extern "C" __global__ void mark_collective(int phase, volatile Progress* progress, u64* words, u64 signature,
                                           int* stream_fault, int ranks_differ, int rank_lost) {
  int ticks = progress->ticks, fault = progress->fault;
  if (phase == 0) progress->ticks = ticks = (ticks & 0xffffff) + 1;
  const u64 vote = signature + ticks, veto = ~0ull;
  if (phase > 0 && fault == 0 && (words[0] != vote || words[1] != ~vote))
    progress->fault = fault = phase == 1 && (words[0] & words[1]) != veto ? ranks_differ : rank_lost;
  words[0] = fault == 0 ? vote : veto;
  words[1] = fault == 0 ? ~vote : veto;
  if (fault != 0) *stream_fault = fault;
  if (phase == 2) progress->ticks = ticks + 1;
}
)";

Type type_of(DType dtype) {
  if (is_floating(dtype)) return dtype == DType::f32 ? Type::f32 : Type::f64;
  return size_of(dtype) == 4 ? Type::u32 : Type::u64;
}

UniqueId shared_id(Meeting& meeting, CUcontext context) {
  // NCCL takes these only from the environment, once in a process. The user's own values stand.
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("NCCL_SOCKET_IFNAME", cat('=', meeting.interface).c_str(), 0);
  // Each rank decides for itself when to capture a plan, and registering a graph's buffers takes all of them at once.
  setenv("NCCL_GRAPH_REGISTER", "0", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  UniqueId id{};
  if (meeting.rank == 0) {
    const ContextScope scope(context);
    RABBET_NCCL(ncclGetUniqueId, &id);
    if (meeting.size > 1) meeting.put("nccl", {id.bytes.begin(), id.bytes.end()});
  } else {
    meeting.get("nccl").copy(id.bytes.data(), id.bytes.size());
  }
  return id;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Meeting& meeting, DeviceImpl& device)
      : Transport(device),
        marker_(kernel_function(device, marker_source, "mark_collective")),
        watchdog_(meeting, shared_id(meeting, context_of(device)), context_of(device)) {}

  void run(const Collective& collective, const Launch& launch) override {
    const CudaStream& stream = as_cuda(launch.stream);
    const ContextScope scope(stream.context());
    const auto mark = [&](int phase) {
      launch_marker(stream, phase, watchdog_.progress(), launch.workspace, collective.signature, stream.fault(),
                    static_cast<int>(Fault::ranks_differ), static_cast<int>(Fault::rank_lost));
    };
    watchdog_.use([&](Comm comm) {
      const auto vote = [&] {
        RABBET_NCCL(ncclAllReduce, launch.workspace, launch.workspace, 2, Type::u64, Operation::max, comm,
                    stream.handle());
      };
      mark(0);
      vote();
      mark(1);
      exchange(collective, launch, comm);
      vote();
      mark(2);
    });
  }

 private:
  template <class... Values>
  void launch_marker(const CudaStream& stream, Values... values) const {
    std::array arguments{static_cast<void*>(&values)...};
    RABBET_CU(cuLaunchKernel, marker_, 1, 1, 1, 1, 1, 1, 0, stream.handle(), arguments.data(), nullptr);
  }

  static void exchange(const Collective& collective, const Launch& launch, Comm comm) {
    CUstream stream = as_cuda(launch.stream).handle();
    RABBET_NCCL(ncclGroupStart);
    Result queued = Result::success;  // the group must end in any case
    for (size_t i = 0; i < collective.results.size() && queued == Result::success; ++i) {
      const TensorSpec& spec = collective.results[i];
      const void* from = launch.inputs[i];
      void* to = launch.outputs[i];
      queued = collective.root
                   ? RABBET_SYMBOL(library, ncclBroadcast)(from, to, byte_count(spec), Type::u8, *collective.root, comm,
                                                           stream)
                   : RABBET_SYMBOL(library, ncclAllReduce)(from, to, element_count(spec.shape), type_of(spec.dtype),
                                                           Operation::sum, comm, stream);
    }
    RABBET_NCCL(ncclGroupEnd);
    check(queued, collective.name.c_str());
  }

  CUfunction marker_;
  Watchdog watchdog_;
};

class NcclProvider final : public CollectiveProvider {
 public:
  std::string_view name() const override { return "nccl"; }

  std::string version() const override {
    int code = 0;
    RABBET_NCCL(ncclGetVersion, &code);
    if (code < 21300) fail("NCCL is too old: Rabbet needs 2.13 or later");
    return cat("NCCL ", code / 10000, '.', code / 100 % 100, '.', code % 100);
  }

  std::shared_ptr<Transport> connect(Meeting& meeting, DeviceImpl& device) const override {
    return std::make_shared<NcclTransport>(meeting, device);
  }
};

}  // namespace

}  // namespace rabbet::detail::cuda::nccl

const rabbet::detail::CollectiveProvider& rabbet::detail::nccl_provider() {
  return immortal<cuda::nccl::NcclProvider>();
}
