// Rabbet from C, and from any language that can call C. See docs/c.md.
//
// A function that can fail returns a status, which is null on success; then it has set its last argument. Any thread
// may use a model or a tensor. Each `free` takes null.
#ifndef RABBET_C_API_H
#define RABBET_C_API_H

// NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct RabbetStatus RabbetStatus;
typedef struct RabbetOptions RabbetOptions;
typedef struct RabbetModel RabbetModel;
typedef struct RabbetTensor RabbetTensor;
typedef struct RabbetStream RabbetStream;
struct DLManagedTensorVersioned;  // of dlpack.h, version 1

typedef int32_t RabbetCode;
enum { RABBET_OK, RABBET_ERROR, RABBET_OUT_OF_MEMORY };

typedef int32_t RabbetDType;
enum {
  RABBET_BOOL,
  RABBET_I8,
  RABBET_I16,
  RABBET_I32,
  RABBET_I64,
  RABBET_U8,
  RABBET_U16,
  RABBET_U32,
  RABBET_U64,
  RABBET_F16,
  RABBET_BF16,
  RABBET_F32,
  RABBET_F64,
  RABBET_F8E4M3,
  RABBET_F8E5M2
};

/// A model's input or output, or a tensor. Its pointers live as long as that does.
typedef struct RabbetInfo {
  const char* name;  ///< Empty for a tensor.
  RabbetDType dtype;
  int32_t rank;          ///< -1 if the model does not say.
  const int64_t* shape;  ///< -1 for a free size.
} RabbetInfo;

/// "major.minor.patch".
const char* rabbet_version(void);

RabbetCode rabbet_status_code(const RabbetStatus* status);
/// It lives as long as the status.
const char* rabbet_status_message(const RabbetStatus* status);
void rabbet_status_free(RabbetStatus* status);

/// The handler hears when work goes on, but far slower than it could. Null removes it.
RabbetStatus* rabbet_set_warning_handler(void (*handler)(const char* message, void* context), void* context);

// Options

RabbetStatus* rabbet_options_create(RabbetOptions** options);
/// Such as "device" to "cuda:1", or "precision" to "f16".
RabbetStatus* rabbet_options_set(RabbetOptions* options, const char* name, const char* value);
void rabbet_options_free(RabbetOptions* options);

// Streams. Where one is taken, null is the calling thread's own.

/// The caller's cudaStream_t, which must outlive the result.
RabbetStatus* rabbet_stream_wrap(void* cuda_stream, const char* device, RabbetStream** stream);
/// Waits for its work, and reports an index that was out of range. It takes no null, which would name no device.
RabbetStatus* rabbet_stream_synchronize(const RabbetStream* stream);
/// Waits for its work.
void rabbet_stream_free(RabbetStream* stream);

// Tensors

/// A copy of row-major values in the host's memory, at any alignment.
RabbetStatus* rabbet_tensor_create(const void* values, RabbetDType dtype, int32_t rank, const int64_t* shape,
                                   RabbetTensor** tensor);
/// The caller's memory on "cpu" or "cuda:N", which must outlive the tensor and the work queued on it. Strides count
/// elements, and null is row-major.
RabbetStatus* rabbet_tensor_wrap(void* data, RabbetDType dtype, int32_t rank, const int64_t* shape,
                                 const int64_t* strides, const char* device, RabbetTensor** tensor);
/// The data must be ready on `stream`. On success Rabbet owns `managed`, and calls its deleter when it is done.
RabbetStatus* rabbet_tensor_from_dlpack(struct DLManagedTensorVersioned* managed, const RabbetStream* stream,
                                        RabbetTensor** tensor);
/// Lends the memory for use on `stream`, or with null for use at once. The caller calls the deleter.
RabbetStatus* rabbet_tensor_to_dlpack(const RabbetTensor* tensor, const RabbetStream* stream,
                                      struct DLManagedTensorVersioned** managed);
RabbetStatus* rabbet_tensor_info(const RabbetTensor* tensor, RabbetInfo* info);
/// Copies the values into the host's memory, row-major, and waits for them. `bytes` must be their size.
RabbetStatus* rabbet_tensor_read(const RabbetTensor* tensor, const RabbetStream* stream, void* values, size_t bytes);
/// Queues a copy between tensors of one shape and type, on any devices.
RabbetStatus* rabbet_tensor_copy(RabbetTensor* to, const RabbetTensor* from, const RabbetStream* stream);
void rabbet_tensor_free(RabbetTensor* tensor);

// Models

/// An ONNX file or an engine file. `options` may be null.
RabbetStatus* rabbet_model_load(const char* path, const RabbetOptions* options, RabbetModel** model);
RabbetStatus* rabbet_model_load_bytes(const void* bytes, size_t size, const RabbetOptions* options,
                                      RabbetModel** model);
/// Fails if calls would, for an operator, an attribute or a type. It needs no GPU. It guesses at free sizes and at
/// values, so it is surest of a model of one node.
RabbetStatus* rabbet_model_check(const void* bytes, size_t size, const RabbetOptions* options);
/// "cpu" or "cuda:N".
const char* rabbet_model_device(const RabbetModel* model);
size_t rabbet_model_input_count(const RabbetModel* model);
size_t rabbet_model_output_count(const RabbetModel* model);
RabbetStatus* rabbet_model_input(const RabbetModel* model, size_t index, RabbetInfo* info);
RabbetStatus* rabbet_model_output(const RabbetModel* model, size_t index, RabbetInfo* info);
/// Builds and tunes the plan for such inputs.
RabbetStatus* rabbet_model_warm_up(const RabbetModel* model, RabbetTensor* const* inputs, size_t input_count);
/// Queues a call on `stream`. Inputs on another device are copied. The outputs are new tensors on the model's device.
RabbetStatus* rabbet_model_run(const RabbetModel* model, RabbetTensor* const* inputs, size_t input_count,
                               const RabbetStream* stream, RabbetTensor** outputs, size_t output_count);
void rabbet_model_free(RabbetModel* model);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size)

#endif
