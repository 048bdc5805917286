// Kernels in which a few threads share each row: all the elements that reduce to one result.
// Nothing here is atomic, and partial results are merged in a fixed order, so every run gives the same bits.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"
#include "backends/cuda/generated/device/sizes.h"

template <class Op, class T>
struct Fold {
  T value = neutral();

  RABBET_INLINE void add(T next, Index /*position*/) { value = Op::apply(value, next); }
  RABBET_INLINE void merge(const Fold& other) { add(other.value, 0); }
  RABBET_INLINE T result() const { return value; }

  RABBET_INLINE static T neutral() {
    if constexpr (is_same<Op, minimum_op>) return highest<T>();
    if constexpr (is_same<Op, maximum_op>) return lowest<T>();
    return T(is_same<Op, multiply_op> || is_same<Op, logical_and_op>);
  }
};

/// The first position of a NaN, or else of the value that `Better` prefers.
template <class Better, class T>
struct ArgFold {
  T value = is_same<Better, less_op> ? highest<T>() : lowest<T>();
  Index position = highest<Index>();

  RABBET_INLINE void add(T next, Index at) {
    const bool tie = next == value || (is_nan(next) && is_nan(value));
    if (tie ? at < position : is_nan(next) || Better::apply(next, value)) value = next, position = at;
  }
  RABBET_INLINE void merge(const ArgFold& other) { add(other.value, other.position); }
  RABBET_INLINE i64 result() const { return position; }
};

/// Room for any of those.
struct alignas(16) Partial {
  char bytes[partial_bytes];
};

/// Counted in chunks, each of which a thread loads at once.
template <int Kept, int Reduced>
struct Rows {
  i64 phase;        ///< A ReductionPhase.
  i64 thread_bits;  ///< A row has 2^thread_bits threads.
  i64 backward;     ///< Whether the first blocks take the last rows.
  IndexSpace<Kept> rows;
  IndexSpace<Reduced> row;
  i64 length;  ///< Of a row, in elements.
  i64 parts;
};

/// A gather that gives each row one whole row of a table.
template <class T, class I, int Kept>
struct Lookup {
  Operand<const T, Kept + 1> table;
  i64 stride;
  Operand<const I, Kept> indices;
  i64 size;
  int* fault;

  RABBET_INLINE Operand<const T, Kept + 1> row_for(const Coords<Kept>& at) const {
    Operand<const T, Kept + 1> row = table;
    row.data += checked_index(*indices.address(at), size, fault) * Index(stride);
    return row;
  }
};

/// A chunk's `VectorWidth` elements are neighbours in memory: within one row, or in as many rows if `AcrossRows`.
/// A `Resident` row is short enough for its threads to hold in registers, however many passes it takes.
/// A `Ragged` row may end inside a chunk. With `Columns`, it is the rows themselves that are walked backward.
template <int Kept, int Reduced, int VectorWidth, bool AcrossRows, bool Resident, bool Ragged, bool Columns>
class RowReducer {
 public:
  static constexpr int vector_width = VectorWidth;
  static constexpr int width = AcrossRows ? VectorWidth : 1;  ///< The rows that it reduces at once.
  static constexpr int depth = chunks_in_flight;
  template <class T>
  using Tensor = Operand<T, Kept + Reduced>;

  struct Chunk {
    int turn;
    Index index;
    int count;  ///< Of its elements that lie in the tensor.

    RABBET_INLINE Index position(int e) const { return AcrossRows ? index : index * VectorWidth + e; }
  };

  RABBET_INLINE explicit RowReducer(const Rows<Kept, Reduced>& rows) : rows_(rows), size_(1 << int(rows.thread_bits)) {
    // Neighbouring threads read neighbouring chunks: of one row, or of neighbouring rows.
    const int block_rows = blockDim.x >> int(rows.thread_bits);
    spacing_ = AcrossRows ? block_rows : 1;
    thread_ = AcrossRows ? threadIdx.x >> (__ffs(block_rows) - 1) : threadIdx.x & (size_ - 1);
    const Index block = rows.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    row_ = block * block_rows + (AcrossRows ? threadIdx.x & (block_rows - 1) : threadIdx.x >> int(rows.thread_bits));
    // Spare threads redo the last row and store nothing, so that every thread reaches every barrier.
    stores_ = row_ < Index(rows.rows.count);
    at_ = rows.rows.coords(stores_ ? row_ : Index(rows.rows.count) - 1);
    at_[Kept - 1] *= width;
  }

  RABBET_INLINE const Coords<Kept>& at() const { return at_; }
  RABBET_INLINE static int row_of(int e) { return AcrossRows ? e : 0; }
  RABBET_INLINE bool has_results() const { return rows_.phase != parts_of_rows; }

