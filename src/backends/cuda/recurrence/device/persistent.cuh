// A persistent recurrence: one cluster takes one direction of a few rows through all their steps.
//
// Each CTA has all gates of some units, whose weights stay in its registers and shared memory. A step is a product, a
// barrier, and the cells. Those send their new state to every CTA of the cluster with st.async, into the buffer that
// the step has not read. No CTA can be two steps ahead, since each step needs all of the last one.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/codegen/device/recurrence_params.h"
#include "backends/cuda/recurrence/device/sizes.h"

template <class T, int Gates, int States, int Size, int Units, int Rows, Access WeightAccess>
class PersistentRecurrence {
 public:
  RABBET_INLINE explicit PersistentRecurrence(const RecurrenceParams<T, f32>& params) : p_(params) {}

  template <class Cell>
  RABBET_INLINE void operator()(Cell cell) {
    load_weights();
    load_hidden();
    int steps = 0;
    UNROLL for (int row = 0; row < Rows; ++row) steps = max(steps, p_.length(first_row() + row));
    const auto time_of = [&](int step) { return p_.goes_backward(direction()) ? steps - 1 - step : step; };
    Array<Unit, turns> units;
    UNROLL for (int turn = 0; turn < turns; ++turn) {
      units[turn] = Unit(p_, turn);
      if (steps > 0) units[turn].fetch(p_, time_of(0));
    }
    if constexpr (ctas > 1) {
      if (threadIdx.x < 2) arrived(threadIdx.x).init(1);
      fence_mbarrier_init<true>();
    }

    NO_UNROLL for (int step = 0; step < steps; ++step) {
      if constexpr (ctas == 1) {
        __syncthreads();
      } else if (step > 0) {
        if (threadIdx.x == 0) arrived(step % 2).arrive_expect_tx(ctas * Rows * Units * sizeof(T));
        arrived(step % 2).template wait<true>((step - 1) / 2 % 2);
      }
      multiply(step % 2);
      __syncthreads();
      UNROLL for (int turn = 0; turn < turns; ++turn) {
        Unit& unit = units[turn];
        const int time = time_of(step);
        if (time < unit.length) unit.advance(cell);
        if (step + 1 < steps) publish(turn, (step + 1) % 2, to_storage<T>(unit.states[0]));
        unit.store(p_, States + time, time < unit.length ? unit.states[0] : 0);
        if (step + 1 < steps) unit.fetch(p_, time_of(step + 1));
      }
    }
    UNROLL for (int turn = 0; turn < turns; ++turn) {
      UNROLL for (int i = 0; i < States; ++i) units[turn].store(p_, i, units[turn].states[i]);
      for (int time = steps; time < p_.steps; ++time) units[turn].store(p_, States + time, 0);
    }
  }

 private:
  static constexpr RecurrenceTiling tiling{sizeof(T), Gates, Size, Units, Rows};
  static constexpr int ctas = tiling.ctas(), threads = tiling.threads();
  static constexpr int k_tiles = tiling.k_tiles(), held_tiles = tiling.held_tiles();
  static constexpr int row_size = tiling.row_bytes() / sizeof(T), sums_pitch = tiling.sums_pitch();
  static constexpr int sums_offset = tiling.sums_offset(), outbox_offset = tiling.outbox_offset();
  static constexpr int weights_offset = tiling.weights_offset();
  static constexpr int vector = 16 / sizeof(T);
  static constexpr int turns = (Rows * Units + threads - 1) / threads;  ///< The cells of a thread.

  using Words = Array<u32, 4>;

  RABBET_INLINE static int first_unit() { return blockIdx.x % ctas * Units; }
  RABBET_INLINE static int first_row() { return blockIdx.x / ctas * Rows; }
  RABBET_INLINE static int direction() { return blockIdx.y; }

