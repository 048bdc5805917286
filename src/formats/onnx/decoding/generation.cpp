// The loop over tokens. On a GPU it stays one step ahead of its reader, so that the device never waits for the host.
#include <algorithm>
#include <deque>

#include "formats/onnx/decoding/decoder.h"
#include "formats/onnx/operators/common.h"

namespace rabbet {
namespace detail {
namespace {

using formats::fail;

/// Checked, and as i64[batch, length] on the CPU.
Tensor prompt_of(const Tensor& ids) {
  if (ids.rank() < 1 || ids.rank() > 2 || ids.size() == 0 || !is_integer(ids.dtype()))
    fail("the prompt should be integers [batch, length], with at least one token, but is {}", to_string(ids.spec()));
  return from_host(ids.to_vector<std::int64_t>(), {ids.size() / ids.dim(-1), ids.dim(-1)});
}

/// How many tokens of padding each row has.
std::vector<std::int64_t> padding_of(const Tensor& mask, const Tensor& prompt) {
  std::vector<std::int64_t> padding(prompt.dim(0));
  if (!mask.defined()) return padding;
  if (mask.rank() < 1 || mask.size() != prompt.size() || mask.dim(-1) != prompt.dim(1))
    fail("attention_mask is {}, but the prompt is {}", to_string(mask.shape()), to_string(prompt.shape()));
  const std::vector<double> flags = mask.to_vector<double>();
  for (std::int64_t row = 0; row < prompt.dim(0); ++row) {
    const auto own = std::span(flags).subspan(row * prompt.dim(1), prompt.dim(1));
    const auto first = std::ranges::find_if(own, [](double flag) { return flag != 0; });
    if (first == own.end() || std::any_of(first, own.end(), [](double flag) { return flag != 1; }))
      fail("row {} of attention_mask should be zeros and then ones: pad prompts on the left", row);
    padding[row] = first - own.begin();
  }
  return padding;
}

/// The padding may be any number, so the model gets 0 there.
Tensor with_known_tokens(const Tensor& prompt, const std::vector<std::int64_t>& padding) {
  std::vector<std::int64_t> tokens = prompt.to_vector<std::int64_t>();
  for (std::int64_t row = 0; row < prompt.dim(0); ++row)
    std::fill_n(tokens.begin() + row * prompt.dim(1), padding[row], 0);
  if (const std::int64_t least = std::ranges::min(tokens); least < 0) fail("the prompt holds the token id {}", least);
  return from_host(tokens, prompt.shape());
}

std::vector<Tensor> other_inputs(const DecoderImpl& decoder, std::map<std::string, Tensor> given, Device device) {
  std::vector<Tensor> others;
  for (const std::size_t i : decoder.ports.others) {
    const auto found = given.extract(decoder.inputs[i].name);
    if (found.empty()) fail("the model's input '{}' is missing", decoder.inputs[i].name);
    // A stream is read later, when the caller may have written to theirs.
    others.push_back(clone(found.mapped().to(device)));
  }
  if (!given.empty())
    fail("'{}' is no input that the model needs besides its tokens and its cache", given.begin()->first);
  return others;
}

}  // namespace

class Generation {
 public:
  Generation(std::shared_ptr<const DecoderImpl> decoder, const Tensor& ids, const GenerateOptions& options)
      : decoder_(std::move(decoder)),
        device_(decoder_->device.value_or(ids.device())),
        sampler_(decoder_->sampling, options, device_),
        stop_tokens_(options.stop_tokens),
        left_(options.max_new_tokens),
        downloads_{Stream(device_), Stream(device_)} {
    Tensor prompt = prompt_of(ids);
    const std::vector<std::int64_t> padding = padding_of(options.attention_mask, prompt);
    prompt = with_known_tokens(prompt, padding);
    check_lengths(prompt.dim(1) - std::ranges::min(padding));
    const std::vector<Tensor> others = other_inputs(*decoder_, options.inputs, device_);
    const std::int64_t batch = prompt.dim(0);
    ended_.resize(batch);
    if (batch == 1 || decoder_->can_batch(std::ranges::max(padding) - std::ranges::min(padding))) {
      add_rows(prompt, padding, others);
      return;
    }
    for (std::int64_t row = 0; row < batch; ++row) {
      std::vector<Tensor> own;
      for (const Tensor& other : others)
        own.push_back(other.rank() > 0 && other.dim(0) == batch ? clone(slice(other, 0, row, row + 1)) : other);
      add_rows(slice(prompt, 0, row, row + 1), {padding[row]}, own);
    }
  }

  std::int64_t batch() const { return std::ssize(ended_); }

