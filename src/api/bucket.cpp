#include "api/bucket.h"

#include <algorithm>

#include "api/cache.h"
#include "api/dispatch.h"
#include "core/boxes.h"
#include "core/joined_capture.h"

namespace rabbet::detail {
namespace {

/// A smaller tensor is copied, so that the CUDA graph depends on no address of it.
constexpr size_t most_staged_bytes = 64 << 10;

/// Whether the front of a row-major value is dense.
bool is_a_prefix(const Sizes& shape) {
  const auto first = std::ranges::find_if(shape, [](const Size& size) { return !size.is(1); });
  return first == shape.end() || !any_varies({first + 1, shape.end()});
}

Strides strides_like(const ValueLayout& padded, const Shape& shape) {
  return is_row_major(padded.spec.shape, padded.strides) ? row_major_strides(shape) : channels_last_strides(shape);
}

}  // namespace

std::uint8_t& tail_byte() {
  thread_local std::uint8_t byte = 0;
  return byte;
}

Bucket::Bucket(std::shared_ptr<const RangedTrace> trace, RangedTrace::Lengths capacity)
    : trace_(std::move(trace)), capacity_(std::move(capacity)), values_(trace_->symbols().evaluate(capacity_).value()) {
  PaddedGraph padded = pad_to_capacity(*trace_->graph(), trace_->caches(), values_);
  graph_ = std::move(padded.graph);
  lengths_ = std::move(padded.lengths);
  const std::vector<int> uses = graph_.use_counts();
  const size_t arguments = graph_.inputs.size() - lengths_.size();
  for (size_t i = 0; i < graph_.inputs.size(); ++i) {
    const Node& input = graph_[graph_.inputs[i]];
    inputs_.push_back({input.spec(), input.strides});
    is_read_.push_back(uses[graph_.inputs[i]] > 0);
    const bool is_copied =
        i >= arguments || any_varies(trace_->argument_shape(i)) || byte_count(input.spec()) <= most_staged_bytes;
    passing_.push_back(!is_read_.back() ? Passing::fresh : is_copied ? Passing::staged : Passing::steady);
  }
  for (size_t i = 0; i < graph_.outputs.size(); ++i)
    passing_.push_back(is_a_prefix(trace_->result_shape(i)) ? Passing::fresh : Passing::staged);
  for (const CacheLink& cache : trace_->caches())
    passing_[cache.argument] = passing_[inputs_.size() + cache.result] = Passing::steady;
}

bool Bucket::holds(const Symbols::Numbers& values) const {
  return trace_->fits(values, values_) && std::ranges::all_of(lengths_, [&](const Size& length) {
           return std::abs(length.at(values)) <= std::abs(length.at(values_));
         });
}

/// All its device memory is allocated before anything is launched.
class Bucket::Call {
 public:
  /// Without `may_append`, the arguments' caches stay as they are.
  Call(const Bucket& bucket, const Plan& plan, const std::vector<Tensor>& arguments, bool may_append)
      : bucket_(bucket),
        plan_(plan),
        stream_(plan.device().current_stream()),
        values_(bucket.trace_->match(arguments).value().values),
        addresses_(bucket.passing_.size()),
        results_(plan.results().size()) {
    // A replay would append to a cache again, or skip the test of an assumption.
    const bool can_be_replayed = may_append && bucket.trace_->caches().empty() && !bucket.trace_->has_assumption();
    can_be_replayed ? check_may_launch(stream_) : stream_.check_not_captured();
    rooms_.reserve(bucket.trace_->caches().size());
    for (const CacheLink& cache : bucket.trace_->caches()) pass_cache(cache, arguments[cache.argument], may_append);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (bucket.is_read_[i] && addresses_[i] == nullptr) pass_argument(i, arguments[i]);
    }
    for (size_t i = 0; i < results_.size(); ++i) {
      if (addresses_[bucket.inputs_.size() + i] == nullptr) pass_result(i);
    }
  }

  std::vector<Tensor> run() && {
    const Plan::Staging copies = staging();
    plan_.run(addresses_, stream_, &copies);
    // Only now, since the device need not wait for this.
    auto room = rooms_.begin();
    for (const CacheLink& cache : bucket_.trace_->caches())
      results_[cache.result] = front_of(std::move(*room++), result_spec(cache.result));
    return std::move(results_);
  }

  Explanation profile() {
    const Plan::Staging copies = staging();
    return plan_.profile(addresses_, stream_, &copies);
  }

 private:
  /// A tensor's elements, wherever they lie.
  struct Source {
    BufferPtr buffer;
    std::byte* first;
    Strides strides;
  };
  struct Staged {
    size_t index;
    const Shape* shape;
    Source source;
  };

  Source source_of(const Tensor& tensor) {
    const std::shared_ptr<Room> room = room_of(tensor);
    Source source = room ? Source{room->buffer, room->buffer->data(), row_major_strides(room->capacity)}
                         : Source{impl_of(tensor).buffer, impl_of(tensor).data, impl_of(tensor).strides};
    source.buffer->read_on(stream_);
    held_.push_back(source.buffer);
    return source;
  }

  TensorSpec result_spec(size_t i) const {
    TensorSpec spec{{}, plan_.results()[i].spec.dtype};
    spec.shape.reserve(plan_.results()[i].strides.size());
    for (const Size& size : bucket_.trace_->result_shape(i)) spec.shape.push_back(size.at(values_));
    return spec;
  }

