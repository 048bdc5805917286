#include "backends/cpu/gemm/operands.h"

#include <utility>

#include "backends/cpu/loops/loops.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

int64_t offset_at(int64_t position, std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  int64_t offset = 0;
  for (size_t axis = sizes.size(); axis-- > 0; position /= sizes[axis])
    offset += position % sizes[axis] * strides[axis];
  return offset;
}

class MatMulOperands final : public Operands {
 public:
  MatMulOperands(const Node& a, const Node& b, const Shape& shape, BlockTypes types)
      : copy_(a.dtype, types.left), copy_right_(b.dtype, types.right) {
    const size_t rank = shape.size();
    const Strides a_strides = broadcast_strides(a.shape, a.strides, rank);
    const Strides b_strides = broadcast_strides(b.shape, b.strides, rank);
    batch_ = coalesce(shape, row_major_order(rank - 2), {a_strides, b_strides});
    a_steps_ = {a_strides[rank - 2], a_strides[rank - 1]};
    b_steps_ = {b_strides[rank - 2], b_strides[rank - 1]};
    items = element_count(batch_.sizes);
    m = shape[rank - 2];
    n = shape[rank - 1];
    k = a.shape.back();

    const auto shared = static_cast<size_t>(std::ranges::count(batch_.strides[1], 0));
    distinct_rights = shared == batch_.sizes.size() ? 1 : shared == 0 ? items : 0;
    const LoopNest all_rows = coalesce(shape, row_major_order(rank - 1), {a_strides});
    if (distinct_rights == 1 && all_rows.sizes.size() == 1) {
      m *= std::exchange(items, 1);
      a_steps_.row = all_rows.strides[0][0];
    }
    item_rows = m;
    in_place = a.dtype == types.left && k % types.run == 0 && (k == 1 || a_steps_.column == 1);
    reading = "matrix";
  }

  Block left(const void* a, int64_t item, Range rows, Range depth, void* buffer) const override {
    const int64_t offset =
        offset_at(item, batch_.sizes, batch_.strides[0]) + rows.begin * a_steps_.row + depth.begin * a_steps_.column;
    const void* first = advance(a, offset * copy_.from_bytes());
    if (in_place) return {first, a_steps_.row};
    copy_(buffer, {depth.size(), 1}, first, a_steps_, rows.size(), depth.size());
    return {buffer, depth.size()};
  }

  void right(const void* b, int64_t item, Range depth, Range columns, void* to, int64_t pitch) const override {
    const int64_t offset =
        offset_at(item, batch_.sizes, batch_.strides[1]) + depth.begin * b_steps_.row + columns.begin * b_steps_.column;
    copy_right_(to, {pitch, 1}, advance(b, offset * copy_right_.from_bytes()), b_steps_, depth.size(), columns.size());
  }

 private:
  Transfer copy_;
  Transfer copy_right_;
  LoopNest batch_;
  Steps a_steps_;
  Steps b_steps_;
};

/// An item is a group, a row is a pixel of the result, and the depth runs over the channels of each tap in turn.
class ConvOperands final : public Operands {
 public:
  ConvOperands(const Conv& conv, const Node& x, const Node& w, const Shape& shape, BlockTypes types)
      : conv_(conv),
        copy_(x.dtype, types.left),
        copy_right_(w.dtype, types.right),
        fill_(rectangle_copy(size_of(types.left))),
        image_(x.shape),
        image_strides_(x.strides),
        filter_(w.shape.begin() + 2, w.shape.end()),
        weight_strides_(w.strides),
        result_(shape),
        channels_(x.shape[1] / conv.groups) {
    items = distinct_rights = conv.groups;
    m = element_count(shape) / shape[1];
    item_columns = n = shape[1] / conv.groups;
    k = channels_ * element_count(filter_);
    reading = cat(conv.transposed ? "transposed" : "filter", conv.groups);

    Axes pixel_axes = channels_last_order(shape.size());
    pixel_axes.pop_back();
    const LoopNest pixels = coalesce(x.shape, pixel_axes, {x.strides});
    const Shape zeros(filter_.size(), 0);
    const Window& window = conv.window;
    const bool pointwise = k == channels_ && window.stride == filter_ && window.before == zeros &&
                           window.after == zeros && m == x.size() / x.shape[1];
    in_place = pointwise && x.dtype == types.left && k % types.run == 0 && pixels.sizes.size() == 1 &&
               (k == 1 || x.strides[1] == 1);
    pixel_pitch_ = pixels.strides[0][0];
    taps_adjoin_ = !conv.transposed && window.dilation.back() * x.strides.back() == channels_ * x.strides[1];
  }

