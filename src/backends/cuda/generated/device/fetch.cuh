// Operations that find each element of their result by reading memory. `fetch<N>` gives N neighbours along the last
// axis; the host asks for more than one only if that axis passes straight through, dense and aligned.
// Axis numbers here are the kernel's, which follow the result's order in memory.
#pragma once

#include "backends/cuda/codegen/device/params.h"

struct Iota {
  using Result = i64;

  template <int N>
  RABBET_INLINE Array<i64, 1> fetch(const Coords<1>& at) const {
    return {at[0]};
  }
};

template <class T, class I, int Rank, int Axis>
struct Gather {
  using Result = Compute<T>;
  Operand<const T, Rank> data;
  Operand<const I, Rank> indices;
  i64 size;
  int* fault;

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(Coords<Rank> at) const {
    at[Axis] = checked_index(*indices.address(at), size, fault);
    return to_compute(load_vector<N>(data.address(at)));
  }
};

/// The same for a vector of indices, each of which finds one element.
template <class T, class I, int Rank, int Axis>
struct GatherEach : Gather<T, I, Rank, Axis> {
  template <int N>
  RABBET_INLINE Array<Compute<T>, N> fetch(Coords<Rank> at) const {
    const Array<I, N> given = load_vector<N>(this->indices.address(at));
    at[Axis] = 0;
    const T* first = this->data.address(at);
    const Index step = Axis == Rank - 1 ? 0 : this->data.stride(Rank - 1);
    Array<T, N> found;
    int fault = 0;  // a store between the loads would have each wait for the last
    UNROLL for (int e = 0; e < N; ++e) found[e] =
        first[e * step + checked_index(given[e], this->size, &fault) * this->data.stride(Axis)];
    if (fault != 0) *this->fault = 1;
    return to_compute(found);
  }
};

/// For `replace`.
struct second_op {
  template <class T>
  RABBET_INLINE static T apply(T, T b) {
    return b;
  }
};

/// Each element bisects the sorted indices for its own updates, and applies them in order.
template <class T, class I, int Rank, int Axis, class Combine>
struct Scatter {
  using Result = Compute<T>;
  Operand<const T, Rank> data;
  Operand<const I, Rank> indices;
  Operand<const T, Rank> updates;
  Operand<const i64, Rank> order;
  i64 size, count;
  int* fault;

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(const Coords<Rank>& at) const {
    const auto sorted = [&](Index rank) {
      Coords<Rank> place = at;
      place[Axis] = rank;
      place[Axis] = Index(*order.address(place));
      return place;
    };
    const auto target = [&](Index rank) { return i64(*indices.address(sorted(rank))); };
    if (at[Axis] == 0 && (u64(target(0)) >= size || u64(target(count - 1)) >= size)) *fault = 1;

    Index low = 0;
    for (Index high = count; low < high;) {
      const Index middle = low + (high - low) / 2;
      if (target(middle) < at[Axis])
        low = middle + 1;
      else
        high = middle;
    }
    Array<Result, N> result = to_compute(load_vector<N>(data.address(at)));
    for (; low < count && target(low) == at[Axis]; ++low) {
      const auto update = to_compute(load_vector<N>(updates.address(sorted(low))));
      UNROLL for (int i = 0; i < N; ++i) result[i] = Combine::apply(result[i], update[i]);
    }
    return result;
  }
};

template <class T, int Rank, int Axis, int Parts>
struct Concat {
  using Result = Compute<T>;
  const Operand<const T, Rank>* parts;  ///< Both stay among the kernel's parameters, which an index can reach.
  const i64* starts;

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(Coords<Rank> at) const {
    int part = 0;
    UNROLL for (int i = 1; i < Parts; ++i) part += at[Axis] >= Index(starts[i]);
    at[Axis] -= Index(starts[part]);
    return to_compute(load_vector<N>(parts[part].address(at)));
  }
};

enum class PadMode { constant, edge, reflect, wrap };

/// `Axes` has a bit for each padded axis.
template <class T, int Rank, int Axes, PadMode Mode>
struct Pad {
  using Result = Compute<T>;
  Operand<const T, Rank> data;
  i64 before[Rank], sizes[Rank];

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(Coords<Rank> at, Result fill) const {
    bool inside = true;
    UNROLL for (int axis = 0; axis < Rank; ++axis) {
      if ((Axes >> axis & 1) == 0) continue;
      const Index size = sizes[axis], position = at[axis] - Index(before[axis]);
      at[axis] = source(position, size);
      inside = inside && (Mode != PadMode::constant || is_below(position, size));
    }
    Array<Result, N> result;
    UNROLL for (int i = 0; i < N; ++i) result[i] = fill;
    if (inside) result = to_compute(load_vector<N>(data.address(at)));
    return result;
  }

 private:
  RABBET_INLINE static Index source(Index position, Index size) {
    if constexpr (Mode == PadMode::edge) return min(max(position, Index(0)), size - 1);
    if constexpr (Mode == PadMode::wrap) return floored_remainder(position, size);
    if constexpr (Mode == PadMode::reflect) {
      const Index period = max(2 * size - 2, Index(1)), phase = magnitude(position) % period;
      return phase < size ? phase : period - phase;
    }
    return position;
  }
};

/// A window along one spatial axis. Images with fewer than three have windows of 1 on axis -1.
struct WindowAxis {
  i64 taps = 1, image_size = 1, stride = 1, dilation = 1, before = 0, after = 0, image_step = 0, filter_step = 0;

  RABBET_INLINE Index position(Index output, int tap) const {
    return output * Index(stride) + tap * Index(dilation) - Index(before);
  }
  RABBET_INLINE bool covers(Index position) const { return is_below(position, Index(image_size)); }
};

