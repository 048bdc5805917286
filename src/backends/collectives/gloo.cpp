// Collectives on the CPU, by Gloo over TCP.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/common/error.h>
#include <gloo/config.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <mutex>

#include "backends/collectives/collective.h"
#include "core/faults.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

/// Gloo writes to its sockets in a way that ends the process if the peer has gone. Threads inherit the mask.
class NoSigpipe : Immovable {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  ~NoSigpipe() {
    const timespec no_wait{};
    if (sigismember(&before_, SIGPIPE) == 0) sigtimedwait(&pipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

class MeetingStore final : public gloo::rendezvous::Store {
 public:
  explicit MeetingStore(Meeting& meeting) : meeting_(meeting) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    meeting_.put("gloo-" + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = meeting_.get("gloo-" + key);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Meeting& meeting_;
};

class GlooTransport final : public Transport {
 public:
  GlooTransport(Meeting& meeting, DeviceImpl& device)
      : Transport(device), context_(std::make_shared<gloo::rendezvous::Context>(meeting.rank, meeting.size)) {
    const NoSigpipe guard;
    gloo::transport::tcp::attr attributes;
    attributes.iface = meeting.interface;
    MeetingStore store(meeting);
    context_->setTimeout(meeting.timeout);
    try {
      std::shared_ptr<gloo::transport::Device> tcp = gloo::transport::tcp::CreateDevice(attributes);
      context_->connectFullMesh(store, tcp);
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      fail("Communicator: the ranks cannot connect through ", meeting.interface, " (Gloo: ", error.what(), ')');
    }
  }

  void run(const Collective& collective, const Launch& launch) override {
    const std::scoped_lock lock(mutex_);
    if (!context_) fail("the communicator failed earlier, so make a new one. ", failure_);
    const NoSigpipe guard;
    const auto start = std::chrono::steady_clock::now();
    try {
      if (const std::optional<size_t> other = dissenter(collective.signature)) {
        failure_ = cat(text_of(Fault::ranks_differ), ". Rank ", *other, " differs from rank ", context_->rank,
                       ", which is at ", collective.name, " of ", collective.results[0],
                       collective.results.size() > 1 ? cat(" and ", collective.results.size() - 1, " more") : "");
      } else {
        return exchange(collective, launch);
      }
    } catch (const std::exception& error) {
      const bool is_late = std::chrono::steady_clock::now() - start >= context_->getTimeout();
      failure_ = cat(text_of(is_late ? Fault::rank_late : Fault::rank_lost), " (Gloo: ", error.what(), ')');
    }
    context_.reset();  // which tells the ranks that wait for this one
    fail(failure_);
  }

 private:
  /// Gloo would end the process at a message that is longer than it expects.
  std::optional<size_t> dissenter(std::uint64_t signature) const {
    std::vector<std::uint64_t> all(context_->size);
    gloo::AllgatherOptions options(context_);
    options.setInput(&signature, 1);
    options.setOutput(all.data(), all.size());
    gloo::allgather(options);
    const auto other = std::ranges::find_if(all, [&](std::uint64_t theirs) { return theirs != signature; });
    return other != all.end() ? std::optional<size_t>(other - all.begin()) : std::nullopt;
  }

  /// Several tensors travel as one message.
  void exchange(const Collective& collective, const Launch& launch) {
    std::vector<size_t> offsets{0};
    for (const TensorSpec& spec : collective.results) offsets.push_back(offsets.back() + byte_count(spec));
    const size_t count = collective.results.size();
    if (count > 1 && packed_.size() < offsets.back()) packed_.resize(offsets.back());
    char* const message = count > 1 ? packed_.data() : static_cast<char*>(launch.outputs[0]);
    for (size_t i = 0; i < count; ++i) std::memcpy(message + offsets[i], launch.inputs[i], offsets[i + 1] - offsets[i]);
    if (collective.root) {
      gloo::BroadcastOptions options(context_);
      options.setRoot(*collective.root);
      options.setOutput(message, offsets.back());
      gloo::broadcast(options);
    } else if (const DType dtype = collective.results[0].dtype; is_floating(dtype)) {
      dtype == DType::f32 ? sum<float>(message, offsets.back()) : sum<double>(message, offsets.back());
    } else {
      size_of(dtype) == 4 ? sum<std::uint32_t>(message, offsets.back()) : sum<std::uint64_t>(message, offsets.back());
    }
    for (size_t i = 0; i < count && count > 1; ++i)
      std::memcpy(launch.outputs[i], message + offsets[i], offsets[i + 1] - offsets[i]);
  }

  template <class T>
  void sum(void* values, size_t bytes) const {
    gloo::AllreduceOptions options(context_);
    options.setOutput(static_cast<T*>(values), bytes / sizeof(T));
    options.setReduceFunction([](void* to, const void* a, const void* b, size_t n) { gloo::sum<T>(to, a, b, n); });
    gloo::allreduce(options);
  }

  std::mutex mutex_;
  std::vector<char> packed_;
  std::shared_ptr<gloo::rendezvous::Context> context_;  ///< Null after a failure.
  std::string failure_;
};

class GlooProvider final : public CollectiveProvider {
 public:
  std::string_view name() const override { return "gloo"; }
  std::string version() const override { return cat("Gloo ", GLOO_VERSION_MAJOR, '.', GLOO_VERSION_MINOR); }
  std::shared_ptr<Transport> connect(Meeting& meeting, DeviceImpl& device) const override {
    return std::make_shared<GlooTransport>(meeting, device);
  }
};

}  // namespace

const CollectiveProvider& gloo_provider() { return immortal<GlooProvider>(); }

}  // namespace rabbet::detail
