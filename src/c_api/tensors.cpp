// Tensors and streams.
#include <fmt/format.h>

#include <cstring>

#include "c_api/handles.h"
#include "dlpack_abi.h"
#include "rabbet/creation.h"

using namespace rabbet;
using namespace rabbet::detail;
using c_api::guarded;
using c_api::OnStream;

namespace {

constexpr std::int32_t most_axes = 32;

TensorSpec checked_spec(RabbetDType dtype, std::int32_t rank, const std::int64_t* shape) {
  static_assert(RABBET_F8E5M2 == static_cast<int>(DType::f8e5m2));
  if (dtype < RABBET_BOOL || dtype > RABBET_F8E5M2) throw Error(fmt::format("there is no dtype {}", dtype));
  if (rank < 0 || rank > most_axes) throw Error(fmt::format("the rank is {}, and not from 0 to {}", rank, most_axes));
  if (rank > 0) RABBET_REQUIRED(shape);
  return {Shape(shape, shape + rank), static_cast<DType>(dtype)};
}

/// A tensor in another library's hands.
struct DlpackLoan {
  dlpack::Managed managed;
  Tensor tensor;
  std::weak_ptr<const Stream> stream;  ///< Once that is freed, its work is done.

  static void end(dlpack::Managed* managed) {
    const std::unique_ptr<DlpackLoan> loan(static_cast<DlpackLoan*>(managed->context));
    try {
      // A write in between made the memory forget the borrower's stream.
      if (const auto stream = loan->stream.lock()) {
        const StreamScope scope(*stream);
        loan->tensor.shared_data();
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, so nothing reads the memory any more
    }
  }
};

}  // namespace

RabbetStatus* rabbet_stream_wrap(void* cuda_stream, const char* device, RabbetStream** stream) {
  return guarded(__func__, [&] {
    RabbetStream*& made = *RABBET_REQUIRED(stream);
    made =
        new RabbetStream{std::make_shared<Stream>(Stream::wrap(cuda_stream, Device::parse(RABBET_REQUIRED(device))))};
  });
}

RabbetStatus* rabbet_stream_synchronize(const RabbetStream* stream) {
  return guarded(__func__, [&] { RABBET_REQUIRED(stream)->stream->synchronize(); });
}

void rabbet_stream_free(RabbetStream* stream) { delete stream; }

RabbetStatus* rabbet_tensor_create(const void* values, RabbetDType dtype, std::int32_t rank, const std::int64_t* shape,
                                   RabbetTensor** tensor) {
  return guarded(__func__, [&] {
    RabbetTensor*& made = *RABBET_REQUIRED(tensor);
    const TensorSpec spec = checked_spec(dtype, rank, shape);
    Tensor copy = empty(spec.shape, spec.dtype);
    if (copy.size() > 0) {
      if (values == nullptr) throw Error(fmt::format("the address of {} is null", to_string(spec)));
      std::memcpy(copy.mutable_data(), values, copy.size() * size_of(spec.dtype));  // which needs no alignment
    }
    made = new RabbetTensor{std::move(copy)};
  });
}

RabbetStatus* rabbet_tensor_wrap(void* data, RabbetDType dtype, std::int32_t rank, const std::int64_t* shape,
                                 const std::int64_t* strides, const char* device, RabbetTensor** tensor) {
  return guarded(__func__, [&] {
    RabbetTensor*& made = *RABBET_REQUIRED(tensor);
    const TensorSpec spec = checked_spec(dtype, rank, shape);
    made = new RabbetTensor{wrap(data, spec.shape, spec.dtype, Device::parse(RABBET_REQUIRED(device)),
                                 {strides != nullptr ? Strides(strides, strides + rank) : Strides()})};
  });
}

RabbetStatus* rabbet_tensor_from_dlpack(DLManagedTensorVersioned* managed, const RabbetStream* stream,
                                        RabbetTensor** tensor) {
  return guarded(__func__, [&] {
    RabbetTensor*& made = *RABBET_REQUIRED(tensor);
    auto* const lent = reinterpret_cast<dlpack::Managed*>(RABBET_REQUIRED(managed));
    dlpack::check_version(*lent);
    const OnStream scope(stream);
    const auto owner =
        std::make_shared<std::unique_ptr<dlpack::Managed, void (*)(dlpack::Managed*)>>(nullptr, lent->deleter);
    const Tensor view = dlpack::wrap_view(lent->view, owner, (lent->flags & dlpack::read_only_flag) != 0);
    dlpack::follow_current_stream(view);
    made = new RabbetTensor{view};
    if (lent->deleter != nullptr) owner->reset(lent);  // only now, since a failure leaves it the caller's
  });
}

RabbetStatus* rabbet_tensor_to_dlpack(const RabbetTensor* tensor, const RabbetStream* stream,
                                      DLManagedTensorVersioned** managed) {
  return guarded(__func__, [&] {
    DLManagedTensorVersioned*& made = *RABBET_REQUIRED(managed);
    auto loan = std::make_unique<DlpackLoan>(DlpackLoan{.tensor = RABBET_REQUIRED(tensor)->tensor});
    const OnStream scope(stream);
    if (stream != nullptr) loan->stream = stream->stream;
    loan->managed = {.context = loan.get(),
                     .deleter = DlpackLoan::end,
                     .flags = loan->tensor.is_read_only() ? dlpack::read_only_flag : 0,
                     .view = dlpack::view_of(loan->tensor, loan->tensor.shared_data())};
    if (stream == nullptr || stream->stream->device() != loan->tensor.device()) loan->tensor.device().synchronize();
    made = reinterpret_cast<DLManagedTensorVersioned*>(&loan.release()->managed);
  });
}

RabbetStatus* rabbet_tensor_info(const RabbetTensor* tensor, RabbetInfo* info) {
  return guarded(__func__, [&] {
    const Tensor& own = RABBET_REQUIRED(tensor)->tensor;
    *RABBET_REQUIRED(info) = {"", static_cast<RabbetDType>(own.dtype()), static_cast<std::int32_t>(own.rank()),
                              own.shape().data()};
  });
}

RabbetStatus* rabbet_tensor_read(const RabbetTensor* tensor, const RabbetStream* stream, void* values, size_t bytes) {
  return guarded(__func__, [&] {
    const Tensor& own = RABBET_REQUIRED(tensor)->tensor;
    if (const size_t needed = own.size() * size_of(own.dtype()); bytes != needed)
      throw Error(fmt::format("{} has {} bytes, but {} were asked for", to_string(own.spec()), needed, bytes));
    const OnStream scope(stream);
    if (bytes > 0) own.to_bytes({static_cast<std::byte*>(RABBET_REQUIRED(values)), bytes});
  });
}

RabbetStatus* rabbet_tensor_copy(RabbetTensor* to, const RabbetTensor* from, const RabbetStream* stream) {
  return guarded(__func__, [&] {
    const TensorSpec wanted = RABBET_REQUIRED(to)->tensor.spec();
    if (const TensorSpec given = RABBET_REQUIRED(from)->tensor.spec(); given != wanted)
      throw Error(fmt::format("cannot copy {} to {}", to_string(given), to_string(wanted)));
    const OnStream scope(stream);
    to->tensor.copy_from(from->tensor);
  });
}

void rabbet_tensor_free(RabbetTensor* tensor) { delete tensor; }
