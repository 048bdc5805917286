// A PTX module, decoded: each instruction is a closure that runs it for some lanes of a warp.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace simulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Mask = u32;  ///< a bit for each lane
using Reg = u32;   ///< Literals, addresses of variables and special registers are registers too.
using Dim3 = std::array<u32, 3>;

constexpr Reg zero = 0, all_lanes = 1, carry = 2, sink = 3;

/// A generic address is the host's, unless its top byte names one of these.
constexpr u64 shared_window = 1ULL << 56, local_window = 2ULL << 56, param_window = 3ULL << 56;

/// What a kernel or a caller of the driver did wrong.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(i64 number) { return std::to_string(number); }

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(const Parts&... parts) {
  throw Fault((to_text(parts) + ...));
}

struct Warp;
using Handler = std::function<void(Warp&, Mask)>;

struct Instruction {
  enum class Flow { next, branch, indirect, exit };
  Handler run;
  Flow flow = Flow::next;
  u32 target = 0;  ///< of a branch; if indirect, the register that holds it
  Reg guard = all_lanes;
  bool negated = false;
  Reg members = zero;  ///< the lanes that must all be here before it runs
  int line = 0;
};

struct Type {
  char kind = 'b';  ///< b, u, s, f, p for a predicate, B for bfloat, T for TF32, or E for E4M3
  int bits = 0;
  int count = 1;  ///< 2 for a pair such as f16x2

  bool is_float() const { return kind == 'f' || kind == 'B' || kind == 'E'; }
  u32 bytes() const { return bits * count / 8; }
  u64 mask() const { return ~0ULL >> (64 - bits * count); }
  /// A register's upper bits mean nothing: readers extend the part that their type covers.
  u64 extend(u64 value) const {
    const u64 sign = u64{kind == 's'} << (bits - 1);
    return ((value & mask()) ^ sign) - sign;
  }
};

/// `a`, `!a`, `a|b`, `{a, b}`, `[a + offset]` or `[a, {b, c}]`.
struct Operand {
  std::vector<Reg> regs;
  i64 offset = 0;
  bool negated = false;
};

/// An instruction as written. A decoder takes the modifiers that it knows; if any is left, the instruction is unknown.
struct Statement {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;
  Reg members = zero;
  bool last_is_predicate = false;

  bool take(std::string_view modifier);
  /// The position in `choices` of the one that is present, or -1.
  int choose(std::initializer_list<std::string_view> choices);
  void ignore(std::initializer_list<std::string_view> harmless);
  /// Memory is sequentially consistent here and has no caches, so orderings, scopes and hints change nothing.
  void ignore_memory_hints();
  Reg reg(size_t operand) const { return operand < operands.size() ? operands[operand].regs.at(0) : zero; }
};

// Each returns an empty handler for a statement that is not its own.
Handler decode_arithmetic(Statement& s);
Handler decode_memory(Statement& s);
Handler decode_synchronization(Statement& s);
Handler decode_bulk_copy(Statement& s);
Handler decode_matrix(Statement& s);

struct Module;

struct Kernel {
  struct Parameter {
    u32 offset, bytes;
  };
  const Module* module = nullptr;
  std::string name;
  u32 entry = 0;
  std::vector<Parameter> parameters;
  u32 parameter_bytes = 0;
  u32 static_shared_bytes = 0;
  u32 most_threads = 1024;
  Dim3 required_cluster{};
  int most_dynamic_shared_bytes = 0;
  bool allows_large_clusters = false;
};

struct Module {
  struct Constant {
    enum Base { absolute, static_shared, dynamic_shared };
    Reg reg;
    u64 value;
    Base base;
  };

  explicit Module(std::string_view ptx);

  std::vector<std::string> lines;
  std::vector<Instruction> code;
  std::map<std::string, Kernel> kernels;
  u32 registers = sink + 1;
  std::vector<Constant> constants{{zero, 0, Constant::absolute}, {all_lanes, ~0ULL, Constant::absolute}};
  std::map<std::string, Reg> special_registers;
  std::vector<Reg> accumulators;  ///< whatever wgmma or mov writes
  u32 local_bytes = 0;            ///< Nothing recurses, so every function's frame has a fixed place.
  u32 dynamic_shared_alignment = 16;
  std::vector<std::shared_ptr<u8>> variables;
  u32 used_registers = 0, spilled_bytes = 0;  ///< By the first kernel, as ptxas assembled it.
};

}  // namespace simulator
