// f32 convolutions and matrix products through oneDNN.
#include <algorithm>

#include "backends/cpu/cpu.h"
#include "backends/cpu/fused/epilogue.h"
#include "backends/cpu/onednn/versions.h"
#include "core/parallel.h"
#include "core/text.h"
#include "graph/contraction.h"

namespace rabbet::detail::cpu {
namespace {

using Description = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto f32 = dnnl::memory::data_type::f32;

const dnnl::engine& engine() {
  static const auto* const instance = [] {
    dnnl::set_primitive_cache_capacity(0);  // plans hold their primitives, and it would keep a thousand more
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *instance;
}

dnnl::memory wrap(const Description& description, const void* address) {
  return {description, engine(), const_cast<void*>(address)};
}

/// Turns the library's exceptions into ours.
template <class F>
auto guarded(const F& work) {
  try {
    return work();
  } catch (const dnnl::error& error) {
    fail("oneDNN: ", error.what());
  }
}

/// A primitive, and the weights as the group holds them.
struct Choice {
  dnnl::primitive_desc primitive;
  Description given_weights;
};

/// By tag, since the library does not match layouts whose axes of size 1 have other strides than it would give them.
Description image_description(const Node& image, bool prefer_channels_last) {
  constexpr std::array channels_first{Tag::ncw, Tag::nchw, Tag::ncdhw};
  constexpr std::array channels_last{Tag::nwc, Tag::nhwc, Tag::ndhwc};
  const bool last = is_channels_last(image.shape, image.strides) &&
                    (prefer_channels_last || !is_row_major(image.shape, image.strides));
  return {image.shape, f32, (last ? channels_last : channels_first).at(image.shape.size() - 3)};
}

/// As [groups, outputs, inputs, filter...], without the first axis if there is one group.
Description filter_description(const Conv& conv, const Node& filter) {
  Shape shape = filter.shape;
  Strides strides = dense_strides(shape, memory_order(shape, filter.strides));
  shape[0] /= conv.groups;
  const int64_t group_stride = shape[0] * strides[0];
  if (conv.transposed) {
    std::swap(shape[0], shape[1]);
    std::swap(strides[0], strides[1]);
  }
  if (conv.groups > 1) {
    shape.insert(shape.begin(), conv.groups);
    strides.insert(strides.begin(), group_stride);
  }
  return {shape, f32, strides};
}

Choice choose_conv(const Group& group, const dnnl::primitive_attr& attributes, bool with_bias) {
  const Node& node = *group.anchor();
  const auto& conv = node.as<Conv>();
  const Node& x = group.graph.operand(node, 0);
  const Node& y = group.output(0);
  const bool channels_last = is_channels_last(x.shape, x.strides) && is_channels_last(y.shape, y.strides);
  const Description given = filter_description(conv, group.graph.operand(node, 1));
  const Description weights(sizes_of(given), f32, Tag::any);
  const Description bias = with_bias ? Description({y.shape[1]}, f32, Tag::x) : Description();
  Shape gaps = conv.window.dilation;
  Shape after = conv.window.after;
  for (size_t i = 0; i < gaps.size(); ++i) {
    --gaps[i];
    after[i] -= conv.output_padding[i];
  }
  const auto as = [&]<class Primitive>(dnnl::algorithm algorithm) {
    return describe<Primitive>(engine(), attributes, dnnl::prop_kind::forward_inference, algorithm,
                               image_description(x, channels_last), weights, bias, image_description(y, channels_last),
                               conv.window.stride, gaps, conv.window.before, after);
  };
  return {conv.transposed ? as.operator()<dnnl::deconvolution_forward>(dnnl::algorithm::deconvolution_direct)
                          : as.operator()<dnnl::convolution_forward>(dnnl::algorithm::convolution_direct),
          given};
}

Choice choose_matmul(const Group& group, const dnnl::primitive_attr& attributes, bool with_bias, bool packable) {
  const Gemm gemm = *as_gemm(group);
  const auto matrices = [&](const MatrixLayout& layout, int64_t rows, int64_t columns) {
    if (gemm.batch == 1) return Description({rows, columns}, f32, Strides{layout.row_stride, layout.column_stride});
    const int64_t span = (layout.row_major() ? rows : columns) * layout.leading_dimension();
    const bool shared = layout.batch_stride == 0;
    return Description({shared ? 1 : gemm.batch, rows, columns}, f32,
                       Strides{shared ? span : layout.batch_stride, layout.row_stride, layout.column_stride});
  };
  const Description given = matrices(gemm.b, gemm.k, gemm.n);
  const Description weights = packable ? Description(sizes_of(given), f32, Tag::any) : given;
  const Description bias = with_bias ? matrices({gemm.n, 1, 0}, 1, gemm.n) : Description();
  return {describe<dnnl::matmul>(engine(), attributes, matrices(gemm.a, gemm.m, gemm.k), weights, bias,
                                 matrices(gemm.c, gemm.m, gemm.n)),
          given};
}

dnnl::primitive_attr attributes_for(const LinearEpilogue& epilogue) {
  dnnl::post_ops operations;
  if (epilogue.residual != no_node) operations.append_sum();
  if (epilogue.activation != nullptr) {
    // The library's ReLU is a maximum, which drops NaN. An ELU of height 0 keeps it, and adding 0 mends its -0.
    append_eltwise(operations, dnnl::algorithm::eltwise_elu, 0, 0);
    append_eltwise(operations, dnnl::algorithm::eltwise_linear, 1, 0);
  }
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(operations);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

void reorder(const Description& from_layout, const void* from, const Description& to_layout, void* to) {
  dnnl::memory source = wrap(from_layout, from);
  dnnl::memory target = wrap(to_layout, to);
  dnnl::reorder(source, target).execute(dnnl::stream(engine()), source, target);
}

class OneDnnKernel final : public Kernel {
 public:
  OneDnnKernel(const Group& group, const LinearEpilogue& epilogue)
      : source_input_(group.input_index(group.anchor()->operands[0])),
        weight_input_(group.input_index(group.anchor()->operands[1])),
        result_bytes_(byte_count(group.output(0).spec())) {
    const bool packable = group.has_packable_weights();
    const bool with_bias = epilogue.bias != no_node;
    const dnnl::primitive_attr attributes = attributes_for(epilogue);
    const auto [chosen, given] = group.anchored_by<Conv>() ? choose_conv(group, attributes, with_bias)
                                                           : choose_matmul(group, attributes, with_bias, packable);
    if (std::string_view(chosen.impl_info_str()).starts_with("ref")) fail("oneDNN has only its reference loops for it");
    primitive_ = dnnl::primitive(chosen);
    source_ = chosen.src_desc(0);
    weights_ = chosen.weights_desc(0);
    bias_ = chosen.weights_desc(1);
    result_ = chosen.dst_desc(0);
    scratchpad_ = chosen.scratchpad_desc();
    host_bytes = (128 << 10) + (group.anchored_by<Conv>() ? 600 * group.output(0).shape.back() : 0);  // as 2.6 takes
    workspace_bytes = round_up(scratchpad_.get_size(), 64);

    if (with_bias) bias_input_ = group.input_index(epilogue.bias);
    if (epilogue.residual != no_node) {
      residual_input_ = group.input_index(epilogue.residual);
      if (group.graph.use_counts()[epilogue.residual] == 1) overwritable = {*residual_input_};
    }
    if (weights_ == given) return;
    if (packable) {
      packings.push_back({weight_input_, "onednn/" + layout_name(given) + layout_name(weights_), weights_.get_size(),
                          [from_layout = given, to_layout = weights_](auto from, void* to, StreamImpl&) {
                            guarded([&] { reorder(from_layout, from[0], to_layout, to); });
                          }});
    } else {
      unpacked_weights_ = given;
      weight_offset_ = static_cast<int64_t>(workspace_bytes);
      workspace_bytes += weights_.get_size();
    }
  }

  void launch(const Launch& launch) const override {
    guarded([&] {
      const void* weights = launch.inputs[weight_input_];
      if (unpacked_weights_) {
        reorder(*unpacked_weights_, weights, weights_, advance(launch.workspace, weight_offset_));
        weights = advance(launch.workspace, weight_offset_);
      }
      // The library adds to what its output holds.
      if (residual_input_ && launch.inputs[*residual_input_] != launch.outputs[0])
        parallel_copy(launch.outputs[0], launch.inputs[*residual_input_], result_bytes_);
      std::unordered_map<int, dnnl::memory> arguments{{DNNL_ARG_SRC, wrap(source_, launch.inputs[source_input_])},
                                                      {DNNL_ARG_WEIGHTS, wrap(weights_, weights)},
                                                      {DNNL_ARG_DST, wrap(result_, launch.outputs[0])},
                                                      {DNNL_ARG_SCRATCHPAD, wrap(scratchpad_, launch.workspace)}};
      if (bias_input_) arguments.emplace(DNNL_ARG_BIAS, wrap(bias_, launch.inputs[*bias_input_]));
      primitive_.execute(dnnl::stream(engine()), arguments);
    });
  }

 private:
  size_t source_input_;
  size_t weight_input_;
  std::optional<size_t> bias_input_;
  std::optional<size_t> residual_input_;
  size_t result_bytes_;
  dnnl::primitive primitive_;
  Description source_;
  Description weights_;
  Description bias_;
  Description result_;
  Description scratchpad_;
  /// Of weights that are no constant, and so are packed into the workspace at each launch.
  std::optional<Description> unpacked_weights_;
  int64_t weight_offset_ = 0;
};

/// The library's other activations are approximations of its own, and several lose NaN.
std::optional<LinearEpilogue> post_operations(const Group& group) {
  const bool all_f32 =
      std::ranges::all_of(group.graph.nodes, [](const Node& node) { return node.dtype == DType::f32; });
  return all_f32 ? linear_epilogue(group) : std::nullopt;
}

std::unique_ptr<Kernel> build_fused(const Group& group) {
  const std::optional<LinearEpilogue> epilogue = post_operations(group);
  if (!epilogue) fail("oneDNN fuses only a bias, a residual and a ReLU");
  return guarded([&] { return std::make_unique<OneDnnKernel>(group, *epilogue); });
}

std::unique_ptr<Kernel> build_anchor(const Group& group) {
  return guarded([&] { return std::make_unique<OneDnnKernel>(group, LinearEpilogue{}); });
}

Fit conv_fit(const Group& group) {
  const Node& node = *group.anchor();
  const Node& filter = group.graph.operand(node, 1);
  for (const Node* image : {&group.graph.operand(node, 0), &group.output(0)}) {
    if (!is_channels_last(image->shape, image->strides) && !is_row_major(image->shape, image->strides))
      return Fit::declined("an image is neither row-major nor channels last");
  }
  // Its AVX-512 kernels keep tables that grow with a row's width, and each new length of a sound needs its own.
  constexpr int64_t widest_row = 2048;
  if (group.output(0).shape.back() > widest_row) return Fit::declined("its kernel for rows this long takes megabytes");
  if (!is_dense(filter.shape, filter.strides)) return Fit::declined("the weight is not dense");
  const auto& conv = node.as<Conv>();
  for (size_t i = 0; i < conv.window.stride.size(); ++i) {
    const int64_t span = (filter.shape[i + 2] - 1) * conv.window.dilation[i] + 1;
    if (std::max(conv.window.before[i], conv.window.after[i]) >= span ||
        conv.output_padding[i] > conv.window.after[i]) {
      return Fit::declined("some results lie wholly in the padding");
    }
  }
  return {};
}

Fit matmul_fit(const Group& group) {
  const std::optional<Gemm> gemm = as_gemm(group);
  if (!gemm || !is_row_major(group.output(0).shape, group.output(0).strides))
    return Fit::declined("an operand is no strided batch of matrices, or the result is not row-major");
  if (gemm->batch > 1 && gemm->a.batch_stride == 0 && gemm->b.batch_stride == 0)
    return Fit::declined("both operands repeat along the batch");
  return {};
}

class OneDnnProvider final : public Provider {
 public:
  std::string_view name() const override { return "onednn"; }
  std::string version() const override {
    const dnnl::version_t& version = *dnnl::version();
    return cat(version.major, '.', version.minor, '.', version.patch);
  }
  bool is_library() const override { return true; }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    const Node* anchor = group.anchor();
    if (anchor == nullptr || anchor->role() != Role::contraction) return Fit::declined();
    if (anchor->dtype != DType::f32) return Fit::declined(cat("takes f32, not ", anchor->dtype));
    for (const Node* node : {anchor, &group.graph.operand(*anchor, 0), &group.graph.operand(*anchor, 1)}) {
      if (node->size() >= int64_t{1} << 29) return Fit::declined("its kernels count bytes in 32 bits");
    }
    return anchor->is<Conv>() ? conv_fit(group) : matmul_fit(group);
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& /*device*/, Tune /*effort*/) const override {
    const std::optional<LinearEpilogue> epilogue = post_operations(group);
    if (!epilogue) return {"two_pass"};
    if (epilogue->activation != nullptr) return {"fused", "two_pass"};
    return {"fused"};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& /*device*/,
                                const std::string& candidate) const override {
    if (candidate == "fused") return build_fused(group);
    if (candidate == "two_pass") return with_separate_epilogue(group, build_anchor);
    fail("oneDNN has no candidate ", candidate);
  }
};

}  // namespace

const Provider& onednn_provider() { return immortal<OneDnnProvider>(); }

}  // namespace rabbet::detail::cpu
