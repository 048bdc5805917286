#include "backends/cuda/cudnn/descriptor.h"

#include <algorithm>
#include <array>

#include "backends/cuda/runtime/nvrtc.h"
#include "backends/cuda/runtime/toolkit.h"

namespace rabbet::detail::cuda {

namespace {

/// Its name is the same for every release of CUDA, and a process can hold only one, which may be torch's. So Rabbet
/// takes whichever there is, with the libraries of the release that it was built for.
Library load_cudnn() {
  Library library("libcudnn.so.9");
  const std::string advice = cat("Install cuDNN 9 for CUDA ", toolkit_majors().front(), ", which is nvidia-cudnn-cu",
                                 toolkit_majors().front(), " with pip.");
  if (!library.is_loaded()) {
    library.explain_failure(cat("cuDNN was not found (", library.failure(), "). ", advice));
    return library;
  }
  const auto runtime = reinterpret_cast<decltype(&cudnnGetCudartVersion)>(library.symbol("cudnnGetCudartVersion"));
  const auto major = static_cast<int>(runtime() / 1000);
  if (const int most = driver_cuda_version() / 1000; most > 0 && major > most)
    fail("cuDNN is built for CUDA ", major, ", but the driver supports CUDA ", most, ". ", advice);
  // It asks for these by name alone.
  nvrtc_of(major);
  const Library products(toolkit_soname("cublasLt", major));
  return library;
}

}  // namespace

const Library& cudnn() {
  static const auto* const library = new Library(load_cudnn());
  return *library;
}

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 256> detail{};
  RABBET_SYMBOL(cudnn, cudnnGetLastErrorString)(detail.data(), detail.size() - 1);
  const std::string message =
      cat(call, ": ", RABBET_SYMBOL(cudnn, cudnnGetErrorString)(status), detail[0] != 0 ? ": " : "", detail.data());
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
      status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED)
    throw OutOfMemory(message);
  throw Error(message);
}

HandlePool<cudnnHandle_t>& cudnn_handles() {
  static auto* const pool = new HandlePool<cudnnHandle_t>(
      [] {
        cudnnHandle_t handle = nullptr;
        RABBET_CUDNN(cudnnCreate, &handle);
        return handle;
      },
      [](cudnnHandle_t handle, CUstream stream) { RABBET_CUDNN(cudnnSetStream, handle, stream); });
  return *pool;
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t handle = nullptr;
  RABBET_CUDNN(cudnnBackendCreateDescriptor, type, &handle);
  handle_.reset(handle, [](cudnnBackendDescriptor_t old) { RABBET_SYMBOL(cudnn, cudnnBackendDestroyDescriptor)(old); });
}

Descriptor& Descriptor::set(Attribute name, const std::vector<Descriptor>& values) {
  std::vector<cudnnBackendDescriptor_t> handles(values.size());
  std::ranges::transform(values, handles.begin(), &Descriptor::get);
  parts_.insert(parts_.end(), values.begin(), values.end());
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.size(), handles.data());
}

Descriptor& Descriptor::set(Attribute name, cudnnBackendAttributeType_t type, size_t count, const void* values) {
  RABBET_CUDNN(cudnnBackendSetAttribute, get(), name, type, static_cast<int64_t>(count), values);
  return *this;
}

Descriptor& Descriptor::finalize() {
  RABBET_CUDNN(cudnnBackendFinalize, get());
  return *this;
}

size_t Descriptor::read(Attribute name, cudnnBackendAttributeType_t type, size_t most, void* values) const {
  int64_t count = 0;
  RABBET_CUDNN(cudnnBackendGetAttribute, get(), name, type, static_cast<int64_t>(most), &count, values);
  return std::min<size_t>(count, most);
}

std::vector<Descriptor> Descriptor::read_descriptors(Attribute name, cudnnBackendDescriptorType_t type,
                                                     size_t most) const {
  // cuDNN fills descriptors that the caller has made.
  std::vector<Descriptor> values;
  std::vector<cudnnBackendDescriptor_t> handles(most);
  for (cudnnBackendDescriptor_t& handle : handles) handle = values.emplace_back(type).get();
  values.erase(values.begin() + static_cast<int64_t>(read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, handles.data())),
               values.end());
  return values;
}

cudnnDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::f8e4m3: return CUDNN_DATA_FP8_E4M3;
    case DType::f16: return CUDNN_DATA_HALF;
    case DType::bf16: return CUDNN_DATA_BFLOAT16;
    case DType::f32: return CUDNN_DATA_FLOAT;
    default: return CUDNN_DATA_DOUBLE;
  }
}

Descriptor tensor_descriptor(DType dtype, const Shape& shape, const Strides& strides, size_t place, int64_t alignment) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, tensor_id(place))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, alignment);
}

Descriptor operation_graph(const std::vector<Descriptor>& operations, cudnnHandle_t handle) {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
      .finalize();
}

}  // namespace rabbet::detail::cuda
