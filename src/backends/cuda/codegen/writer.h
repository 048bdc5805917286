#pragma once

#include <string>
#include <vector>

#include "backends/cuda/codegen/program.h"
#include "core/text.h"

namespace rabbet::detail::cuda {

/// Writes a kernel's source, and in step with it the words of its parameter struct, `p`.
class Writer {
 public:
  explicit Writer(const Group& group);

  /// Declares a parameter. Its words must be added before those of the next. Returns how the kernel spells it.
  std::string field(const std::string& type, const std::string& name);
  void words(const std::vector<int64_t>& values);
  void slot(Program::Slot::Kind kind, size_t index = 0);
  /// The address of `bytes` of workspace.
  void workspace(size_t bytes);
  void divisor(int64_t value);
  void box(const Shape& sizes);
  /// The address of an input or an output, and then these strides.
  void operand(NodeId id, const Strides& strides);
  /// An input or an output as a tensor map, which is aligned like a struct that starts with one.
  void tensor_map(NodeId id, TensorMapSpec spec);
  /// Pads the words to that alignment: before and after such a struct.
  void align_for_tensor_map();
  /// Declares an operand, as a field of its own.
  std::string operand_field(NodeId id, const Strides& strides, std::string_view suffix = {});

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

  struct Entry {
    int64_t most_threads;
    int64_t least_blocks = 0;  ///< That its registers must allow on an SM, if not 0.
    /// The body calls `await_previous_kernel` itself, after whatever it can do with constants alone.
    bool awaits_by_itself = false;
  };

  /// Headers are named from backends/cuda.
  Program finish(const std::vector<std::string_view>& headers, Entry entry, std::vector<Program::Grid> launches);

 private:
  void add_line(const std::string& text);

  const Group& group_;
  std::vector<bool> rounded_;
  Program program_;
  std::string fields_;
  std::string body_;
  size_t depth_ = 1;
};

/// Whether a kernel's `Index` is an int.
bool fits_32_bits(const Group& group);

/// An operand's strides over a kernel's axes.
struct OperandLayout {
  const Node* node;
  Strides strides;

  /// Whether `lanes` neighbours along an axis can move as aligned vectors.
  bool is_vector(size_t axis, int64_t lanes) const;
  /// As the kernel spells it.
  std::string access(size_t axis, int64_t lanes) const;
};

/// The lanes that make 16 bytes of the smallest type, up to 8.
int64_t widest_lanes(const std::vector<OperandLayout>& operands);
/// The most lanes, up to those given, that divide a size.
int64_t lanes_dividing(int64_t size, int64_t lanes);

inline const char* spelled(bool value) { return value ? "true" : "false"; }

}  // namespace rabbet::detail::cuda