  void pass_cache(const CacheLink& cache, const Tensor& past, bool may_append) {
    const auto& [padded, strides] = bucket_.inputs_[cache.argument];
    const Shape& shape = header_of(past).shape;
    const int64_t rows = bucket_.trace_->result_shape(cache.result)[cache.axis].at(values_);
    std::shared_ptr<Room> room = room_of(past);
    if (may_append && room && room->capacity == padded.shape && room->axis == cache.axis &&
        room->claim(shape[cache.axis], rows)) {
      room->buffer->write_on(stream_);
    } else {
      room = std::make_shared<Room>(plan_.device().allocate(byte_count(padded)), padded.shape, cache.axis, rows);
      const Source source = source_of(past);
      const Boxes::Place to{room->buffer->data(), strides};
      copies_in_.copy(to, {source.first, source.strides}, shape, size_of(padded.dtype));
      if (tail_byte() != 0) copies_in_.fill_tail(to, shape, padded.shape, size_of(padded.dtype), tail_byte());
    }
    addresses_[cache.argument] = addresses_[bucket_.inputs_.size() + cache.result] = room->buffer->data();
    rooms_.push_back(std::move(room));
  }

  void pass_argument(size_t i, const Tensor& argument) {
    const TensorImpl& given = header_of(argument);
    if (plan_.passing(i) == Passing::staged) return staged_.push_back({i, &given.shape, source_of(argument)});
    const Strides& strides = bucket_.inputs_[i].strides;
    const bool is_ready = same_layout(given.shape, given.strides, strides) && given.alignment() == vector_bytes;
    const TensorImpl ready = impl_of(is_ready ? argument : copy_with_strides(argument, strides));
    ready.buffer->read_on(stream_);
    held_.push_back(ready.buffer);
    addresses_[i] = ready.data;
  }

  void pass_result(size_t i) {
    const ValueLayout& padded = plan_.results()[i];
    const TensorSpec spec = result_spec(i);
    const Strides strides = strides_like(padded, spec.shape);
    const size_t address = bucket_.inputs_.size() + i;
    if (plan_.passing(address) == Passing::fresh) {
      results_[i] = allocate_tensor(padded.spec, padded.strides, plan_.device());
      TensorImpl& whole = impl_of(results_[i]);
      addresses_[address] = whole.data;
      if (same_layout(spec.shape, strides, padded.strides)) {
        std::tie(whole.shape, whole.strides) = std::tie(spec.shape, strides);
        return;
      }
      held_.push_back(whole.buffer);
    }
    results_[i] = allocate_tensor(spec, strides, plan_.device());
    cropped_.push_back(i);
  }

  Plan::Staging staging() {
    return {[this](std::byte* block) { copy_in(block); }, [this](std::byte* block) { copy_out(block); }};
  }

  void copy_in(std::byte* block) {
    for (const auto& [index, shape, source] : staged_) {
      const auto& [padded, strides] = bucket_.inputs_[index];
      const Boxes::Place to{block + plan_.staged_offset(index), strides};
      copies_in_.copy(to, {source.first, source.strides}, *shape, size_of(padded.dtype));
      // What was there might be subnormal, which slows a CPU down, or not finite, which some GPU kernels redo plainly.
      copies_in_.fill_tail(to, *shape, padded.shape, size_of(padded.dtype), tail_byte());
    }
    const size_t first = bucket_.inputs_.size() - bucket_.lengths_.size();
    for (size_t i = 0; i < bucket_.lengths_.size(); ++i) {
      if (bucket_.is_read_[first + i])
        copies_in_.store(block + plan_.staged_offset(first + i), bucket_.lengths_[i].at(values_));
    }
    copies_in_.run(stream_);
  }

  void copy_out(std::byte* block) {
    Boxes copies;
    for (const size_t i : cropped_) {
      const size_t address = bucket_.inputs_.size() + i;
      std::byte* const from =
          addresses_[address] != nullptr ? addresses_[address] : block + plan_.staged_offset(address);
      const TensorImpl& result = impl_of(results_[i]);
      copies.copy({result.data, result.strides}, {from, plan_.results()[i].strides}, result.shape,
                  size_of(result.dtype));
    }
    copies.run(stream_);
  }

  const Bucket& bucket_;
  const Plan& plan_;
  StreamImpl& stream_;
  Symbols::Numbers values_;
  std::vector<std::byte*> addresses_;
  std::vector<Tensor> results_;
  std::vector<std::shared_ptr<Room>> rooms_;  ///< By cache.
  std::vector<BufferPtr> held_;               ///< Until the launches are queued.
  std::vector<Staged> staged_;
  std::vector<size_t> cropped_;
  Boxes copies_in_;
};

std::optional<std::vector<Tensor>> Bucket::call(const Plan& plan, const std::vector<Tensor>& arguments) const {
  std::vector<Tensor> results = Call(*this, plan, arguments, true).run();
  if (!trace_->has_assumption()) return results;
  if (!results.back().item<bool>()) return std::nullopt;
  results.pop_back();
  return results;
}

Explanation Bucket::profile(const Plan& plan, const std::vector<Tensor>& arguments) const {
  return Call(*this, plan, arguments, false).profile();
}

}  // namespace rabbet::detail
