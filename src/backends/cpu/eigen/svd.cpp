// The singular value decomposition, through Eigen.
#include <Eigen/SVD>
#include <limits>

#include "backends/cpu/eigen/kernels.h"
#include "backends/cpu/loops/loops.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

/// Works in f64 for f32 too, which halves what there is to compile.
class SvdKernel final : public Kernel {
 public:
  explicit SvdKernel(const Group& group)
      : read_(group.input(0).dtype, DType::f64), write_(DType::f64, group.input(0).dtype) {
    const Shape& shape = group.input(0).shape;
    rows_ = shape[shape.size() - 2];
    columns_ = shape.back();
    batch_ = group.input(0).size() / (rows_ * columns_);
    for (const NodeId id : group.graph.outputs) {
      picks_.push_back(static_cast<Factor>(group.graph[id].as<Pick>().index));
      if (picks_.back() != Factor::s)
        options_ |= picks_.back() == Factor::u ? Eigen::ComputeThinU : Eigen::ComputeThinV;
    }
  }

  void launch(const Launch& launch) const override {
    parallel_ranges(batch_, ceil_div<int64_t>(256, rows_ * columns_), [&](int64_t begin, int64_t end) {
      Eigen::MatrixXd matrix(rows_, columns_);
      Eigen::BDCSVD<Eigen::MatrixXd> svd;
      for (int64_t item = begin; item < end; ++item) {
        const void* from = advance(launch.inputs[0], item * rows_ * columns_ * read_.from_bytes());
        read_(matrix.data(), {1, rows_}, from, {columns_, 1}, rows_, columns_);
        const bool solved = matrix.allFinite() && svd.compute(matrix, options_).info() == Eigen::Success;
        for (size_t i = 0; i < picks_.size(); ++i) write(solved ? &svd : nullptr, picks_[i], launch.outputs[i], item);
      }
    });
  }

 private:
  enum class Factor : std::uint8_t { u, s, vt };

  /// Without a decomposition, the factor is all NaN.
  void write(const Eigen::BDCSVD<Eigen::MatrixXd>* svd, Factor factor, void* output, int64_t item) const {
    const int64_t rank = std::min(rows_, columns_);
    const int64_t rows = factor == Factor::u ? rows_ : rank;
    const int64_t columns = factor == Factor::u ? rank : factor == Factor::s ? 1 : columns_;
    const auto copy = [&](const double* from, Steps steps) {
      write_(advance(output, item * rows * columns * write_.to_bytes()), {columns, 1}, from, steps, rows, columns);
    };
    constexpr double nan = std::numeric_limits<double>::quiet_NaN();
    if (svd == nullptr) {
      copy(&nan, {});
    } else if (factor == Factor::u) {
      copy(svd->matrixU().data(), {1, rows_});
    } else {
      copy(factor == Factor::s ? svd->singularValues().data() : svd->matrixV().data(), {columns, 1});
    }
  }

  Transfer read_;
  Transfer write_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t batch_ = 0;
  std::vector<Factor> picks_;
  unsigned options_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_svd(const Group& group) { return std::make_unique<SvdKernel>(group); }

}  // namespace rabbet::detail::cpu