/// `Taps` is the window's size if that is small enough to unroll, else 0.
template <int Axis, int Taps>
struct Spatial {
  template <int Rank>
  RABBET_INLINE static Index of(const Coords<Rank>& at) {
    return Axis < 0 ? 0 : at[Axis < 0 ? 0 : Axis];
  }

  template <class Body>
  RABBET_INLINE static void for_each_tap(const WindowAxis& along, Body body) {
    if constexpr (Taps > 0) {
      UNROLL for (int tap = 0; tap < Taps; ++tap) body(tap);
    } else {
      for (int tap = 0; tap < int(along.taps); ++tap) body(tap);
    }
  }
};

enum class Pooling { max, average, padded_average };

template <class T, int Rank, Pooling Kind, class Depth, class Height, class Width>
struct Pool {
  using Result = Compute<T>;
  Operand<const T, Rank> planes;  ///< With no strides on the spatial axes.
  WindowAxis axes[3];

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(const Coords<Rank>& at) const {
    const T* plane = planes.address(at);
    const Result neutral = Kind == Pooling::max ? lowest<Result>() : Result(0);
    Array<Result, N> result;
    Array<T, N> outside;
    UNROLL for (int i = 0; i < N; ++i) result[i] = neutral, outside[i] = to_storage<T>(neutral);
    int cells = 0;
    Depth::for_each_tap(axes[0], [&](int d) {
      Height::for_each_tap(axes[1], [&](int h) {
        Width::for_each_tap(axes[2], [&](int w) {
          const Index position[] = {axes[0].position(Depth::of(at), d), axes[1].position(Height::of(at), h),
                                    axes[2].position(Width::of(at), w)};
          bool inside = true, inside_padding = true;
          Index offset = 0;
          UNROLL for (int axis = 0; axis < 3; ++axis) {
            inside &= axes[axis].covers(position[axis]);
            inside_padding &= position[axis] < Index(axes[axis].image_size + axes[axis].after);
            offset += position[axis] * Index(axes[axis].image_step);
          }
          cells += Kind == Pooling::padded_average ? inside_padding : inside;
          // A predicated load, not a branch: all of a small window's loads are then in flight at once.
          const Array<T, N> cell = inside ? load_vector<N>(plane + offset) : outside;
          UNROLL for (int i = 0; i < N; ++i) {
            result[i] = Kind == Pooling::max ? greater(result[i], to_compute(cell[i]))
                                             : Result(result[i] + to_compute(cell[i]));
          }
        });
      });
    });
    if constexpr (Kind != Pooling::max) {
      UNROLL for (int i = 0; i < N; ++i) result[i] /= cells;
    }
    return result;
  }
};

// The last two are plain loops, for the types and sizes that no library takes.

template <class T, class U, class Sum, int Rank>
struct MatMul {
  using Result = Sum;
  Operand<const T, Rank> a;  ///< These two have no strides along the sum.
  Operand<const U, Rank> b;
  i64 length, a_step, b_step;

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(const Coords<Rank>& at) const {
    const T* row = a.address(at);
    const U* columns = b.address(at);
    Array<Result, N> sum{};
    _Pragma("unroll 4") for (Index k = 0; k < Index(length); ++k) {
      const Result x = to_compute(row[k * Index(a_step)]);
      const auto y = to_compute(load_vector<N>(columns + k * Index(b_step)));
      UNROLL for (int i = 0; i < N; ++i) sum[i] = multiply_add<Result>(x, y[i], sum[i]);
    }
    return sum;
  }
};

template <class T, class U, class Sum, int Rank, int Channel, bool Transposed, class Depth, class Height, class Width>
struct Conv {
  using Result = Sum;
  Operand<const T, Rank> images;  ///< With a stride on the batch axis alone.
  const U* weight;
  i64 inputs_per_group, image_input_step, weight_input_step, weight_output_step, weight_group_step;
  FastDivmod outputs_per_group;
  WindowAxis axes[3];

  template <int N>
  RABBET_INLINE Array<Result, 1> fetch(const Coords<Rank>& at) const {
    const Index group = outputs_per_group.divide(at[Channel]);
    const Index output = at[Channel] - group * Index(outputs_per_group.value);
    const T* image = images.address(at) + group * Index(inputs_per_group * image_input_step);
    const U* filter = weight + group * Index(weight_group_step) + output * Index(weight_output_step);
    Result sum = 0;
    Depth::for_each_tap(axes[0], [&](int d) {
      Height::for_each_tap(axes[1], [&](int h) {
        Width::for_each_tap(axes[2], [&](int w) {
          Index pixel = 0, tap = 0;
          if (!step(axes[0], Depth::of(at), d, pixel, tap) || !step(axes[1], Height::of(at), h, pixel, tap) ||
              !step(axes[2], Width::of(at), w, pixel, tap))
            return;
          for (Index input = 0; input < Index(inputs_per_group); ++input) {
            sum = multiply_add<Result>(to_compute(image[pixel + input * Index(image_input_step)]),
                                       to_compute(filter[tap + input * Index(weight_input_step)]), sum);
          }
        });
      });
    });
    return {sum};
  }

 private:
  /// Moves both offsets along one axis. False if the tap meets no pixel there.
  RABBET_INLINE static bool step(const WindowAxis& along, Index output, int tap, Index& pixel_offset,
                                 Index& tap_offset) {
    Index position = along.position(output, tap);
    if constexpr (Transposed) {
      const Index spread = output - along.position(0, tap);
      position = spread % Index(along.stride) == 0 ? spread / Index(along.stride) : -1;
    }
    pixel_offset += position * Index(along.image_step);
    tap_offset += tap * Index(along.filter_step);
    return along.covers(position);
  }
};