  Block left(const void* a, int64_t item, Range rows, Range depth, void* buffer) const override {
    const void* x = advance(a, item * channels_ * image_strides_[1] * copy_.from_bytes());
    if (in_place) return {advance(x, (rows.begin * pixel_pitch_ + depth.begin) * copy_.from_bytes()), pixel_pitch_};
    const int64_t width = result_.back();
    const int64_t span = filter_.back() * channels_;
    for (int64_t row = rows.begin; row < rows.end; row = (row / width + 1) * width) {
      const Range pixels{row % width, std::min(width, row % width + rows.end - row)};
      for (int64_t at = depth.begin; at < depth.end; at = (at / span + 1) * span) {
        const Line line{
            .from = source_line(x, row / width, at / span),
            .to = advance(buffer, ((row - rows.begin) * depth.size() + at - depth.begin) * copy_.to_bytes()),
            .pitch = depth.size(),
            .pixels = pixels,
            .values = {at % span, std::min(span, at % span + depth.end - at)}};
        im2col(line);
      }
    }
    return {buffer, depth.size()};
  }

  void right(const void* b, int64_t item, Range depth, Range columns, void* to, int64_t pitch) const override {
    const Steps steps = conv_.transposed ? Steps{weight_strides_[0], weight_strides_[1]}
                                         : Steps{weight_strides_[1], weight_strides_[0]};
    const int64_t first = item * (conv_.transposed ? channels_ : n) * weight_strides_[0] + columns.begin * steps.column;
    for (int64_t at = depth.begin; at < depth.end; at = (at / channels_ + 1) * channels_) {
      const int64_t tap = offset_at(at / channels_, filter_, std::span(weight_strides_).subspan(2));
      copy_right_(advance(to, (at - depth.begin) * pitch * copy_right_.to_bytes()), {pitch, 1},
                  advance(b, (first + tap + at % channels_ * steps.row) * copy_right_.from_bytes()), steps,
                  std::min(channels_ - at % channels_, depth.end - at), columns.size());
    }
  }

 private:
  /// Some pixels of one line of the result, and some of the values that one line of the filter meets at each.
  struct Line {
    const void* from;  ///< The line of the image, or null if it is padding.
    void* to;
    int64_t pitch;
    Range pixels;
    Range values;
  };

  const void* source_line(const void* x, int64_t result_line, int64_t filter_line) const {
    const Window& window = conv_.window;
    int64_t offset = 0;
    for (size_t i = filter_.size() - 1; i-- > 0; result_line /= result_[i + 2], filter_line /= filter_[i]) {
      const int64_t index = result_line % result_[i + 2];
      const int64_t shift = filter_line % filter_[i] * window.dilation[i] - window.before[i];
      if (conv_.transposed && (index - shift) % window.stride[i] != 0) return nullptr;
      const int64_t source = conv_.transposed ? (index - shift) / window.stride[i] : index * window.stride[i] + shift;
      if (source < 0 || source >= image_[i + 2]) return nullptr;
      offset += source * image_strides_[i + 2];
    }
    return advance(x, (offset + result_line * image_strides_[0]) * copy_.from_bytes());
  }

  void* place(const Line& line, int64_t pixel, int64_t value) const {
    return advance(line.to, ((pixel - line.pixels.begin) * line.pitch + value - line.values.begin) * copy_.to_bytes());
  }

