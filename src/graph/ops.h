// The primitives. Axes in them are never negative. shape_rules.cpp checks them and evaluator.cpp gives their meaning.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "core/dtypes.h"
#include "core/shapes.h"
#include "graph/elementwise.h"
#include "rabbet/nn.h"
#include "rabbet/views.h"

namespace rabbet::detail {

class Buffer;
class Key;
struct Group;

/// How an operation takes part in fusion.
enum class Role : std::uint8_t {
  source,       ///< Is given, not computed.
  view,         ///< Becomes strides.
  elementwise,  ///< Fuses with anything that computes its operands.
  fetch,        ///< Finds each result element by reading memory, at little cost. Several can share a kernel.
  reduction,
  contraction,  ///< Conv and matmul. They take an epilogue.
  standalone,
  composite,  ///< Standalone, if a provider keeps it.
};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RABBET_PRIMITIVE(text, fusion_role, ...)  \
  static constexpr std::string_view name = text;  \
  static constexpr Role role = Role::fusion_role; \
  auto fields() const { return std::tie(__VA_ARGS__); }

struct Input {
  bool on_host = false;        ///< One element, which the kernel takes by value: its pointer is a host pointer.
  bool constant = false;       ///< In a group: the same in every launch, so it may be packed.
  std::vector<double> bounds;  ///< The least and the most that it holds, if it stands for a length or a number.
  bool settled = false;        ///< Complete before the plan's first launch, so a kernel may read it before it waits.
  bool trains = false;         ///< A gradient was taken in its graph.
  int updated_by = -1;         ///< The output that is its new value.
  RABBET_PRIMITIVE("input", source, on_host, constant, bounds, settled, trains, updated_by)
};

/// A captured tensor, on any device.
struct Constant {
  std::shared_ptr<Buffer> buffer;
  std::uint64_t buffer_id = 0;
  std::uint64_t version = 0;
  int64_t byte_offset = 0;
  RABBET_PRIMITIVE("constant", source, buffer_id, version, byte_offset)
};

/// A known number, of rank 0.
struct Literal {
  Word word;
  RABBET_PRIMITIVE("literal", source, word.bits)
};

/// 0, 1, ... count - 1, as i64.
struct Iota {
  int64_t count = 0;
  RABBET_PRIMITIVE("iota", fetch, count)
};

/// Operands broadcast, and are converted to the compute type of `operand_type` as they are read.
/// A cast is that conversion alone. A copy writes its operand with the strides of its node.
struct Elementwise {
  Fn fn = Fn::copy;
  DType operand_type = DType::f32;
  RABBET_PRIMITIVE("elementwise", elementwise, fn, operand_type)
};

enum class Reduction : std::uint8_t { sum, prod, min, max, argmin, argmax, any, all };

/// Keeps the axes, with size 1. The operand is converted to the compute type of `operand_type`.
struct Reduce {
  Reduction kind = Reduction::sum;
  Axes axes;  ///< Sorted.
  DType operand_type = DType::f32;
  bool finds_position() const { return kind == Reduction::argmin || kind == Reduction::argmax; }
  RABBET_PRIMITIVE("reduce", reduction, kind, axes, operand_type)
};

/// The running sum.
struct Scan {
  int64_t axis = 0;
  DType operand_type = DType::f32;
  RABBET_PRIMITIVE("cumsum", standalone, axis, operand_type)
};

/// Stable, with NaN as the largest value, and -0 equal to 0.
struct ArgSort {
  int64_t axis = 0;
  bool descending = false;
  RABBET_PRIMITIVE("argsort", standalone, axis, descending)
};

struct Reshape {
  Shape shape;
  RABBET_PRIMITIVE("reshape", view, shape)
};

struct Permute {
  Axes order;
  RABBET_PRIMITIVE("permute", view, order)
};

struct Slice {
  int64_t axis = 0;
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;
  RABBET_PRIMITIVE("slice", view, axis, start, count, step)
};

struct Broadcast {
  Shape shape;
  RABBET_PRIMITIVE("broadcast_to", view, shape)
};

/// Of data and indices, which have one rank and broadcast on the other axes.
struct Gather {
  int64_t axis = 0;
  RABBET_PRIMITIVE("gather", fetch, axis)
};

/// Of data, indices and updates of one rank; the last two broadcast. On a GPU a pass adds a fourth operand, the stable
/// order of the wrapped indices, so that each result element can find its own updates.
struct Scatter {
  int64_t axis = 0;
  ScatterMode mode = ScatterMode::replace;
  RABBET_PRIMITIVE("scatter", fetch, axis, mode)
};

struct Concat {
  int64_t axis = 0;
  RABBET_PRIMITIVE("concat", fetch, axis)
};

/// Of a cache, new rows and an i64 start: the cache with those rows in it from there on. The cache is a row-major input
/// and the result an output, both at one address, so a kernel writes only the rows.
struct Append {
  int64_t axis = 0;
  RABBET_PRIMITIVE("append", standalone, axis)
};

/// Of data and one fill value. No count is negative.
struct Pad {
  Shape before;
  Shape after;
  PadMode mode = PadMode::constant;
  RABBET_PRIMITIVE("pad", fetch, before, after, mode)
};

/// How a filter slides. Each list has one entry a spatial axis.
struct Window {
  Shape stride;
  Shape dilation;
  Shape before;
  Shape after;
  auto fields() const { return std::tie(stride, dilation, before, after); }
};

enum class Pooling : std::uint8_t {
  max,
  average,         ///< Over the cells inside the image.
  padded_average,  ///< Over those inside the padded image.
};

struct Pool {
  Pooling kind = Pooling::max;
  Shape size;
  Window window;
  bool ceil_mode = false;
  RABBET_PRIMITIVE("pool", fetch, kind, size, window, ceil_mode)
};

// The operands of these two have one dtype, which is the result's, unless the product `widens`. Then they are 8-bit
// integers of either sign with exact sums in i32, or floats of 8 or 16 bits with sums in f32.

/// Each operand has at least two axes. The leading axes broadcast.
struct MatMul {
  bool widens = false;
  RABBET_PRIMITIVE("matmul", contraction, widens)
};

/// Cross-correlation of an image with a weight.
struct Conv {
  Window window;
  int64_t groups = 1;
  bool transposed = false;
  Shape output_padding;
  bool widens = false;
  RABBET_PRIMITIVE("conv", contraction, window, groups, transposed, output_padding, widens)
};

/// A matrix [n, k] of weights, (code - zero) * scale, as two or three row-major operands: u8 codes [n, blocks, block *
/// bits / 8], low bits first; float scales [n, blocks]; and zeros [n, blocks], or else 2^(bits - 1) for all.
/// The last block may reach past k.
struct BlockFormat {
  int64_t bits = 4;
  int64_t block = 32;
  auto fields() const { return std::tie(bits, block); }
};

/// Floats [..., k] times the transpose of such weights, which follow. The result has the first operand's dtype.
struct PackedMatMul {
  BlockFormat format;
  RABBET_PRIMITIVE("packed_matmul", contraction, format)
};

/// Such weights as floats. It counts as no constant, so that only the packed ones last from call to call.
struct Unpack {
  BlockFormat format;
  int64_t k = 0;
  DType dtype = DType::f32;
  RABBET_PRIMITIVE("unpack", standalone, format, k, dtype)
};

/// Of inputs [steps, batch, directions, gates, size], weights [directions, gates, size, size] of the same dtype,
/// states [states, batch, directions, size] of its compute type, and i64 lengths [batch]. All are row-major.
///
/// Each step multiplies the first state by the weights, whose last axis it meets, and gives the cell those sums. A row
/// takes the steps below its length, which counts as lying in [0, steps]. The result is [states + steps, batch,
/// directions, size]: the last states, and then the first state after each step, or zeros past the length.
struct Recurrence {
  /// Elementwise nodes of rank 0. It takes the gates' inputs, their sums and the states, and gives the new states.
  /// One that it does not compute stays as it is.
  std::shared_ptr<const Group> cell;
  std::string identity;   ///< Equal only for equal cells.
  bool backward = false;  ///< Of the first direction. A second one goes the other way.
  RABBET_PRIMITIVE("recurrence", standalone, identity, backward)
};

/// The unscaled transform of row-major f32 or f64. Complex [..., n, 2] keeps its shape. Real [..., n, 1] goes only
/// forward, and gives [..., n / 2 + 1, 2]. n is at least 2.
struct Fft {
  bool inverse = false;
  RABBET_PRIMITIVE("fft", standalone, inverse)
};

// Composites. api/composites.h decomposes each into primitives, which take its place unless a provider keeps it.

struct Softmax {
  int64_t axis = 0;
  bool logarithm = false;
  DType dtype = DType::f32;  ///< Of the result.
  RABBET_PRIMITIVE("softmax", composite, axis, logarithm, dtype)
};

/// Of data, a batch norm's stored mean and variance, and then a scale and a bias if it has them.
struct Norm {
  enum Kind : std::uint8_t { layer, rms, group, batch, batch_training };
  Kind kind = layer;
  int64_t first_axis_or_groups = 0;
  double epsilon = 0;
  bool has_scale = false;
  bool has_bias = false;
  RABBET_PRIMITIVE("norm", composite, kind, first_axis_or_groups, epsilon, has_scale, has_bias)
};

struct Resize {
  Shape sizes;  ///< Of the spatial axes.
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;
  RABBET_PRIMITIVE("resize", composite, sizes, mode, align_corners)
};

/// softmax(q @ k^T * scale + bias) @ v, of q, k, v and perhaps a bias, all of one rank. The leading axes broadcast.
struct Attention {
  double scale = 1;
  bool zero_for_nan = false;  ///< A row whose softmax is NaN, as it is when every key is masked, gives zeros.
  bool bias_fills = false;    ///< A bias that hides a key takes the place of its score, which may be NaN or infinite.
  bool has_count = false;     ///< A last operand, one i64, counts the keys. What lies past them plays no part.
  /// After the bias come i32 spans, which a kernel may ignore. They have the bias's leading axes, a row for each block
  /// of queries or one for all, and two columns: how many of the first keys have a bias of 0, and of the last are
  /// hidden.
  bool has_spans = false;
  bool is_causal = false;  ///< The bias does nothing but hide from each query the keys after it.
  static constexpr int64_t span_queries = 64;
  bool has_bias(size_t operands) const { return operands > (has_count ? 4 : 3); }
  RABBET_PRIMITIVE("attention", composite, scale, zero_for_nan, bias_fills, has_count, has_spans, is_causal)
};

/// Of a convolution's image and the gradient of its result: the gradient of its weights.
struct ConvWeightGradient {
  Window window;
  int64_t groups = 1;
  Shape filter;  ///< Its spatial sizes.
  RABBET_PRIMITIVE("conv_weight_gradient", composite, window, groups, filter)
};

/// The tap, counted row-major, at which each window of a max pool first has its result. It is in the padding only if
/// the whole window is.
struct PoolPosition {
  Pool pool;
  DType dtype() const { return element_count(pool.size) <= 256 ? DType::u8 : DType::i32; }
  RABBET_PRIMITIVE("pool_position", composite, pool)
};

/// Of a value for each window of a pool, and perhaps PoolPosition's taps. Each pixel gets the sum over the windows that
/// hold it, or that have it at their tap.
struct Unpool {
  Shape size;
  Window window;
  Shape image;  ///< Its spatial sizes.
  RABBET_PRIMITIVE("unpool", composite, size, window, image)
};

// The last three have several results, which Pick nodes name; their own nodes are empty.

/// A composite. Of q, k, v, attention's result, its gradient and perhaps a bias: the gradients of q, k and v. Only the
/// bias broadcasts. A query whose keys are all hidden by minus infinity plays no part.
struct AttentionGradient {
  double scale = 1;
  bool is_causal = false;  ///< It then has no bias.
  RABBET_PRIMITIVE("attention_gradient", composite, scale, is_causal)
};

// All the tensors of these two are row-major.

/// Gives u, s and vt.
struct SvdOp {
  RABBET_PRIMITIVE("svd", standalone, )
};

/// Something that only its own back end understands.
class Routine {
 public:
  virtual ~Routine() = default;
  std::string name;
  std::vector<TensorSpec> results;
  /// Every rank of a group runs it together, so it is launched once a call and never timed.
  bool is_collective = false;
  bool is_own_gradient = false;  ///< As a sum over ranks is.
};

struct Custom {
  std::shared_ptr<const Routine> routine;
  std::string identity;  ///< Equal only for routines that do the same.
  RABBET_PRIMITIVE("custom", standalone, identity)
};

struct Pick {
  size_t index = 0;
  RABBET_PRIMITIVE("pick", standalone, index)
};

#undef RABBET_PRIMITIVE

using Op = std::variant<Input, Constant, Literal, Iota, Elementwise, Reduce, Scan, ArgSort, Reshape, Permute, Slice,
                        Broadcast, Gather, Scatter, Concat, Append, Pad, Pool, MatMul, Conv, PackedMatMul, Unpack,
                        Recurrence, Fft, Softmax, Norm, Resize, Attention, ConvWeightGradient, PoolPosition, Unpool,
                        AttentionGradient, SvdOp, Custom, Pick>;

Role role_of(const Op& op);
/// As the user knows it: "relu", "sum", "max_pool".
std::string_view name_of(const Op& op);
std::string_view name_of(Reduction kind);
void add_to_key(Key& key, const Op& op);
inline bool has_several_results(const Op& op) {
  return std::holds_alternative<AttentionGradient>(op) || std::holds_alternative<SvdOp>(op) ||
         std::holds_alternative<Custom>(op);
}

/// Whether it is a product that widens.
bool widens(const Op& op);
/// Whether it widens, or reads packed weights.
bool is_quantized(const Op& op);

/// Where a view finds its elements: in elements, from its operand's first.
struct ViewLayout {
  Strides strides;
  int64_t offset = 0;
};

/// Nothing for a reshape that needs a copy.
std::optional<ViewLayout> view_layout(const Op& view, const Shape& operand_shape, const Strides& operand_strides);

/// The position in [0, size) that a padded position reads, or -1 for the fill value.
int64_t padded_source(int64_t position, int64_t size, PadMode mode);

}  // namespace rabbet::detail