  RABBET_INLINE static char* shared() {
    extern __shared__ uint4 words[];
    return reinterpret_cast<char*>(words);
  }
  RABBET_INLINE static Mbarrier arrived(int buffer) { return {u32(__cvta_generic_to_shared(shared() + 8 * buffer))}; }
  RABBET_INLINE static T* hidden(int buffer, int row) {
    return reinterpret_cast<T*>(shared() + 16) + (buffer * Rows + row) * row_size;
  }
  RABBET_INLINE static f32* sums(int row) { return reinterpret_cast<f32*>(shared() + sums_offset) + row * sums_pitch; }
  RABBET_INLINE static u32* stored_weights(int tile, int half) {
    return reinterpret_cast<u32*>(shared() + weights_offset) +
           4 * (((tile - held_tiles) * 2 + half) * threads + threadIdx.x);
  }

  /// One cell. Those beyond the batch or the size have no length, and stay zero.
  struct Unit {
    int row, place, length;
    bool is_real;
    Array<f32, States> states;
    Array<T, Gates> inputs;

    Unit() = default;
    RABBET_INLINE Unit(const RecurrenceParams<T, f32>& p, int turn)
        : row((turn * threads + threadIdx.x) / Units),
          place((turn * threads + threadIdx.x) % Units),
          states{},
          inputs{} {
      is_real = row < Rows && first_row() + row < p.batch && first_unit() + place < Size;
      length = is_real ? p.length(first_row() + row) : 0;
      UNROLL for (int i = 0; i < States; ++i) {
        if (is_real) states[i] = p.states[offset(p, i, 1)];
      }
    }

    RABBET_INLINE Index offset(const RecurrenceParams<T, f32>& p, int time, int parts) const {
      return p.run(time, first_row() + row, direction()) * (parts * Size) + first_unit() + place;
    }
    /// A step ahead, which hides the wait for them.
    RABBET_INLINE void fetch(const RecurrenceParams<T, f32>& p, int time) {
      UNROLL for (int gate = 0; gate < Gates; ++gate) {
        if (time < length) inputs[gate] = p.inputs[offset(p, time, Gates) + gate * Size];
      }
    }
    RABBET_INLINE void store(const RecurrenceParams<T, f32>& p, int time, f32 value) const {
      if (is_real) p.result[offset(p, time, 1)] = to_storage<T>(value);
    }

    template <class Cell>
    RABBET_INLINE void advance(Cell cell) {
      Array<f32, 2 * Gates + States> numbers;
      UNROLL for (int gate = 0; gate < Gates; ++gate) {
        numbers[gate] = to_compute(inputs[gate]);
        numbers[Gates + gate] = sums(row)[gate * Units + place];
      }
      UNROLL for (int i = 0; i < States; ++i) numbers[2 * Gates + i] = states[i];
      states = cell(numbers);
    }
  };

  /// A lane has 16 bytes of each K tile in two rows, 8 apart, with their words in the order that the MMA takes them.
  RABBET_INLINE void load_weights() {
    const auto row_part = [&](int tile, int half) {
      const int sum = 16 * warp_index() + 8 * half + lane_index() / 4;
      const int unit = first_unit() + sum % Units, k = (4 * tile + threadIdx.x % 4) * vector;
      const T* const from = p_.weights + (Index(direction() * Gates + sum / Units) * Size + unit) * Size + k;
      const int count = unit < Size ? min(Size - k, vector) : 0;
      if constexpr (WeightAccess == Access::vector)
        return count > 0 ? load_vector<4>(reinterpret_cast<const u32*>(from)) : Words{};
      return bits_as<Words>(load_elements<Access::strided, vector>(from, 1, count));
    };
    UNROLL for (int tile = 0; tile < k_tiles; ++tile) {
      const Words upper = row_part(tile, 0), lower = row_part(tile, 1);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Words words{upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
        if (tile < held_tiles) held_[2 * tile + half] = words;
        if (tile >= held_tiles) store_vector(stored_weights(tile, half), words);
      }
    }
  }

