// How a back end offers ways to run a group.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "graph/group.h"
#include "rabbet/options.h"

namespace rabbet::detail {

/// The addresses for one launch: of the first element of each of the group's inputs and outputs.
struct Launch {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  void* workspace;
  StreamImpl& stream;
  bool backward = false;  ///< Asks a reversible kernel to begin at the end, which the step before it left in the cache.
};

/// A constant input that a kernel wants in a form of its own. The plan packs it once, and passes that in its place.
struct Packing {
  size_t input = 0;
  std::string format;  ///< Equal formats of one constant are shared.
  size_t bytes = 0;
  /// `from` are the addresses of the input, and then of the others.
  std::function<void(std::span<const void* const> from, void* to, StreamImpl& stream)> pack;
  std::vector<size_t> others = {};  ///< Constant inputs that go into it too.
};

/// A candidate, built for one group on one device. It keeps no reference to the group, and threads may share it.
class Kernel : Immovable {
 public:
  virtual ~Kernel() = default;
  /// On a GPU it neither allocates nor waits, so that it can be captured.
  virtual void launch(const Launch& launch) const = 0;

  size_t workspace_bytes = 0;
  size_t host_bytes = 0;  ///< An estimate of what it holds itself, where that is much.
  std::vector<Packing> packings;
  /// Inputs whose memory the first output may take over, if they are laid out like it.
  std::vector<size_t> overwritable;
  /// Inputs whose memory any output may take over, if that has their shape and layout.
  std::vector<size_t> replaceable;
  /// False for a launch that waits for the device after all, and so stays outside CUDA graphs.
  bool capturable = true;
  /// Whether it is known to queue kernels and nothing else.
  bool only_launches = false;
  /// Whether it can walk its rows from the last to the first. Only a sum over a batch then rounds differently.
  bool reversible = false;
};

/// A provider's answer to a group.
struct Fit {
  enum Kind : std::uint8_t { no, last_resort, yes };
  Kind kind = yes;
  std::string reason;  ///< For `no`. Empty if the group is not this provider's kind of work at all.

  /// A plan that is not being tuned prefers any other provider: this one compiles anew for every size, or seldom wins.
  bool is_poor_guess = false;

  static Fit declined(std::string reason = {}) { return {no, std::move(reason)}; }
};

/// All of its functions may be called from several threads at once.
class Provider : Immovable {
 public:
  virtual ~Provider() = default;
  virtual std::string_view name() const = 0;
  /// Loads its library, and throws an Error that says why if it cannot.
  virtual std::string version() const = 0;
  /// Whether its kernels are someone else's. Those are checked for lost NaNs even when tuning is off.
  virtual bool is_library() const { return false; }

  // The passes ask these before there are groups. True promises a kernel.
  /// Whether a composite should stay one node. Its operands have the types that they will be stored in.
  virtual bool keeps(const Op& /*composite*/, std::span<const TensorSpec> /*operands*/,
                     const Target& /*target*/) const {
    return false;
  }
  /// Whether it reads a convolution's input where it lies, and writes the result into a slice of a wider one.
  virtual bool takes_strided(const Graph& /*graph*/, const Node& /*conv*/, const Target& /*target*/) const {
    return false;
  }

  /// Unless it says so, it is not asked about a group with an operation that `is_quantized`.
  virtual bool knows_quantized(const Op& /*op*/) const { return false; }
  /// Pure, and loads nothing. A last resort runs only what no other provider can, even after splitting.
  virtual Fit accepts(const Group& group, const Target& target) const = 0;
  /// The same for a merged group, which it should take only where that is likely to beat the parts.
  virtual Fit accepts_merged(const Group& /*group*/, const Target& /*target*/) const { return Fit::declined(); }
  /// The candidates for a group that it accepts, best guess first. A name holds all that `build` needs, and no white
  /// space. It may be tried on a group of other sizes, where `build` throws if it does not apply.
  virtual std::vector<std::string> candidates(const Group& /*group*/, DeviceImpl& /*device*/, Tune /*effort*/) const {
    return {"default"};
  }
  /// Throws an Error if the candidate cannot run the group after all.
  virtual std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const = 0;
};

/// In order of preference. Providers are never destroyed.
using Providers = std::vector<const Provider*>;

}  // namespace rabbet::detail
