// A convolution with one filter for each channel, which as a product would be one column wide. It works on a run of
// pixels at a time, in f32, with the channels across the vectors.
#include "backends/cpu/fused/epilogue.h"
#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/gemm/kernels.h"

namespace rabbet::detail::cpu {
namespace {

/// Reads [channels, 1, filter...] as f32 [filter..., channels].
struct FilterPacker {
  Shape shape;
  Strides strides;
  Transfer copy;

  int64_t bytes() const { return element_count(shape) * copy.to_bytes(); }

  void operator()(const void* from, void* to, StreamImpl& /*stream*/) const {
    const auto filter = std::span(shape).subspan(2);
    std::array<int64_t, max_rank> tap{};
    do {
      int64_t offset = 0;
      for (size_t i = 0; i < filter.size(); ++i) offset += tap[i] * strides[i + 2];
      copy(to, {0, 1}, advance(from, offset * copy.from_bytes()), {0, strides[0]}, 1, shape[0]);
      to = advance(to, shape[0] * copy.to_bytes());
    } while (next_index(tap, filter));
  }
};

class DepthwiseKernel final : public Kernel {
 public:
  explicit DepthwiseKernel(const Group& group)
      : image_input_(operand_input(group, 0)),
        weight_input_(operand_input(group, 1)),
        window_(group.anchor()->as<Conv>().window),
        image_(group.input(image_input_).shape),
        image_strides_(group.input(image_input_).strides),
        result_(group.anchor()->shape),
        channels_(result_[1]),
        filter_{group.input(weight_input_).shape, group.input(weight_input_).strides,
                Transfer(group.anchor()->dtype, DType::f32)},
        pixels_(element_count(result_) / channels_),
        // A multiplication here costs about four of a product's.
        workers_(4.0 * static_cast<double>(pixels_) * static_cast<double>(element_count(filter_.shape))),
        pixels_a_task_(std::min(round_up(ceil_div(block_elements, channels_), 4), ceil_div(pixels_, workers_.size()))),
        in_registers_(RegisterEpilogue::of(group)) {
    if (in_registers_) {
      overwritable = in_registers_->overwritable();
    } else {
      in_cache_.emplace(group, DType::f32, channels_, channels_);
    }
    filter_offset_ = static_cast<int64_t>(workers_.reserve(in_cache_ ? pixels_a_task_ * channels_ * 4 : 0));
    image_offset_ = filter_offset_;
    if (group.has_packable_weights()) {
      packings.push_back(
          {weight_input_, "depthwise", static_cast<size_t>(filter_.bytes()),
           [filter = filter_](auto from, void* to, StreamImpl& stream) { filter(from[0], to, stream); }});
    } else {
      image_offset_ += round_up(filter_.bytes(), 64);
    }
    workspace_bytes = image_offset_;
    if (group.anchor()->dtype != DType::f32 || image_strides_[1] != 1) {
      image_strides_ = channels_last_strides(image_);
      copy_image_ = make_copy(group.input(image_input_), DType::f32, image_strides_);
      workspace_bytes += byte_count({image_, DType::f32});
    }
  }

  void launch(const Launch& launch) const override {
    const void* image = launch.inputs[image_input_];
    const void* weights = launch.inputs[weight_input_];
    if (packings.empty()) {
      filter_(weights, advance(launch.workspace, filter_offset_), launch.stream);
      weights = advance(launch.workspace, filter_offset_);
    }
    if (copy_image_) {
      void* copy = advance(launch.workspace, image_offset_);
      copy_image_->launch({launch.inputs.subspan(image_input_, 1), {&copy, 1}, nullptr, launch.stream});
      image = copy;
    }
    workers_.run(launch, ceil_div(pixels_, pixels_a_task_), [&](int64_t task, void* scratch) {
      const Range pixels{task * pixels_a_task_, std::min(pixels_, (task + 1) * pixels_a_task_)};
      run_pixels(launch, static_cast<const float*>(image), static_cast<const float*>(weights), pixels, scratch);
    });
  }