  /// Empty after the last.
  std::vector<std::int64_t> next() {
    if (left_ == 0) return {};
    launch(1);
    try {
      if (device_.kind() != DeviceKind::cpu) launch(std::min<std::int64_t>(left_, 2));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): if that token is wanted, the next call tries again
    }
    std::vector<std::int64_t> tokens = read_pending();
    for (std::size_t row = 0; row < tokens.size(); ++row)
      ended_[row] = ended_[row] || std::ranges::count(stop_tokens_, tokens[row]) > 0;
    left_ = std::ranges::count(ended_, false) > 0 ? left_ - 1 : 0;
    if (left_ == 0) parts_.clear();
    return tokens;
  }

 private:
  /// Those that share their steps.
  struct Rows {
    DecoderImpl::State state;
    Tensor ended;
    std::deque<Tensor> pending;  ///< Tokens on their way to the host.
    std::uint64_t steps = 0;
  };

  void check_lengths(std::int64_t prompt) const {
    if (left_ < 0) fail("max_new_tokens is {}", left_);
    const std::int64_t limit = decoder_->position_limit.value_or(INT64_MAX);
    if (prompt > limit) fail("the prompt's {} tokens are past the model's {} positions", prompt, limit);
    if (left_ - 1 > limit - prompt) {
      fail("the prompt's {} tokens and max_new_tokens={} are past the model's {} positions, which leave room for {}",
           prompt, left_, limit, limit - prompt + 1);
    }
  }

  /// Padding that all of them have is dropped.
  void add_rows(const Tensor& prompt, std::vector<std::int64_t> padding, const std::vector<Tensor>& others) {
    const std::int64_t shared = std::ranges::min(padding);
    for (std::int64_t& count : padding) count -= shared;
    const Shape column{prompt.dim(0), 1};
    const Tensor ids = clone(slice(prompt, 1, shared, {})).to(device_);
    const Tensor counts = std::ranges::max(padding) > 0 ? from_host(padding, column, device_) : Tensor();
    parts_.push_back({decoder_->start(ids, counts, others), zeros(column, DType::boolean, device_)});
  }

  /// A step that fails leaves its rows as they were.
  void launch(std::int64_t depth) {
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      for (Rows& rows = parts_[part]; std::ssize(rows.pending) < depth; ++rows.steps) {
        DecoderImpl::State state = rows.state;
        const auto [tokens, padded, ended] =
            sampler_.choose(decoder_->step(state), rows.ended, rows.steps * parts_.size() + part);
        rows.pending.push_back(downloaded(padded, downloads_.at(rows.steps % 2)));
        state.ids = tokens;
        rows.state = std::move(state);
        rows.ended = ended;
      }
    }
  }

  std::vector<std::int64_t> read_pending() try {
    std::vector<std::int64_t> tokens;
    for (const Rows& rows : parts_)
      std::ranges::copy(rows.pending.front().to_vector<std::int64_t>(), std::back_inserter(tokens));
    for (Rows& rows : parts_) rows.pending.pop_front();
    return tokens;
  } catch (const Error&) {
    // A bad index must not be left on the stream, for the caller's next result to report.
    Stream::current(device_).synchronize();
    throw;
  }

  /// Steps take turns on the streams, since reading a tensor waits for all of its stream.
  Tensor downloaded(const Tensor& tokens, const Stream& stream) const {
    if (device_.kind() == DeviceKind::cpu) return tokens;
    Tensor pinned = empty_pinned(tokens.shape(), tokens.dtype());
    const StreamScope scope(stream);
    pinned.copy_from(tokens);
    return pinned;
  }

  std::shared_ptr<const DecoderImpl> decoder_;
  Device device_;
  onnx::Sampler sampler_;
  std::vector<std::int64_t> stop_tokens_;
  std::int64_t left_;
  std::array<Stream, 2> downloads_;
  std::vector<bool> ended_;
  std::vector<Rows> parts_;
};

}  // namespace detail

using detail::formats::within;

Decoder::Decoder(const Model& model, const CompileOptions& options, const DecoderNames& names)
    : impl_(within("generate",
                   [&] { return std::make_shared<detail::DecoderImpl>(model, *model.impl_, options, names); })) {}

TokenStream Decoder::generate_stream(const Tensor& ids, const GenerateOptions& options) const {
  return TokenStream(within("generate", [&] { return std::make_shared<detail::Generation>(impl_, ids, options); }));
}

Tensor Decoder::generate(const Tensor& ids, const GenerateOptions& options) const {
  TokenStream stream = generate_stream(ids, options);
  const std::int64_t batch = stream.impl_->batch();
  std::vector<std::int64_t> steps;
  while (const std::optional<Tensor> tokens = stream.next())
    std::ranges::copy(tokens->to_vector<std::int64_t>(), std::back_inserter(steps));
  return contiguous(transpose(from_host(steps, {std::ssize(steps) / batch, batch})));
}

std::optional<Tensor> TokenStream::next() {
  const std::vector<std::int64_t> tokens = within("generate", [&] { return impl_->next(); });
  return tokens.empty() ? std::nullopt : std::optional(detail::onnx::list_tensor(tokens));
}

}  // namespace rabbet
