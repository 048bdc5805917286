#include "api/cache.h"

#include <mutex>

#include "core/boxes.h"

namespace rabbet::detail {

class Deferred {
 public:
  explicit Deferred(std::shared_ptr<Room> room) : room_(std::move(room)) {}

  std::shared_ptr<Room> room() {
    const std::scoped_lock lock(mutex_);
    return room_;
  }

  void settle(TensorImpl& tensor) {
    const std::scoped_lock lock(mutex_);
    if (!room_) return;
    StreamImpl& stream = tensor.device->current_stream();
    stream.check_not_captured();
    BufferPtr buffer = tensor.device->allocate(byte_count(tensor.spec()));
    room_->buffer->read_on(stream);
    Boxes boxes;
    boxes.copy({buffer->data(), tensor.strides}, {room_->buffer->data(), row_major_strides(room_->capacity)},
               tensor.shape, size_of(tensor.dtype));
    boxes.run(stream);
    tensor.data = buffer->data();
    tensor.buffer = std::move(buffer);
    room_.reset();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Room> room_;
};

void settle(TensorImpl& tensor) { tensor.deferred->settle(tensor); }

Tensor front_of(std::shared_ptr<Room> room, TensorSpec spec) {
  Strides strides = row_major_strides(spec.shape);
  DeviceImpl* device = &room->buffer->device();
  return Access::tensor({.dtype = spec.dtype,
                         .shape = std::move(spec.shape),
                         .strides = std::move(strides),
                         .device = device,
                         .deferred = std::make_shared<Deferred>(std::move(room))});
}

std::shared_ptr<Room> room_of(const Tensor& tensor) {
  const TensorImpl& impl = header_of(tensor);
  return impl.deferred ? impl.deferred->room() : nullptr;
}

}  // namespace rabbet::detail