  void clear(const Line& line, Range pixels) const {
    constexpr std::uint64_t zero = 0;
    fill_(place(line, pixels.begin, line.values.begin), {line.pitch, 1}, &zero, {}, pixels.size(), line.values.size());
  }

  void im2col(const Line& line) const {
    if (line.from == nullptr) {
      clear(line, line.pixels);
      return;
    }
    // The pixels whose every tap is inside need no clearing, and may take one copy for all taps.
    const Window& window = conv_.window;
    const int64_t stride = window.stride.back();
    const int64_t room = image_.back() - (filter_.back() - 1) * window.dilation.back();
    const int64_t start = line.pixels.begin * stride - window.before.back();
    const Range inner = conv_.transposed ? Range{} : inside(start, stride, line.pixels.size(), room);
    const Range middle{line.pixels.begin + inner.begin, line.pixels.begin + inner.end};
    for (const Range border : {Range{line.pixels.begin, middle.begin}, Range{middle.end, line.pixels.end}}) {
      if (border.size() == 0) continue;
      clear(line, border);
      copy_each_tap(line, border);
    }
    taps_adjoin_ ? copy_tap(line, middle, line.values) : copy_each_tap(line, middle);
  }

  void copy_each_tap(const Line& line, Range pixels) const {
    for (int64_t at = line.values.begin; at < line.values.end; at = (at / channels_ + 1) * channels_)
      copy_tap(line, pixels, {at, std::min(line.values.end, (at / channels_ + 1) * channels_)});
  }

  /// For those of the pixels where the tap that `values` begins in is inside the image.
  void copy_tap(const Line& line, Range pixels, Range values) const {
    if (pixels.size() == 0) return;
    const Window& window = conv_.window;
    const int64_t stride = window.stride.back();
    const int64_t shift = values.begin / channels_ * window.dilation.back() - window.before.back();
    const Range reached = conv_.transposed
                              ? inside(shift - pixels.begin, stride, image_.back(), pixels.size())
                              : inside(pixels.begin * stride + shift, stride, pixels.size(), image_.back());
    if (reached.size() == 0) return;
    const int64_t pixel = conv_.transposed ? reached.begin * stride + shift : pixels.begin + reached.begin;
    const int64_t source = conv_.transposed ? reached.begin : pixel * stride + shift;
    const int64_t offset = source * image_strides_.back() + values.begin % channels_ * image_strides_[1];
    copy_(place(line, pixel, values.begin), {line.pitch * (conv_.transposed ? stride : 1), 1},
          advance(line.from, offset * copy_.from_bytes()),
          {image_strides_.back() * (conv_.transposed ? 1 : stride), image_strides_[1]}, reached.size(), values.size());
  }

  Conv conv_;
  Transfer copy_;
  Transfer copy_right_;
  RectangleCopy fill_;
  Shape image_;
  Strides image_strides_;
  Shape filter_;
  Strides weight_strides_;
  Shape result_;
  int64_t channels_;  ///< That a group reads.
  int64_t pixel_pitch_ = 0;
  bool taps_adjoin_ = false;  ///< In the image, along the last axis.
};

}  // namespace

std::shared_ptr<const Operands> operands_of(const Group& group, BlockTypes types) {
  const Node& node = *group.anchor();
  const Node& a = group.graph.operand(node, 0);
  const Node& b = group.graph.operand(node, 1);
  if (node.is<Conv>()) return std::make_shared<ConvOperands>(node.as<Conv>(), a, b, node.shape, types);
  if (node.is<MatMul>()) return std::make_shared<MatMulOperands>(a, b, node.shape, types);

  // An axis in front makes a matrix of a vector.
  Node rows = a;
  rows.shape.insert(rows.shape.begin(), 1);
  rows.strides.insert(rows.strides.begin(), 0);
  Shape shape = rows.shape;
  shape.back() = node.shape.back();
  const Node weights{.op = Input{}, .dtype = types.right, .shape = {a.shape.back(), shape.back()}, .strides = {0, 0}};
  return std::make_shared<MatMulOperands>(rows, weights, shape, types);
}

}  // namespace rabbet::detail::cpu
