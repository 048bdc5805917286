// cuDNN's graph API, with types and ownership.
#pragma once

#include <cudnn.h>

#include <vector>

#include "backends/cuda/runtime/handle_pool.h"
#include "core/shapes.h"

namespace rabbet::detail::cuda {

const Library& cudnn();
void check(cudnnStatus_t status, const char* call);
HandlePool<cudnnHandle_t>& cudnn_handles();

#define RABBET_CUDNN(function, ...) RABBET_CHECKED(cudnn, function, __VA_ARGS__)

/// Copies share the descriptor. One keeps alive those that were set in it.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);
  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  /// One value, or a vector of them.
  template <class T>
  Descriptor& set(Attribute name, const T& value) {
    if constexpr (requires { value.data(); }) {
      return set(name, type_of<typename T::value_type>(), value.size(), value.data());
    } else {
      return set(name, type_of<T>(), 1, &value);
    }
  }
  Descriptor& set(Attribute name, const Descriptor& value) { return set(name, std::vector{value}); }
  Descriptor& set(Attribute name, const std::vector<Descriptor>& values);
  Descriptor& finalize();

  template <class T>
  std::vector<T> read_all(Attribute name, size_t most) const {
    std::vector<T> values(most);
    values.resize(read(name, type_of<T>(), most, values.data()));
    return values;
  }
  template <class T>
  T read(Attribute name) const {
    return read_all<T>(name, 1).at(0);
  }
  std::vector<Descriptor> read_descriptors(Attribute name, cudnnBackendDescriptorType_t type, size_t most) const;

 private:
  template <class T>
  static constexpr cudnnBackendAttributeType_t type_of() {
    if constexpr (std::is_same_v<T, int64_t>)
      return CUDNN_TYPE_INT64;
    else if constexpr (std::is_same_v<T, bool>)
      return CUDNN_TYPE_BOOLEAN;
    else if constexpr (std::is_same_v<T, float>)
      return CUDNN_TYPE_FLOAT;
    else if constexpr (std::is_same_v<T, double>)
      return CUDNN_TYPE_DOUBLE;
    else if constexpr (std::is_same_v<T, void*>)
      return CUDNN_TYPE_VOID_PTR;
    else if constexpr (std::is_same_v<T, cudnnHandle_t>)
      return CUDNN_TYPE_HANDLE;
    else if constexpr (std::is_same_v<T, cudnnDataType_t>)
      return CUDNN_TYPE_DATA_TYPE;
    else if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>)
      return CUDNN_TYPE_CONVOLUTION_MODE;
    else if constexpr (std::is_same_v<T, cudnnPointwiseMode_t>)
      return CUDNN_TYPE_POINTWISE_MODE;
    else if constexpr (std::is_same_v<T, cudnnBackendHeurMode_t>)
      return CUDNN_TYPE_HEUR_MODE;
    else if constexpr (std::is_same_v<T, cudnnBackendKnobType_t>)
      return CUDNN_TYPE_KNOB_TYPE;
    else {
      static_assert(std::is_same_v<T, cudnnBackendNumericalNote_t>);
      return CUDNN_TYPE_NUMERICAL_NOTE;
    }
  }

  Descriptor& set(Attribute name, cudnnBackendAttributeType_t type, size_t count, const void* values);
  size_t read(Attribute name, cudnnBackendAttributeType_t type, size_t most, void* values) const;

  std::vector<Descriptor> parts_;
  std::shared_ptr<void> handle_;
};

/// Wrong results are reported well before 2^31 elements. A view counts with all that it spans.
inline bool is_too_large(const Shape& shape, const Strides& strides) {
  return extent_of(shape, strides).size() >= int64_t{3} << 29;
}

cudnnDataType_t data_type(DType dtype);

/// Tensors are numbered by their place: the group's inputs, then its output, then any others.
inline int64_t tensor_id(size_t place) { return static_cast<int64_t>(place) + 1; }
/// Not yet finalized.
Descriptor tensor_descriptor(DType dtype, const Shape& shape, const Strides& strides, size_t place, int64_t alignment);
Descriptor operation_graph(const std::vector<Descriptor>& operations, cudnnHandle_t handle);

}  // namespace rabbet::detail::cuda
