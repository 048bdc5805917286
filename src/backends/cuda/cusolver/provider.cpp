// The singular value decomposition, by cuSOLVER's Jacobi method.
#include <cusolverDn.h>

#include <array>
#include <cmath>
#include <limits>

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/handle_pool.h"
#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {
namespace {

const Library& cusolver() {
  static const auto* const library = toolkit_library("cuSOLVER", [](int major) {
    return Library(toolkit_soname("cusolver", major - 1),
                   {toolkit_soname("nvJitLink", major), toolkit_soname("cublasLt", major),
                    toolkit_soname("cublas", major), "libcusparse.so.12"});
  });
  return *library;
}

void check(cusolverStatus_t status, const char* call) {
  if (status == CUSOLVER_STATUS_ALLOC_FAILED) throw OutOfMemory(cat(call, ": out of memory"));
  if (status != CUSOLVER_STATUS_SUCCESS) fail(call, " failed with status ", static_cast<int>(status));
}

#define RABBET_SOLVER(function, ...) RABBET_CHECKED(cusolver, function, __VA_ARGS__)

HandlePool<cusolverDnHandle_t>& handles() {
  static auto* const pool = new HandlePool<cusolverDnHandle_t>(
      [] {
        cusolverDnHandle_t handle = nullptr;
        RABBET_SOLVER(cusolverDnCreate, &handle);
        return handle;
      },
      [](cusolverDnHandle_t handle, CUstream stream) { RABBET_SOLVER(cusolverDnSetStream, handle, stream); });
  return *pool;
}

Owned<gesvdjInfo_t> default_parameters() {
  gesvdjInfo_t parameters = nullptr;
  RABBET_SOLVER(cusolverDnCreateGesvdjInfo, &parameters);
  return {parameters, [](gesvdjInfo_t old) { RABBET_SYMBOL(cusolver, cusolverDnDestroyGesvdjInfo)(old); }};
}

/// Copies a batch of column-major matrices into row-major ones.
std::unique_ptr<Kernel> transposition(DeviceImpl& device, DType dtype, int64_t batch, int64_t rows, int64_t columns) {
  Group group;
  const Shape shape{batch, rows, columns};
  const NodeId input = group.graph.append({Input{}, {}, dtype, shape, {rows * columns, 1, rows}});
  group.graph.outputs = {group.graph.add_copy(input, row_major_strides(shape))};
  return generated_provider().build(group, device, "default");
}

/// cuSOLVER reads a row-major x as x^T = V S U^T. So its left vectors are vt, and its right ones a column-major u.
template <class T>
class SvdKernel final : public Kernel {
 public:
  SvdKernel(const Group& group, DeviceImpl& device)
      : m_(static_cast<int>(group.input(0).shape.end()[-2])),
        n_(static_cast<int>(group.input(0).shape.back())),
        k_(std::min(m_, n_)),
        batch_(group.input(0).size() / m_ / n_),
        transposition_(transposition(device, dtype_of<T>(), batch_, m_, k_)) {
    for (size_t i = 0; i < group.graph.outputs.size(); ++i)
      outputs_.at(group.output(i).as<Pick>().index) = static_cast<int>(i);
    const auto handle = handles().lease(device);
    const auto size_query = [] {
      if constexpr (sizeof(T) == 4)
        return RABBET_SYMBOL(cusolver, cusolverDnSgesvdj_bufferSize);
      else
        return RABBET_SYMBOL(cusolver, cusolverDnDgesvdj_bufferSize);
    }();
    check(size_query(handle.get(), CUSOLVER_EIG_MODE_VECTOR, 1, n_, m_, nullptr, n_, nullptr, nullptr, n_, nullptr, m_,
                     &work_size_, default_parameters().get()),
          "gesvdj_bufferSize");
    const std::array<int64_t, parts> sizes{int64_t{m_} * n_, batch_ * m_ * k_, k_, int64_t{k_} * n_, work_size_, 1};
    for (size_t part = 0; part < parts; ++part) {
      offsets_.at(part) = workspace_bytes;
      workspace_bytes += round_up(sizes.at(part) * sizeof(T), Arena::alignment);
    }
    capturable = false;  // it reads its progress back between sweeps
  }

