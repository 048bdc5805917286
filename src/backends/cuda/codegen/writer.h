#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "backends/cuda/codegen/kernel_spec.h"
#include "core/text.h"

namespace rabbet::detail::cuda {

FastDivmod fast_divmod(int64_t value);

template <int Rank>
IndexSpace<Rank> index_space(const Shape& sizes) {
  IndexSpace<Rank> space{};
  std::ranges::transform(sizes, space.sizes, fast_divmod);
  space.count = element_count(sizes);
  return space;
}

/// Writes a kernel's source and its parameters. Members are set by name, so only a struct's definition knows its order.
class Writer {
 public:
  explicit Writer(const Group& group);

  /// Declares the parameter `p.name`, or an array of them, whose device type has the layout of `T`. It starts as zeros.
  template <class T>
  T& param(const std::string& type, const std::string& name, std::optional<size_t> count = {}) {
    return *new (declare(type, name, count, sizeof(T), alignof(T))) T{};
  }

  // These have a member of a parameter set at each launch. For no_node it stays zero.
  template <class T>
  void bind(T*& address, NodeId id) {
    bind_node(&address, id, {});
  }
  template <class T, int Rank>
  void bind(Operand<T, Rank>& operand, NodeId id, const Strides& strides) {
    bind(operand.data, id);
    std::ranges::copy(strides, operand.strides);
  }
  void bind(TensorMap& map, NodeId id, TensorMapSpec spec) { bind_node(&map, id, std::move(spec)); }
  void bind_backward(bool& flag) { patch({.kind = ParamPatch::backward, .bytes = sizeof flag}, &flag); }

  // A struct whose layout depends on ranks is put together in the kernel, from parameters that these declare.
  std::string integer(int64_t value);
  std::string divmod(int64_t value);
  std::string space(const Shape& sizes);
  /// An input or an output. Without strides, its address alone.
  std::string operand(NodeId id, const Strides& strides);
  /// An array of inputs with one type and rank.
  std::string operands(const std::vector<NodeId>& ids, const std::vector<Strides>& strides);
  std::string patched(const std::string& type, ParamPatch::Kind kind, size_t index = 0);
  /// The address of `bytes` of workspace.
  std::string workspace(size_t bytes);
  using Members = std::vector<std::pair<std::string, std::string>>;
  /// Declares a variable and sets its members. Returns `name`.
  std::string object(const std::string& type, const std::string& name, const Members& members);

  /// Lines that end in '{', or start with '}', change the indentation.
  template <class... Parts>
  void line(const Parts&... parts) {
    add_line(cat(parts...));
  }

  /// The variable that holds a node's value for one element.
  static std::string value(NodeId id) { return cat('v', id); }
  /// Declares that variable, in the node's compute type, and rounds it if the group says so.
  void define(NodeId id, const std::string& expression);
  void define_elementwise(NodeId id) { define(id, formula(id)); }
  /// An elementwise node's value, from its operands' variables and not rounded.
  std::string formula(NodeId id) const;
  /// For every literal and host input.
  void define_immediates();
  /// A node's variable, converted to the compute type of `dtype`.
  std::string value_as(NodeId id, DType dtype) const;

  /// For a kernel that would read something before its wait that is no constant after all.
  void wait_first() { waits_first_ = true; }

  struct Entry {
    int64_t most_threads;
    int64_t least_blocks = 0;  ///< That its registers must allow on an SM, if not 0.
    /// The body calls `griddepcontrol_wait` itself, after whatever it can do with constants alone.
    bool waits_by_itself = false;
  };

  /// Headers are named from backends/cuda. Without a name, the kernel is named after its group's work.
  KernelSpec finish(const std::vector<std::string_view>& headers, Entry entry, std::vector<KernelSpec::Grid> launches,
                    std::string_view name = {});

 private:
  void add_line(const std::string& text);
  void* declare(const std::string& type, const std::string& name, std::optional<size_t> count, size_t size,
                size_t alignment);
  void patch(ParamPatch patch, const void* member);
  void bind_node(const void* member, NodeId id, std::optional<TensorMapSpec> map);
  template <class T>
  std::string leaf(const std::string& type, const std::function<void(T&)>& set, std::optional<size_t> count = {});

  const Group& group_;
  std::vector<bool> rounded_;
  KernelSpec spec_;
  KernelSpec::Params params_{};
  size_t params_bytes_ = 0;
  size_t params_alignment_ = 1;
  std::string fields_;
  std::string body_;
  size_t depth_ = 1;
  bool waits_first_ = false;
};

/// Whether a kernel's `Index` is an int.
bool fits_32_bits(const Group& group);

/// An operand's strides over a kernel's axes.
struct OperandLayout {
  const Node* node;
  Strides strides;

  /// Whether `vector_width` neighbours along an axis can move as aligned vectors.
  bool is_vector(size_t axis, int64_t vector_width) const;
  /// As the kernel spells it.
  std::string access(size_t axis, int64_t vector_width) const;
};

/// The elements that make 16 bytes of the smallest type, up to 8.
int64_t widest_vector(const std::vector<OperandLayout>& operands);
/// The widest vector, up to this width, that divides a size.
int64_t vector_dividing(int64_t size, int64_t vector_width);

/// A node's element type as a kernel spells it, or "void" for no_node.
inline std::string type_of(const Graph& graph, NodeId id) { return id != no_node ? cat(graph[id].dtype) : "void"; }

/// A template with these arguments, as the kernel spells it. A bool is 0 or 1.
template <class... Arguments>
std::string instance(std::string_view name, const Arguments&... arguments) {
  return cat(name, '<', join(std::array{cat(arguments)...}, ", "), '>');
}

}  // namespace rabbet::detail::cuda