  RABBET_INLINE Words weights(int tile, int half) const {
    return tile < held_tiles ? held_[2 * tile + half] : load_vector<4>(stored_weights(tile, half));
  }

  /// What no cell writes must be zero in both buffers.
  RABBET_INLINE void load_hidden() const {
    for (int i = threadIdx.x; i < Rows * row_size; i += threads) {
      const int row = i / row_size, unit = i % row_size;
      const bool is_real = first_row() + row < p_.batch && unit < Size;
      hidden(0, row)[unit] =
          to_storage<T>(is_real ? p_.states[p_.run(0, first_row() + row, direction()) * Size + unit] : 0);
      if (unit >= ctas * Units) hidden(1, row)[unit] = T{};
    }
  }

  RABBET_INLINE static Words hidden_part(int buffer, int row, int tile) {
    return load_vector<4>(reinterpret_cast<const u32*>(hidden(buffer, row) + (4 * tile + threadIdx.x % 4) * vector));
  }

  RABBET_INLINE void multiply(int buffer) const {
    const int first_sum = 16 * warp_index() + lane_index() / 4;
    if constexpr (sizeof(T) == 2) {
      Array<Fragment, 4> chains{};
      UNROLL for (int tile = 0; tile < k_tiles; ++tile) {
        const Words state = hidden_part(buffer, lane_index() / 4 % Rows, tile);
        UNROLL for (int half = 0; half < 2; ++half)
            mma_m16n8k16<T>(chains[tile % 2 * 2 + half], weights(tile, half), state[2 * half], state[2 * half + 1]);
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        if (const int row = threadIdx.x % 4 * 2 + i % 2; row < Rows)
          sums(row)[first_sum + i / 2 * 8] = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
      }
    } else {
      Array<Array<f32, 4>, Rows> chains{};
      UNROLL for (int tile = 0; tile < k_tiles; ++tile) {
        const auto factors = bits_as<Array<f32, 8>>(Array<Words, 2>{weights(tile, 0), weights(tile, 1)});
        UNROLL for (int row = 0; row < Rows; ++row) {
          const auto state = bits_as<Array<f32, 4>>(hidden_part(buffer, row, tile));
          UNROLL for (int i = 0; i < 8; ++i) chains[row][i % 4] = fmaf(factors[i], state[i / 2], chains[row][i % 4]);
        }
      }
      UNROLL for (int i = 0; i < 2 * Rows; ++i) {
        const f32 total = warp_sum<4>(chains[i / 2][i % 2] + chains[i / 2][i % 2 + 2]);
        if (threadIdx.x % 4 == i % 4) sums(i / 2)[first_sum + i % 2 * 8] = total;
      }
    }
  }

  /// A warp gathers its cells' values into vectors, and sends each to every CTA.
  RABBET_INLINE static void publish(int turn, int buffer, T value) {
    const int cell = turn * threads + threadIdx.x;
    if constexpr (ctas == 1) {
      if (cell < Rows * Units) hidden(buffer, cell / Units)[cell % Units] = value;
    } else {
      constexpr int vectors = warp_size / vector;
      T* const outbox = reinterpret_cast<T*>(shared() + outbox_offset);
      if (cell < Rows * Units) outbox[cell] = value;
      __syncwarp();
      const int first = cell - lane_index() + lane_index() % vectors * vector;
      if (first >= Rows * Units) return;
      const Array<f32, 4> words = load_vector<4>(reinterpret_cast<const f32*>(outbox + first));
      const u32 to = __cvta_generic_to_shared(hidden(buffer, first / Units) + first_unit() + first % Units);
      UNROLL for (int round = 0; round * vector < ctas; ++round) {
        if (const int rank = round * vector + lane_index() / vectors; rank < ctas)
          st_async(mapa(rank, to), {mapa(rank, arrived(buffer).address)}, words);
      }
    }
  }

  const RecurrenceParams<T, f32>& p_;
  Array<Words, 2 * held_tiles> held_;
};