  template <class Body>
  RABBET_INLINE void for_each_chunk(Body body) const {
    if constexpr (Resident) {
      UNROLL for (int turn = 0; turn < depth; ++turn) body(chunk(turn, thread_ + turn * size_));
    } else if (rows_.phase != merging_parts) {
      const Index step = Index(gridDim.y) * size_,
                  whole_chunks = AcrossRows ? Index(rows_.length) : Index(rows_.length) / VectorWidth;
      Index index = Index(blockIdx.y) * size_ + thread_;
      for (; index + (depth - 1) * step < whole_chunks; index += depth * step) {
        UNROLL for (int i = 0; i < depth; ++i) body(Chunk{0, directed(index + i * step), VectorWidth});
      }
      if constexpr (AcrossRows) {
        // The last few are in flight together too. Those past the end read the last chunk again, and ignore it.
        if (index >= whole_chunks) return;
        UNROLL for (int i = 0; i < depth - 1; ++i, index += step) {
          body(Chunk{0, directed(min(index, whole_chunks - 1)), index < whole_chunks ? VectorWidth : 0});
        }
      } else {
        NO_UNROLL for (; index < Index(rows_.row.count); index += step) body(chunk(0, index));
      }
    }
  }

  template <Access How, class T>
  RABBET_INLINE Array<T, VectorWidth> load(const Tensor<const T>& from, const Chunk& chunk) const {
    return load_elements<How, VectorWidth>(address(from, chunk), from.stride(vector_axis),
                                           AcrossRows ? VectorWidth : chunk.count);
  }

  /// All of a resident thread's chunks, by turn.
  template <Access How, class T>
  RABBET_INLINE Array<Array<T, VectorWidth>, depth> hold(const Tensor<const T>& from) const {
    Array<Array<T, VectorWidth>, depth> held;
    for_each_chunk([&](const Chunk& chunk) { held[chunk.turn] = load<How>(from, chunk); });
    return held;
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Chunk& chunk, const Array<T, VectorWidth>& values) const {
    if (stores_) store_elements<How>(address(to, chunk), to.stride(vector_axis), chunk.count, values);
  }

  /// For tensors with one value a row.
  template <Access How, class T>
  RABBET_INLINE Array<T, width> load(const Tensor<const T>& from) const {
    return load_elements<How, width>(from.data + from.offset(at_), from.stride(Kept - 1), width);
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Array<T, width>& values) const {
    if (stores_ && thread_ == 0) store_elements<How>(to.data + to.offset(at_), to.stride(Kept - 1), width, values);
  }

  /// Leaves every thread with its rows' totals. `partials` carries them from one launch to the next.
  template <class Total>
  RABBET_INLINE void merge(Array<Total, width>& totals, Partial* partials) const {
    const auto partial = [&](int row, int part) -> Total& {
      return reinterpret_cast<Total&>(partials[(i64(row_) * width + row) * rows_.parts + part]);
    };
    if (!Resident && rows_.phase == merging_parts && stores_) {
      for (int part = thread_; part < int(rows_.parts); part += size_) {
        UNROLL for (int row = 0; row < width; ++row) totals[row].merge(partial(row, part));
      }
    }
    merge_threads(totals);
    if (!Resident && rows_.phase == parts_of_rows && stores_ && thread_ == 0) {
      UNROLL for (int row = 0; row < width; ++row) partial(row, blockIdx.y) = totals[row];
    }
  }

 private:
  static constexpr int vector_axis = AcrossRows ? Kept - 1 : Kept + Reduced - 1;

  RABBET_INLINE Index directed(Index index) const {
    return Columns && rows_.backward ? Index(rows_.length) - 1 - index : index;
  }

  RABBET_INLINE Chunk chunk(int turn, Index index) const {
    const int count = Ragged ? int(min(Index(rows_.length) - index * VectorWidth, Index(VectorWidth))) : VectorWidth;
    return {turn, index, index < Index(rows_.row.count) ? count : 0};
  }

  template <class T>
  RABBET_INLINE T* address(const Tensor<T>& tensor, const Chunk& chunk) const {
    Coords<Reduced> within = rows_.row.coords(chunk.index);
    within[Reduced - 1] *= VectorWidth / width;
    return tensor.data + tensor.offset(at_) + tensor.template offset<Kept>(within);
  }

  template <class Total>
  RABBET_INLINE void merge_threads(Array<Total, width>& totals) const {
    const int span = spacing_ * size_;
    for (int distance = spacing_; distance < min(span, warp_size); distance *= 2) {
      UNROLL for (Total& total : totals.elements) total.merge(shfl_xor(total, distance));
    }
    const int step = max(spacing_, warp_size);
    if (span <= step) return;
    extern __shared__ Partial scratch[];
    const auto of_thread = [&](int thread, int row) -> Total& {
      return reinterpret_cast<Total*>(scratch)[row * blockDim.x + thread];
    };
    __syncthreads();  // the last merge may still be reading
    UNROLL for (int row = 0; row < width; ++row) of_thread(threadIdx.x, row) = totals[row];
    __syncthreads();
    const int first = threadIdx.x & ~(span - step);
    UNROLL for (int row = 0; row < width; ++row) totals[row] = of_thread(first, row);
    for (int offset = step; offset < span; offset += step) {
      UNROLL for (int row = 0; row < width; ++row) totals[row].merge(of_thread(first + offset, row));
    }
  }

  const Rows<Kept, Reduced>& rows_;
  int size_, spacing_, thread_;
  Index row_;
  Coords<Kept> at_;
  bool stores_;
};
