// The cells of one step of a recurrence whose products are GEMMs of their own.
#pragma once

#include "backends/cuda/codegen/device/recurrence_params.h"

/// `hidden` and `sums` are the GEMM's, and `states` lie like the initial ones. Step -1 only sets those up.
template <int Gates, int States, class T, class Cell>
RABBET_INLINE void recurrence_step(const RecurrenceParams<T, Compute<T>>& p, int step, T* hidden, const T* sums,
                                   Compute<T>* states, Cell cell) {
  const Index own = Index(blockIdx.x) * blockDim.x + threadIdx.x, run = own / p.size;
  if (run >= Index(p.directions) * p.batch) return;
  const int unit = own % p.size, row = run % p.batch, direction = run / p.batch;
  const auto offset = [&](int place) { return p.run(place, row, direction) * p.size + unit; };
  const int time = p.goes_backward(direction) ? p.steps - 1 - step : step;
  const bool advances = step >= 0 && time < p.length(row);

  Array<Compute<T>, States> next;
  UNROLL for (int i = 0; i < States; ++i) next[i] = (step < 0 ? p.states : states)[offset(i)];
  if (advances) {
    Array<Compute<T>, 2 * Gates + States> numbers;
    UNROLL for (int gate = 0; gate < Gates; ++gate) {
      numbers[gate] = to_compute(p.inputs[(p.run(time, row, direction) * Gates + gate) * p.size + unit]);
      numbers[Gates + gate] = to_compute(sums[(run * Gates + gate) * p.size + unit]);
    }
    UNROLL for (int i = 0; i < States; ++i) numbers[2 * Gates + i] = next[i];
    next = cell(numbers);
  }
  hidden[own] = to_storage<T>(next[0]);
  if (step >= 0) p.result[offset(States + time)] = to_storage<T>(advances ? next[0] : 0);
  UNROLL for (int i = 0; i < States; ++i) {
    if (step + 1 < p.steps) states[offset(i)] = next[i];
    if (step + 1 == p.steps) p.result[offset(i)] = to_storage<T>(next[i]);
  }
}
