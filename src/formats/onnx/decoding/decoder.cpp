#include "formats/onnx/decoding/decoder.h"

#include <algorithm>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail {

using onnx::CachePort;

namespace {

/// A step's arguments: these, the caches, the cross caches, and the model's other inputs.
constexpr std::size_t ids_argument = 0;
constexpr std::size_t padding_argument = 1;
constexpr std::size_t first_cache_argument = 2;

/// A size that is neither the batch nor fixed is 0 too, since it counts no element.
Tensor empty_cache(const Port& port, const CachePort& cache, std::int64_t batch, Device device) {
  Shape shape;
  for (const Dimension& dim : port.dims.value_or(std::vector<Dimension>{}))
    shape.push_back(dim.size.value_or(shape.size() == cache.batch_axis ? batch : 0));
  return empty(shape, port.dtype, device);
}

}  // namespace

DecoderImpl::DecoderImpl(const Model& model, const ModelImpl& parsed, const CompileOptions& options,
                         const DecoderNames& names)
    : path(parsed.path),
      device(options.device),
      inputs(model.inputs()),
      ports(formats::within(path, [&] { return onnx::DecoderPorts(parsed.graph, names); })),
      position_limit(onnx::position_limit(parsed, ports)),
      sampling(options),
      pads_on_the_right_(std::ranges::count(model.nodes(), "com.microsoft.GroupQueryAttention", &ModelNode::type) > 0) {
  const Function whole = compile(model, options);
  for (const bool is_padded : {false, true}) {
    steps_.push_back(step_function(whole, options, false, is_padded));
    const bool starts_apart = ports.branch || !ports.cross_caches.empty();
    steps_.push_back(starts_apart ? step_function(whole, options, true, is_padded) : steps_.back());
  }
}

bool DecoderImpl::can_batch(std::int64_t most_padding) const {
  const bool is_free =
      std::ranges::all_of(ports.caches, [](const CachePort& cache) { return cache.batch_axis.has_value(); });
  const std::optional<std::vector<Dimension>>& dims = inputs[ports.ids].dims;
  if (!is_free && (!dims || dims->empty() || dims->front().size.value_or(1) == 1)) return false;
  return most_padding == 0 || (ports.mask && ports.positions && !pads_on_the_right_);
}

Function DecoderImpl::step_function(const Function& model, const CompileOptions& options, bool is_first,
                                    bool is_padded) const {
  const auto body = [this, model, is_first, is_padded](const std::vector<Tensor>& arguments) {
    return trace_step(model, arguments, is_first, is_padded);
  };
  LengthHints hints{{{ids_argument, 1}}};
  for (std::size_t i = 0; i < ports.caches.size(); ++i)
    hints.axes.push_back({first_cache_argument + i, ports.caches[i].axis, true});
  const auto in_segments = [body](SegmentedCall& /*call*/, const std::vector<Tensor>& arguments) {
    return body(arguments);
  };
  return Function(SegmentedBody{body, in_segments, std::move(hints)}, options);
}

std::vector<Tensor> DecoderImpl::trace_step(const Function& model, const std::vector<Tensor>& arguments, bool is_first,
                                            bool is_padded) const {
  std::vector<Tensor> given(inputs.size());
  auto next = arguments.begin() + first_cache_argument;
  for (const auto* caches : {&ports.caches, &ports.cross_caches}) {
    for (const CachePort& cache : *caches) given[cache.input] = *next++;
  }
  for (const std::size_t other : ports.others) given[other] = *next++;

  const Tensor& ids = arguments[ids_argument];
  const Tensor& padding = arguments[padding_argument];
  const Size held = followed_dim(arguments[first_cache_argument], static_cast<std::int64_t>(ports.caches[0].axis));
  const Size total = held + followed_dim(ids, 1);
  const Tensor places = count_to(followed_dim(ids, 1)) + tensor_of({held});
  const auto give = [&](std::optional<std::size_t> port, const Tensor& value, const Sizes& shape) {
    if (port) given[*port] = expand_to(cast(value, inputs[*port].dtype).to(ids.device()), shape);
  };
  give(ports.ids, ids, followed_shape(ids));
  give(ports.mask, is_padded ? count_to(total) >= padding : tensor_of({1}), {followed_dim(ids, 0), total});
  give(ports.positions, is_padded ? maximum(places - padding, 0) : places, followed_shape(ids));
  give(ports.cache_positions, places, followed_shape(places));
  if (ports.branch)
    given[*ports.branch] =
        from_host({!is_first}, Shape(inputs[*ports.branch].dims.value_or(std::vector<Dimension>(1)).size(), 1));

  const std::vector<Tensor> outputs = model.run(given);
  const Tensor& logits = outputs[ports.logits];
  if ((logits.rank() != 2 && logits.rank() != 3) || !is_floating(logits.dtype()))
    formats::fail("{}: its logits should be floats [batch, length, vocabulary], but are {}", path,
                  to_string(logits.spec()));
  std::vector<Tensor> results{logits.rank() == 3 ? select(logits, 1, -1) : logits};
  for (const CachePort& cache : ports.caches) results.push_back(outputs[cache.output]);
  for (std::size_t i = 0; is_first && i < ports.cross_caches.size(); ++i)
    results.push_back(outputs[ports.cross_caches[i].output]);
  return results;
}

DecoderImpl::State DecoderImpl::start(const Tensor& ids, const Tensor& padding, std::vector<Tensor> others) const {
  State state{ids, padding, {}, {}, std::move(others)};
  for (const CachePort& cache : ports.caches)
    state.caches.push_back(empty_cache(inputs[cache.input], cache, ids.dim(0), ids.device()));
  for (const CachePort& cache : ports.cross_caches)
    state.cross_caches.push_back(empty_cache(inputs[cache.input], cache, ids.dim(0), ids.device()));
  return state;
}

Tensor DecoderImpl::step(State& state) const {
  const bool is_padded = state.padding.defined();
  std::vector<Tensor> arguments{state.ids, is_padded ? state.padding : empty({0}, DType::i64, state.ids.device())};
  for (const auto* tensors : {&state.caches, &state.cross_caches, &state.others})
    arguments.insert(arguments.end(), tensors->begin(), tensors->end());
  std::vector<Tensor> results = steps_[(is_padded ? 2 : 0) + (state.is_first ? 1 : 0)].run(arguments);
  auto next = results.begin() + 1;
  for (Tensor& cache : state.caches) cache = std::move(*next++);
  for (std::size_t i = 0; state.is_first && i < state.cross_caches.size(); ++i)
    state.cross_caches[i] = std::move(*next++);
  state.is_first = false;
  return results[0];
}

}  // namespace rabbet::detail
