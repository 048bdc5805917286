// The recurrence kernels against the reference, over seeded random shapes.
#include "api/recurrence.h"

#include <cmath>

#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test {
namespace {

using detail::cat;
using Numbers = std::span<const Tensor>;

/// It uses each gate, a comparison, a second state, and a third that stays.
std::vector<Tensor> mixed_cell(Numbers inputs, Numbers sums, Numbers states) {
  Tensor memory = states[1] * 0.5 + states[2];
  for (size_t gate = 1; gate < inputs.size(); ++gate) memory = memory * sigmoid(inputs[gate] + sums[gate]);
  return {tanh(inputs[0] + sums[0] + where(states[2] > 0, memory, -memory)), memory, states[2]};
}

void check_recurrence(const std::string& provider, DType dtype, int64_t size, Device device, TensorDice& dice) {
  const int64_t steps = dice.between(1, 6);
  const int64_t batch = dice.one_of({1, 2, 3, 9});
  const int64_t directions = dice.between(1, 2);
  const int64_t gates = size > 300 ? 1 : dice.one_of({1, 3, 4});
  const bool backward = dice.one_in(2);
  SCOPED_TRACE(cat(dtype, ' ', Shape{steps, batch, directions, gates, size}, backward ? " backward" : ""));
  std::vector<int64_t> lengths(batch);
  for (int64_t& length : lengths) length = dice.one_in(2) ? steps : dice.between(-1, steps + 1);
  const Tensor x = dice.normal({steps, batch, directions, gates, size}, dtype);
  const Tensor weights = dice.normal({directions, gates, size, size}, dtype, 1 / std::sqrt(static_cast<double>(size)));
  KernelCase item{
      .provider = provider,
      .body =
          [=](const Tensors& in) { return Tensors{detail::recur(mixed_cell, in[0], in[3], in[1], in[2], backward)}; },
      .arguments = {batch > 1 ? with_nan(x, dice) : x, dice.normal({3, batch, directions, size}, dtype),
                    from_host(lengths, {batch})}};
  (dice.one_in(3) ? item.arguments : item.constants).push_back(weights);
  check_kernels(item, device, dice);
}

class CudaOwnKernelsForRecurrences : public CudaTest {};

TEST_F(CudaOwnKernelsForRecurrences, ThePersistentKernelExchangesItsState) {
  TensorDice dice(51);
  const bool has_clusters = device.properties().compute_capability >= 90;
  for (int i = 0; i < shape_count(8); ++i) {
    const int64_t size = has_clusters ? dice.one_of({5, 16, 50, 72, 128, 200, 320}) : dice.one_of({5, 16, 50});
    check_recurrence("recurrence", dice.one_of({DType::f16, DType::bf16, DType::f32}), size, device, dice);
  }
}

TEST_F(CudaOwnKernelsForRecurrences, AnyOtherTakesTwoLaunchesAStep) {
  TensorDice dice(52);
  for (int i = 0; i < shape_count(3); ++i)
    check_recurrence("generated", dice.one_of({DType::f16, DType::f32, DType::f64}), dice.between(1, 20), device, dice);
}

class CudaRecurrence : public CudaTest {};

TEST_F(CudaRecurrence, ItsStepsMayBeCublasLts) {
  TensorDice dice(53);
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64})
    check_recurrence("cublaslt", dtype, dice.between(30, 100), device, dice);
}

TEST(CpuRecurrence, EqualsTheReference) {
  TensorDice dice(54);
  for (int i = 0; i < shape_count(24); ++i) {
    check_recurrence("cpu_gemm", dice.one_of({DType::f16, DType::f32, DType::f32, DType::f64}),
                     dice.one_of({1, 5, 16, 50, 128, 600}), Device::cpu(), dice);
  }
}

}  // namespace
}  // namespace rabbet::test
