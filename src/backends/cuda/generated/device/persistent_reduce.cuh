// A norm between tensor-core kernels is over in microseconds, so its waits for memory must overlap. Here a part
// of a warp takes one short row after another. It holds the gains and biases throughout, from before the
// previous kernel has ended, and loads the next row while it works on this one.
#pragma once

#include "backends/cuda/generated/device/reduce.cuh"

/// A RowReducer of `Size` threads with `Depth` chunks each. A row is `Full` if it has that many.
template <int Kept, int VectorWidth, int Size, int Depth, bool Full>
class PersistentRowReducer {
 public:
  static constexpr int vector_width = VectorWidth, width = 1;
  template <class T>
  using Tensor = Operand<T, Kept + 1>;

  struct Chunk {
    int turn;
    Index index;
    int count;

    RABBET_INLINE Index position(int e) const { return index * VectorWidth + e; }
  };

  RABBET_INLINE explicit PersistentRowReducer(const Rows<Kept, 1>& rows, Index turn = 0) : rows_(&rows), turn_(turn) {
    const Index count = rows.rows.count, row = first_row() + threadIdx.x / Size;
    // Spare threads redo the last row and store nothing, so that every lane reaches every shuffle.
    stores_ = row < count;
    at_ = rows.rows.coords(rows.backward ? max(count - 1 - row, Index(0)) : min(row, count - 1));
  }

  RABBET_INLINE PersistentRowReducer following() const { return PersistentRowReducer(*rows_, turn_ + 1); }
  /// The same for the whole block.
  RABBET_INLINE bool has_rows() const { return first_row() < Index(rows_->rows.count); }
  RABBET_INLINE const Coords<Kept>& at() const { return at_; }
  RABBET_INLINE static int row_of(int /*e*/) { return 0; }

  template <class Body>
  RABBET_INLINE void for_each_chunk(Body body) const {
    UNROLL for (int turn = 0; turn < Depth; ++turn) {
      const Index index = threadIdx.x % Size + turn * Size;
      body(Chunk{turn, index, Full || turn < Depth - 1 || index < Index(rows_->row.count) ? VectorWidth : 0});
    }
  }

  /// A chunk past the end repeats the last.
  template <Access How, class T>
  RABBET_INLINE Array<Array<T, VectorWidth>, Depth> hold(const Tensor<const T>& from) const {
    Array<Array<T, VectorWidth>, Depth> held;
    for_each_chunk([&](const Chunk& chunk) {
      const Index index = chunk.count > 0 ? chunk.index : Index(rows_->row.count) - 1;
      held[chunk.turn] = load_elements<How, VectorWidth>(address<How>(from, index), from.stride(Kept), VectorWidth);
    });
    return held;
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Chunk& chunk, const Array<T, VectorWidth>& values) const {
    if (stores_ && chunk.count > 0)
      store_elements<How>(address<How>(to, chunk.index), to.stride(Kept), VectorWidth, values);
  }

  /// For tensors with one value a row.
  template <Access How, class T>
  RABBET_INLINE Array<T, 1> load(const Tensor<const T>& from) const {
    return {from.data[from.offset(at_)]};
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Array<T, 1>& value) const {
    if (stores_ && threadIdx.x % Size == 0) to.data[to.offset(at_)] = value[0];
  }

  template <class Total>
  RABBET_INLINE static void merge(Array<Total, 1>& total, Partial* /*partials*/) {
    total[0] = warp_reduce<Size>(total[0], [](Total own, const Total& other) {
      own.merge(other);
      return own;
    });
  }

 private:
  RABBET_INLINE Index first_row() const { return (turn_ * Index(gridDim.x) + blockIdx.x) * (blockDim.x / Size); }

  template <Access How, class T>
  RABBET_INLINE T* address(const Tensor<T>& tensor, Index chunk) const {
    return tensor.data + tensor.offset(at_) + chunk * VectorWidth * (How == Access::vector ? 1 : tensor.stride(Kept));
  }

  const Rows<Kept, 1>* rows_;
  Index turn_;
  Coords<Kept> at_;
  bool stores_;
};