  void launch(const Launch& launch) const override {
    const auto scratch = [&](Part part) {
      return static_cast<void*>(static_cast<char*>(launch.workspace) + offsets_.at(part));
    };
    const auto result = [&](size_t pick, Part spare, int64_t offset) {
      return outputs_.at(pick) < 0 ? static_cast<T*>(scratch(spare))
                                   : static_cast<T*>(launch.outputs[outputs_.at(pick)]) + offset;
    };
    const auto solve = [] {
      if constexpr (sizeof(T) == 4)
        return RABBET_SYMBOL(cusolver, cusolverDnSgesvdj);
      else
        return RABBET_SYMBOL(cusolver, cusolverDnDgesvdj);
    }();
    const auto handle = handles().lease(launch.stream);
    const auto parameters = default_parameters();
    for (int64_t i = 0; i < batch_; ++i) {
      launch.stream.copy(scratch(copy), static_cast<const T*>(launch.inputs[0]) + i * m_ * n_, sizeof(T) * m_ * n_);
      check(solve(handle.get(), CUSOLVER_EIG_MODE_VECTOR, 1, n_, m_, static_cast<T*>(scratch(copy)), n_,
                  result(1, spare_s, i * k_), result(2, spare_vt, i * k_ * n_), n_,
                  static_cast<T*>(scratch(u_columns)) + i * m_ * k_, m_, static_cast<T*>(scratch(work)), work_size_,
                  static_cast<int*>(scratch(status)), parameters.get()),
            "gesvdj");
      int info = 0;
      launch.stream.download(&info, scratch(status), sizeof info);
      if (info == 0) continue;
      T largest = 0;  // a matrix that is not finite never converges, and says so by its NaNs
      launch.stream.download(&largest, result(1, spare_s, i * k_), sizeof largest);
      if (std::isfinite(largest)) fail("svd: matrix ", i, " did not converge");
    }
    if (outputs_[0] < 0) return;
    const void* columns = scratch(u_columns);
    transposition_->launch({{&columns, 1}, launch.outputs.subspan(outputs_[0], 1), nullptr, launch.stream});
  }

 private:
  /// Of the workspace. The solver destroys its input, and needs room for results that nobody asked for.
  enum Part : std::uint8_t { copy, u_columns, spare_s, spare_vt, work, status, parts };

  int m_;
  int n_;
  int k_;
  int64_t batch_;
  std::unique_ptr<Kernel> transposition_;
  std::array<int, 3> outputs_{-1, -1, -1};  ///< The places of u, s and vt among the group's outputs.
  int work_size_ = 0;
  std::array<size_t, parts> offsets_{};
};

class SolverProvider final : public Provider {
 public:
  std::string_view name() const override { return "cusolver"; }
  bool is_library() const override { return true; }

  std::string version() const override {
    std::array<int, 3> version{};
    for (const auto part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL})
      RABBET_SOLVER(cusolverGetProperty, part, &version.at(part));
    return join(version, ".");
  }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (!group.anchored_by<SvdOp>()) return Fit::declined();
    const Shape& shape = group.input(0).shape;
    if (shape.end()[-2] * shape.back() > std::numeric_limits<int>::max())
      return Fit::declined("a matrix has too many elements");
    return {};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device,
                                const std::string& /*candidate*/) const override {
    if (group.input(0).dtype == DType::f32) return std::make_unique<SvdKernel<float>>(group, device);
    return std::make_unique<SvdKernel<double>>(group, device);
  }
};

}  // namespace

const Provider& cusolver_provider() { return immortal<SolverProvider>(); }

}  // namespace rabbet::detail::cuda
