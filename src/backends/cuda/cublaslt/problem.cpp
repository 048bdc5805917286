#include "backends/cuda/cublaslt/problem.h"

#include <map>

#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {
namespace {

const Library& cublaslt() {
  static const auto* const library =
      toolkit_library("cuBLASLt", [](int major) { return Library(toolkit_soname("cublasLt", major)); });
  return *library;
}

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(cat(call, ": out of memory"));
  if (status != CUBLAS_STATUS_SUCCESS) fail(call, ": ", RABBET_SYMBOL(cublaslt, cublasLtGetStatusString)(status));
}

#define RABBET_LT(function, ...) RABBET_CHECKED(cublaslt, function, __VA_ARGS__)

/// Threads may share one.
cublasLtHandle_t handle_for(CUcontext context) {
  static std::mutex mutex;
  static auto* const handles = new std::map<CUcontext, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  const ContextScope scope(context);
  cublasLtHandle_t& handle = (*handles)[context];
  if (handle == nullptr) RABBET_LT(cublasLtCreate, &handle);
  return handle;
}

cudaDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::i8: return CUDA_R_8I;
    case DType::i32: return CUDA_R_32I;
    case DType::f8e4m3: return CUDA_R_8F_E4M3;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f32: return CUDA_R_32F;
    default: return CUDA_R_64F;
  }
}

/// cuBLASLt is column-major: it sees a row-major matrix as its transpose.
Owned<cublasLtMatrixLayout_t> new_layout(DType dtype, int64_t rows, int64_t columns, const MatrixLayout& matrix,
                                         int64_t batch) {
  if (matrix.row_major()) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  RABBET_LT(cublasLtMatrixLayoutCreate, &layout, data_type(dtype), rows, columns, matrix.leading_dimension());
  Owned<cublasLtMatrixLayout_t> owned(
      layout, [](cublasLtMatrixLayout_t old) { RABBET_SYMBOL(cublaslt, cublasLtMatrixLayoutDestroy)(old); });
  if (batch > 1) {
    const auto count = static_cast<std::int32_t>(batch);
    RABBET_LT(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count);
    RABBET_LT(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
              &matrix.batch_stride, sizeof matrix.batch_stride);
  }
  return owned;
}

}  // namespace

