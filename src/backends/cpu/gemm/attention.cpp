// A decoder's attention, one query at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/loops/loops.h"
#include "graph/evaluator.h"
#include "graph/scalar_math.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t most_queries = 4;
/// 16-bit keys are converted, and values are summed, so many at a time.
constexpr int64_t block_keys = 64;

class FewQueries final : public Kernel {
 public:
  explicit FewQueries(const Group& group)
      : op_(group.anchor()->as<Attention>()),
        shape_(group.anchor()->shape),
        keys_(group.graph.operand(*group.anchor(), 1).shape.end()[-2]),
        key_size_(group.graph.operand(*group.anchor(), 1).shape.back()),
        result_strides_(group.output(0).strides),
        store_(DType::f32, group.output(0).dtype),
        workers_(2.0 * static_cast<double>(element_count(shape_)) * static_cast<double>(keys_)) {
    const Node& node = *group.anchor();
    for (const NodeId id : node.operands) {
      const Node& operand = group.graph[id];
      operands_.push_back({group.input_index(id), broadcast_strides(operand.shape, operand.strides, shape_.size()),
                           Transfer(operand.dtype, DType::f32)});
    }
    const int64_t widest = std::max(key_size_, shape_.back());
    workspace_bytes = workers_.reserve((2 * keys_ + (block_keys + 2) * widest) * int64_t{sizeof(float)});
  }

  void launch(const Launch& launch) const override {
    const int64_t count = op_.has_count ? *static_cast<const int64_t*>(launch.inputs[operands_.back().input]) : keys_;
    workers_.run(launch, element_count(shape_) / shape_.back(), [&](int64_t query, void* scratch) {
      attend(launch, Evaluator::index_at(query * shape_.back(), shape_), count, static_cast<float*>(scratch));
    });
  }

 private:
  struct Operand {
    size_t input;
    Strides strides;
    Transfer to_f32;
  };

  const void* address(const Launch& launch, size_t i, const Evaluator::Index& index) const {
    const Operand& operand = operands_[i];
    return advance(launch.inputs[operand.input],
                   Evaluator::offset_of(index, operand.strides) * operand.to_f32.from_bytes());
  }

  KeyRows rows_of(const Launch& launch, size_t i, Evaluator::Index index, int64_t first, int64_t count,
                  float* buffer) const {
    const Operand& operand = operands_[i];
    index[shape_.size() - 2] = first;
    const void* rows = address(launch, i, index);
    const int64_t pitch = operand.strides.end()[-2];
    const int64_t size = i == 1 ? key_size_ : shape_.back();
    count = std::min(count - first, block_keys);
    if (operand.to_f32.from_bytes() == sizeof(float)) return {static_cast<const float*>(rows), pitch, count, size};
    operand.to_f32(buffer, {size, 1}, rows, {pitch, 1}, count, size);
    return {buffer, size, count, size};
  }

  /// Turns the products into weights, and returns their sum.
  float weigh(float* scores, const float* bias, int64_t count) const {
    const auto scale = static_cast<float>(op_.scale);
    float largest = -std::numeric_limits<float>::infinity();
    for (int64_t key = 0; key < count; ++key) {
      const float addend = bias != nullptr ? bias[key] : 0;
      scores[key] = op_.bias_fills && addend <= math::hiding_bias ? addend : scores[key] * scale + addend;
      largest = std::max(largest, scores[key]);
    }
    for (float& score : std::span(scores, count)) score -= largest;
    exponential_(scores, nullptr, nullptr, scores, count);
    return static_cast<float>(std::reduce(scores, scores + count, 0.0));
  }

  void attend(const Launch& launch, const Evaluator::Index& index, int64_t count, float* scores) const {
    float* const bias_buffer = scores + keys_;
    float* const query_buffer = bias_buffer + keys_;
    float* const sums = query_buffer + key_size_;
    float* const buffer = sums + shape_.back();
    const auto dense = [&](size_t i, int64_t size, float* to) {
      return static_cast<const float*>(
          operands_[i].to_f32.dense(address(launch, i, index), operands_[i].strides.back(), size, to));
    };
    const float* query = dense(0, key_size_, query_buffer);
    for (int64_t first = 0; first < count; first += block_keys)
      kernels_.score_keys(query, rows_of(launch, 1, index, first, count, buffer), scores + first);
    const float total = weigh(scores, op_.has_bias(operands_.size()) ? dense(3, count, bias_buffer) : nullptr, count);
    std::fill_n(sums, shape_.back(), 0.0F);
    for (int64_t first = 0; first < count; first += block_keys)
      kernels_.add_values(scores + first, rows_of(launch, 2, index, first, count, buffer), sums);
    for (float& sum : std::span(sums, shape_.back())) sum = op_.zero_for_nan && std::isnan(total) ? 0 : sum / total;
    store_(advance(launch.outputs[0], Evaluator::offset_of(index, result_strides_) * store_.to_bytes()),
           {0, result_strides_.back()}, sums, {0, 1}, 1, shape_.back());
  }

  Attention op_;
  Shape shape_;
  int64_t keys_;
  int64_t key_size_;
  Strides result_strides_;
  Transfer store_;
  Workers workers_;
  std::vector<Operand> operands_;
  const MicroKernels& kernels_ = micro_kernels();
  Loop exponential_ = elementwise_loop(Fn::exp, DType::f32);
};

}  // namespace

bool suits_attention(std::span<const TensorSpec> operands) {
  return operands[0].shape.end()[-2] <= most_queries &&
         std::ranges::all_of(operands.first(3), [](const TensorSpec& one) {
           return compute_type(one.dtype) == DType::f32 && one.shape.back() % 8 == 0;
         });
}

std::unique_ptr<Kernel> make_attention(const Group& group) { return std::make_unique<FewQueries>(group); }

}  // namespace rabbet::detail::cpu