 private:
  static constexpr int64_t block_elements = 16 << 10;

  /// The first tap of each line of the filter that, at this line of the result, lies inside the image.
  void find_filter_lines(int64_t line, std::vector<DepthwiseTap>& found) const {
    found.clear();
    const int64_t taps_across = filter_.shape.back();
    for (int64_t first = 0; first * channels_ < element_count(filter_.shape); first += taps_across) {
      int64_t place = line;
      int64_t tap = first / taps_across;
      int64_t offset = 0;
      bool is_inside = true;
      for (size_t axis = result_.size() - 1; axis-- > 2; place /= result_[axis], tap /= filter_.shape[axis]) {
        const int64_t position = place % result_[axis] * window_.stride[axis - 2] - window_.before[axis - 2] +
                                 tap % filter_.shape[axis] * window_.dilation[axis - 2];
        is_inside = is_inside && position >= 0 && position < image_[axis];
        offset += position * image_strides_[axis];
      }
      if (is_inside) found.push_back({offset + place * image_strides_[0], first * channels_});
    }
  }

  void run_pixels(const Launch& launch, const float* image, const float* weights, Range pixels, void* scratch) const {
    const int64_t width = result_.back();
    const int64_t stride = window_.stride.back();
    const int64_t dilation = window_.dilation.back();
    const Range middle =
        inside(-window_.before.back(), stride, width, image_.back() - (filter_.shape.back() - 1) * dilation);
    float* results =
        in_cache_ ? static_cast<float*>(scratch) : static_cast<float*>(launch.outputs[0]) + pixels.begin * channels_;
    std::vector<DepthwiseTap> filter_lines;
    std::vector<DepthwiseTap> taps;
    for (int64_t pixel = pixels.begin, count = 0; pixel < pixels.end; pixel += count, results += count * channels_) {
      const int64_t x = pixel % width;
      if (x == 0 || pixel == pixels.begin) find_filter_lines(pixel / width, filter_lines);
      count = x >= middle.begin && x < middle.end ? std::min(middle.end - x, pixels.end - pixel) : 1;
      const int64_t start = x * stride - window_.before.back();
      const Range across = inside(start, dilation, filter_.shape.back(), image_.back());
      taps.clear();
      for (const DepthwiseTap& first : filter_lines) {
        for (int64_t i = across.begin; i < across.end; ++i) {
          taps.push_back({first.image_offset + (start + i * dilation) * image_strides_.back(),
                          first.weight_offset + i * channels_});
        }
      }
      const Finish finish = in_registers_ ? in_registers_->at(launch, 0, pixel * channels_) : Finish{};
      kernels_.depthwise({image, stride * image_strides_.back(), weights, taps, results, count, channels_, finish});
    }
    if (in_cache_) in_cache_->run(launch, scratch, pixels, {0, channels_});
  }

  const MicroKernels& kernels_ = micro_kernels();
  size_t image_input_;
  size_t weight_input_;
  Window window_;
  Shape image_;
  Strides image_strides_;
  Shape result_;
  int64_t channels_;
  FilterPacker filter_;
  int64_t pixels_;
  Workers workers_;
  int64_t pixels_a_task_;
  std::optional<RegisterEpilogue> in_registers_;
  std::optional<BlockEpilogue> in_cache_;
  std::unique_ptr<Kernel> copy_image_;  ///< For one that is 16-bit, or has its channels apart.
  // In the workspace, after the threads' own parts.
  int64_t filter_offset_ = 0;
  int64_t image_offset_ = 0;
};

}  // namespace

bool suits_depthwise(const Group& group) {
  const Node& node = *group.anchor();
  return node.is<Conv>() && !node.as<Conv>().transposed && compute_type(node.dtype) == DType::f32 &&
         node.as<Conv>().groups == node.shape[1] && group.graph.operand(node, 1).shape[1] == 1;
}

std::unique_ptr<Kernel> make_depthwise(const Group& group) { return std::make_unique<DepthwiseKernel>(group); }

}  // namespace rabbet::detail::cpu