std::string cublaslt_version() {
  const size_t version = RABBET_SYMBOL(cublaslt, cublasLtGetVersion)();
  return cat(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

std::optional<LinearEpilogue> cublaslt_epilogue(const Group& group) {
  // Its GELU is the tanh form, with an error that only a 16-bit result hides.
  return is_16bit_float(group.output(0).dtype) ? linear_epilogue(group, {Fn::relu, Fn::gelu_tanh})
                                               : linear_epilogue(group);
}

template <class T>
void LtProblem::set(cublasLtMatmulDescAttributes_t attribute, const T& value) const {
  RABBET_LT(cublasLtMatmulDescSetAttribute, operation_.get(), attribute, static_cast<const void*>(&value), sizeof(T));
}

LtProblem::LtProblem(const Group& group, DeviceImpl& device)
    : context_(context_of(device)), handle_(handle_for(context_)), sum_type_(compute_type(group.anchor()->dtype)) {
  const Node& anchor = *group.anchor();
  const Gemm gemm = as_gemm(group).value_or(Gemm{});
  const LinearEpilogue epilogue = cublaslt_epilogue(group).value_or(LinearEpilogue{});

  const bool tf32 = anchor.dtype == DType::f32 && group.allow_tf32 && !widens(anchor.op);
  cublasLtMatmulDesc_t operation = nullptr;
  RABBET_LT(cublasLtMatmulDescCreate, &operation,
            sum_type_ == DType::f64   ? CUBLAS_COMPUTE_64F
            : sum_type_ == DType::i32 ? CUBLAS_COMPUTE_32I
            : tf32                    ? CUBLAS_COMPUTE_32F_FAST_TF32
                                      : CUBLAS_COMPUTE_32F,
            data_type(sum_type_));
  operation_ = {operation, [](cublasLtMatmulDesc_t old) { RABBET_SYMBOL(cublaslt, cublasLtMatmulDescDestroy)(old); }};

  const auto operand = [&](size_t i, int64_t rows, int64_t columns, const MatrixLayout& layout) {
    const Node& node = group.graph.operand(anchor, i);
    return Matrix{group.input_index(anchor.operands[i]), static_cast<std::uint32_t>(node.alignment),
                  new_layout(node.dtype, rows, columns, layout, gemm.batch)};
  };
  a_ = operand(0, gemm.m, gemm.k, gemm.a);
  b_ = operand(1, gemm.k, gemm.n, gemm.b);
  result_ = {absent, static_cast<std::uint32_t>(group.output(0).alignment),
             new_layout(group.output(0).dtype, gemm.m, gemm.n, gemm.c, gemm.batch)};

  // A row-major result is computed as its transpose, which is b^T * a^T.
  const bool swapped = gemm.c.row_major();
  const auto transposition = [&](const MatrixLayout& layout) {
    return layout.row_major() == swapped ? CUBLAS_OP_N : CUBLAS_OP_T;
  };
  if (swapped) std::swap(a_, b_);
  set(CUBLASLT_MATMUL_DESC_TRANSA, transposition(swapped ? gemm.b : gemm.a));
  set(CUBLASLT_MATMUL_DESC_TRANSB, transposition(swapped ? gemm.a : gemm.b));

  if (epilogue.bias != no_node) bias_ = group.input_index(epilogue.bias);
  if (epilogue.residual != no_node) residual_ = group.input_index(epilogue.residual);
  std::uint32_t steps = bias_ != absent ? CUBLASLT_EPILOGUE_BIAS : 0;
  if (epilogue.activation != nullptr)
    steps |= epilogue.activation->is(Fn::relu) ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_GELU;
  if (steps != 0) set(CUBLASLT_MATMUL_DESC_EPILOGUE, steps);
}

std::vector<cublasLtMatmulHeuristicResult_t> LtProblem::suggestions(size_t workspace_limit) const {
  const ContextScope scope(context_);
  cublasLtMatmulPreference_t preference = nullptr;
  RABBET_LT(cublasLtMatmulPreferenceCreate, &preference);
  const Owned<cublasLtMatmulPreference_t> owned(preference, [](cublasLtMatmulPreference_t old) {
    RABBET_SYMBOL(cublaslt, cublasLtMatmulPreferenceDestroy)(old);
  });
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    RABBET_LT(cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value, sizeof value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_limit});
  // The other schemes keep partial sums in the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a_.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b_.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_.alignment);

  std::vector<cublasLtMatmulHeuristicResult_t> results(16);
  int count = 0;
  const cublasStatus_t status = RABBET_SYMBOL(cublaslt, cublasLtMatmulAlgoGetHeuristic)(
      handle_, operation_.get(), a_.layout.get(), b_.layout.get(), result_.layout.get(), result_.layout.get(),
      preference, static_cast<int>(results.size()), results.data(), &count);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
  results.resize(status == CUBLAS_STATUS_SUCCESS ? count : 0);
  return results;
}

void LtProblem::launch(const cublasLtMatmulHeuristicResult_t& choice, const Launch& launch) const {
  const Word one = Word::of(to_value(1, sum_type_), sum_type_);
  const Word zero;
  const ContextScope scope(context_);
  const std::scoped_lock lock(mutex_);
  if (bias_ != absent) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, launch.inputs[bias_]);
  RABBET_LT(cublasLtMatmul, handle_, operation_.get(), &one, launch.inputs[a_.input], a_.layout.get(),
            launch.inputs[b_.input], b_.layout.get(), residual_ != absent ? &one : &zero,
            residual_ != absent ? launch.inputs[residual_] : launch.outputs[0], result_.layout.get(), launch.outputs[0],
            result_.layout.get(), &choice.algo, launch.workspace, choice.workspaceSize,
            as_cuda(launch.stream).handle());
}

}  // namespace rabbet::detail::cuda
