#include "api/pipeline.h"

#include "core/shapes.h"
#include "core/text.h"
#include "rabbet/views.h"

namespace rabbet::detail {
namespace {

/// A write would reach the caller's tensor from one device and only a copy from another, so none is allowed.
Tensor read_only(const Tensor& x) {
  return wrap(const_cast<void*>(x.data()), x.shape(), x.dtype(), x.device(), {x.strides(), nullptr, true});
}

}  // namespace

Pipeline::Pipeline(Device device)
    : device_(device), upload_(device), download_(device), compute_{Stream(device), Stream(device)} {}

Pipeline::Flight Pipeline::start(const Function& function, const std::vector<Tensor>& arguments) {
  Flight flight{.compute = compute_[started_ % compute_.size()]};
  upload(flight, arguments);
  compute(flight, function);
  download(flight);
  ++started_;
  return flight;
}

void Pipeline::upload(Flight& flight, const std::vector<Tensor>& arguments) const {
  const StreamScope scope(upload_);
  for (const Tensor& argument : arguments) flight.arguments.push_back(argument.to(device_));
}

void Pipeline::compute(Flight& flight, const Function& function) {
  const StreamScope scope(flight.compute);
  // Two batches that shared the GPU would end together, and leave it idle while the next is uploaded.
  if (computed_) flight.compute.wait(*computed_);
  std::vector<Tensor> arguments;
  for (const Tensor& argument : flight.arguments) arguments.push_back(read_only(argument));
  for (const Tensor& result : function.run(arguments)) {
    if (result.device() != device_) {
      fail("DeviceGroup: a worker on ", device_.name(), " got a function that is tied to ", result.device().name(),
           ": leave CompileOptions::device unset");
    }
    flight.results.push_back(contiguous(result));
  }
  computed_ = flight.compute.record();
}

void Pipeline::download(Flight& flight) const {
  if (device_.kind() == DeviceKind::cpu) return;
  const StreamScope scope(download_);
  for (Tensor& result : flight.results) {
    const Tensor pinned = empty_pinned(result.shape(), result.dtype());
    flight.landing.push_back(pinned.data());  // asking later would wait for the whole stream, later batches included
    pinned.copy_from(result);
    result = pinned;
  }
  flight.landed = download_.record();
}

std::vector<Tensor> Pipeline::finish(const Flight& flight) {
  if (!flight.landed) return flight.results;
  flight.landed->synchronize();
  flight.compute.synchronize();
  // Pinned memory is scarce, and the caller may keep results for long.
  std::vector<Tensor> results;
  for (size_t i = 0; i < flight.results.size(); ++i) {
    const TensorSpec spec = flight.results[i].spec();
    results.push_back(
        from_bytes({static_cast<const std::byte*>(flight.landing[i]), byte_count(spec)}, spec.shape, spec.dtype));
  }
  return results;
}

}  // namespace rabbet::detail
