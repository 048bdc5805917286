// The fetches of a backward pass. See fetch.cuh for what one is.
#pragma once

#include "backends/cuda/generated/device/fetch.cuh"

template <class T, class Position, int Rank, class Depth, class Height, class Width>
struct PoolPosition {
  using Result = Position;
  Operand<const T, Rank> planes;
  WindowAxis axes[3];

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(const Coords<Rank>& at) const {
    const T* plane = planes.address(at);
    Array<Compute<T>, N> largest;
    Array<T, N> outside;
    UNROLL for (int i = 0; i < N; ++i) outside[i] = to_storage<T>(largest[i] = lowest<Compute<T>>());
    Array<Result, N> best{};
    int tap = 0;
    bool entered = false;
    Depth::for_each_tap(axes[0], [&](int d) {
      Height::for_each_tap(axes[1], [&](int h) {
        Width::for_each_tap(axes[2], [&](int w) {
          const Index position[] = {axes[0].position(Depth::of(at), d), axes[1].position(Height::of(at), h),
                                    axes[2].position(Width::of(at), w)};
          bool inside = true;
          Index offset = 0;
          UNROLL for (int axis = 0; axis < 3; ++axis) {
            inside &= axes[axis].covers(position[axis]);
            offset += position[axis] * Index(axes[axis].image_step);
          }
          const auto cell = to_compute(inside ? load_vector<N>(plane + offset) : outside);
          const bool is_first = inside && !entered;  // wins even with -inf, which ties with the padding
          entered |= inside;
          UNROLL for (int i = 0; i < N; ++i) {
            if (is_first || (!is_nan(largest[i]) && !(cell[i] <= largest[i]))) largest[i] = cell[i], best[i] = tap;
          }
          ++tap;
        });
      });
    });
    return best;
  }
};

struct CoveringAxis {
  i64 windows = 1, before = 0, step = 0, position_step = 0;
};

/// The windows that may hold a pixel, along one spatial axis.
template <int Axis, int Taps, int Stride, int Dilation>
struct Covering {
  static constexpr int taps = Taps;

  /// `body` gets a window, the tap that it has the pixel at, and whether both exist.
  template <int Rank, class Body>
  RABBET_INLINE static void for_each_window(const Coords<Rank>& at, const CoveringAxis& along, Body body) {
    constexpr int count = (Taps - 1) * Dilation / Stride + 1;
    const Index pixel = Spatial<Axis, 0>::of(at) + Index(along.before);
    _Pragma("unroll 3") for (int i = 0; i < count; ++i) {
      const Index window = pixel / Stride - i;
      const int distance = pixel % Stride + i * Stride;
      body(window, distance / Dilation,
           is_below(window, Index(along.windows)) && distance % Dilation == 0 && distance / Dilation < Taps);
    }
  }
};

/// `Position` is void if every tap counts.
template <class T, class Position, int Rank, class Depth, class Height, class Width>
struct Unpool {
  using Result = Compute<T>;
  Operand<const T, Rank> planes;
  Operand<const Position, Rank> positions;
  CoveringAxis axes[3];

  template <int N>
  RABBET_INLINE Array<Result, N> fetch(const Coords<Rank>& at) const {
    Array<Result, N> sum{};
    Depth::for_each_window(at, axes[0], [&](Index z, int d, bool has_z) {
      Height::for_each_window(at, axes[1], [&](Index y, int h, bool has_y) {
        Width::for_each_window(at, axes[2], [&](Index x, int w, bool has_x) {
          const auto load = [&](const auto* plane, i64 CoveringAxis::* step) {
            const auto* from = plane + z * Index(axes[0].*step) + y * Index(axes[1].*step) + x * Index(axes[2].*step);
            return has_z && has_y && has_x ? load_vector<N>(from) : decltype(load_vector<N>(from)){};
          };
          const auto values = to_compute(load(planes.address(at), &CoveringAxis::step));
          if constexpr (is_same<Position, void>) {
            UNROLL for (int i = 0; i < N; ++i) sum[i] += values[i];
          } else {
            const auto taps = load(positions.address(at), &CoveringAxis::position_step);
            UNROLL for (int i = 0; i < N; ++i) {
              if (taps[i] == (d * Height::taps + h) * Width::taps + w) sum[i] += values[i];
            }
          }
        });
      });
    });
    return sum;
  }
};

/// Plain loops, for what no library takes. An axis's `taps` are the places of the convolution's result.
template <class T, int Rank, int Filter, int Channel, class Depth, class Height, class Width>
struct ConvWeightGradient {
  using Result = Compute<T>;
  Operand<const T, 2> image, gradient;  ///< Over the batch and the channels.
  i64 images, inputs_per_group;
  FastDivmod outputs_per_group;
  WindowAxis axes[3];

  template <int N>
  RABBET_INLINE Array<Result, 1> fetch(const Coords<Rank>& at) const {
    const Index channel = outputs_per_group.divide(at[Filter]) * Index(inputs_per_group) + at[Channel];
    const Index taps[] = {Depth::of(at), Height::of(at), Width::of(at)};
    Result total = 0;
    for (Index n = 0; n < Index(images); ++n) {
      Result sum = 0;  // of one image, so that no sum grows far past its terms
      Depth::for_each_tap(axes[0], [&](int d) {
        Height::for_each_tap(axes[1], [&](int h) {
          Width::for_each_tap(axes[2], [&](int w) {
            const T *x = image.address({n, channel}), *dy = gradient.address({n, at[Filter]});
            const int places[] = {d, h, w};
            bool inside = true;
            UNROLL for (int axis = 0; axis < 3; ++axis) {
              const Index position = axes[axis].position(places[axis], taps[axis]);
              inside &= axes[axis].covers(position);
              x += position * Index(axes[axis].image_step);
              dy += places[axis] * Index(axes[axis].filter_step);
            }
            if (inside) sum = multiply_add<Result>(to_compute(*x), to_compute(*dy), sum);
          });
        });
      });
      total += sum;
    }
    return {total};
  }
};
