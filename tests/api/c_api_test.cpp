// tests/cuda/interop_test.cpp has the caller's stream, and tests/allocation the host's memory running out.
#include <thread>

#include "../../support/dlpack_abi.h"
#include "core/warnings.h"
#include "formats/scratch.h"
#include "support/c_handles.h"

namespace rabbet::test::c {
namespace {

namespace dlpack = detail::dlpack;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::int64_t row[] = {1, 2};

Shape sizes_of(const RabbetInfo& info) { return {info.shape, info.shape + info.rank}; }

class CApi : public DeviceTest {};
RABBET_ON_EVERY_DEVICE(CApi);

TEST_P(CApi, AModelDescribesItselfAndRuns) {
  const Owned<RabbetModel> model = model_on(device);
  EXPECT_EQ(rabbet_model_device(model.get()), device.name());
  EXPECT_EQ(rabbet_model_input_count(model.get()), 1);
  EXPECT_EQ(rabbet_model_output_count(model.get()), 1);
  RabbetInfo info{};
  ASSERT_EQ(message_of(rabbet_model_input(model.get(), 0, &info)), "");
  EXPECT_STREQ(info.name, "x");
  EXPECT_EQ(info.dtype, RABBET_F32);
  EXPECT_THAT(sizes_of(info), ElementsAre(-1, 2));
  ASSERT_EQ(message_of(rabbet_model_output(model.get(), 0, &info)), "");
  EXPECT_STREQ(info.name, "y");
  EXPECT_EQ(info.rank, -1);

  const Owned<RabbetTensor> x = tensor_with({1, 2, 3, 4}, {2, 2});
  RabbetTensor* const inputs[] = {x.get()};
  EXPECT_EQ(message_of(rabbet_model_warm_up(model.get(), inputs, 1)), "");
  const Owned<RabbetTensor> y = run(model, x);
  ASSERT_EQ(message_of(rabbet_tensor_info(y.get(), &info)), "");
  EXPECT_THAT(sizes_of(info), ElementsAre(2, 2));
  EXPECT_THAT(read(run(model, y), 4), ElementsAre(1, 8, 3, 16));
  EXPECT_THAT(read(y, 4), ElementsAre(1, 4, 3, 8));
  EXPECT_THAT(read(run(model, tensor_with({}, {0, 2})), 0), ElementsAre());
}

TEST_P(CApi, AResultOutlivesItsModelAndItsThread) {
  Owned<RabbetTensor> y;
  std::thread([&] { y = run(model_on(device), tensor_with({5, 6}, {1, 2})); }).join();
  EXPECT_THAT(read(y, 2), ElementsAre(5, 12));
}

TEST_P(CApi, WrappedMemoryIsReadAndWrittenByItsStrides) {
  float values[] = {1, 2, 3, 4};
  const std::int64_t shape[] = {2, 2};
  const std::int64_t strides[] = {1, 2};
  const auto columns = make<RabbetTensor>(rabbet_tensor_wrap, values, RABBET_F32, 2, shape, strides, "cpu");
  const Owned<RabbetTensor> y = run(model_on(device), columns);
  EXPECT_THAT(read(y, 4), ElementsAre(1, 6, 2, 8));
  ASSERT_EQ(message_of(rabbet_tensor_copy(columns.get(), y.get(), nullptr)), "");
  EXPECT_THAT(values, ElementsAre(1, 2, 6, 8));
}

TEST_P(CApi, OutOfMemoryHasItsOwnCodeAndTheNextCallWorks) {
  const Owned<RabbetModel> model = model_on(device);
  float value = 3;
  const std::int64_t shape[] = {std::int64_t{1} << 30, 2};
  const std::int64_t strides[] = {0, 0};
  const auto huge = make<RabbetTensor>(rabbet_tensor_wrap, &value, RABBET_F32, 2, shape, strides, "cpu");
  RabbetTensor* const inputs[] = {huge.get()};
  RabbetTensor* output = nullptr;
  const MemoryStats host = Device::cpu().memory();
  const MemoryStats own = device.memory();
  Device::cpu().set_memory_limit(host.reserved + (1 << 30));
  device.set_memory_limit(own.reserved + (1 << 30));
  const Owned<RabbetStatus> status(rabbet_model_run(model.get(), inputs, 1, nullptr, &output, 1));
  device.set_memory_limit(own.limit);
  Device::cpu().set_memory_limit(host.limit);
  EXPECT_EQ(rabbet_status_code(status.get()), RABBET_OUT_OF_MEMORY) << rabbet_status_message(status.get());
  EXPECT_EQ(output, nullptr);
  EXPECT_THAT(read(run(model, tensor_with({5, 6}, {1, 2})), 2), ElementsAre(5, 12));
}

/// Two floats that another library lends.
struct Lender {
  DLManagedTensorVersioned* pointer() { return reinterpret_cast<DLManagedTensorVersioned*>(&managed); }

  float values[3] = {0, 5, 6};
  std::int64_t shape[2] = {1, 2};
  int returns = 0;
  dlpack::Managed managed{
      .context = this,
      .deleter = [](dlpack::Managed* self) { ++static_cast<Lender*>(self->context)->returns; },
      .view = {values, dlpack::host, 0, 2, {dlpack::TypeCode::real, 32}, shape, nullptr, sizeof(float)}};
};

TEST_P(CApi, DlpackGoesBothWaysAndEachDeleterRunsOnce) {
  Lender lender;
  auto x = make<RabbetTensor>(rabbet_tensor_from_dlpack, lender.pointer(), nullptr);
  DLManagedTensorVersioned* same = nullptr;
  DLManagedTensorVersioned* result = nullptr;
  ASSERT_EQ(message_of(rabbet_tensor_to_dlpack(x.get(), nullptr, &same)), "");
  ASSERT_EQ(message_of(rabbet_tensor_to_dlpack(run(model_on(device), x).get(), nullptr, &result)), "");
  x.reset();
  auto* const loan = reinterpret_cast<dlpack::Managed*>(same);
  EXPECT_EQ(loan->view.data, &lender.values[1]);
  EXPECT_EQ(lender.returns, 0);
  loan->deleter(loan);
  EXPECT_EQ(lender.returns, 1);

  EXPECT_EQ(reinterpret_cast<dlpack::Managed*>(result)->view.place, device == Device::cpu() ? 1 : 2);
  EXPECT_THAT(read(make<RabbetTensor>(rabbet_tensor_from_dlpack, result, nullptr), 2), ElementsAre(5, 12));
}

TEST(CApiDlpack, ARefusedLoanStaysTheLenders) {
  const auto refusal = [](const auto& spoil) {
    Lender lender;
    spoil(lender.managed);
    std::string message = error_of([&] { make<RabbetTensor>(rabbet_tensor_from_dlpack, lender.pointer(), nullptr); });
    EXPECT_EQ(lender.returns, 0);
    return message;
  };
  EXPECT_THAT(refusal([](auto& lent) { lent.version.major = 2; }), HasSubstr("version 2"));
  EXPECT_THAT(refusal([](auto& lent) { lent.view.type.lanes = 4; }), HasSubstr("128 bits"));
  EXPECT_THAT(refusal([](auto& lent) { lent.view.place = dlpack::Place{7}; }), HasSubstr("device type 7"));
  EXPECT_THAT(refusal([](auto& lent) { lent.view.rank = -1; }), HasSubstr("rank is -1"));
  EXPECT_THAT(refusal([](auto& lent) { lent.view.shape = nullptr; }), HasSubstr("shape is null"));
  EXPECT_THAT(refusal([](auto& lent) { lent.view.byte_offset = 1; }), HasSubstr("not aligned"));
}

TEST(CApiDlpack, AReadOnlyLoanStaysSoAndNeedsNoDeleter) {
  Lender lender;
  lender.managed.flags = dlpack::read_only_flag;
  lender.managed.deleter = nullptr;
  const auto x = make<RabbetTensor>(rabbet_tensor_from_dlpack, lender.pointer(), nullptr);
  EXPECT_THAT(message_of(rabbet_tensor_copy(x.get(), tensor_with({1, 2}, {1, 2}).get(), nullptr)),
              HasSubstr("read-only"));
  DLManagedTensorVersioned* lent = nullptr;
  ASSERT_EQ(message_of(rabbet_tensor_to_dlpack(x.get(), nullptr, &lent)), "");
  auto* const loan = reinterpret_cast<dlpack::Managed*>(lent);
  EXPECT_EQ(loan->flags, dlpack::read_only_flag);
  loan->deleter(loan);
}

TEST(CApiArguments, EachNullIsNamed) {
  const Owned<RabbetModel> model = model_on(Device::cpu());
  const Owned<RabbetOptions> options = options_of({});
  const Owned<RabbetTensor> x = tensor_with({1, 2}, {1, 2});
  Lender lender;
  float* const data = lender.values;
  RabbetTensor* const inputs[] = {x.get()};
  RabbetTensor* tensor = nullptr;
  RabbetModel* loaded = nullptr;
  RabbetStream* stream = nullptr;
  DLManagedTensorVersioned* managed = nullptr;
  RabbetInfo info{};
  const std::pair<RabbetStatus*, std::string> cases[] = {
      {rabbet_options_create(nullptr), "rabbet_options_create: options"},
      {rabbet_options_set(nullptr, "tune", "off"), "options"},
      {rabbet_options_set(options.get(), nullptr, "off"), "name"},
      {rabbet_options_set(options.get(), "tune", nullptr), "value"},
      {rabbet_stream_wrap(nullptr, nullptr, &stream), "device"},
      {rabbet_stream_wrap(nullptr, "cpu", nullptr), "stream"},
      {rabbet_stream_synchronize(nullptr), "stream"},
      {rabbet_tensor_create(nullptr, RABBET_F32, 2, row, &tensor), "f32[1,2]"},
      {rabbet_tensor_create(data, RABBET_F32, 2, nullptr, &tensor), "shape"},
      {rabbet_tensor_create(data, RABBET_F32, 2, row, nullptr), "tensor"},
      {rabbet_tensor_wrap(data, RABBET_F32, 2, row, nullptr, nullptr, &tensor), "device"},
      {rabbet_tensor_wrap(data, RABBET_F32, 2, row, nullptr, "cpu", nullptr), "tensor"},
      {rabbet_tensor_from_dlpack(nullptr, nullptr, &tensor), "managed"},
      {rabbet_tensor_from_dlpack(lender.pointer(), nullptr, nullptr), "tensor"},
      {rabbet_tensor_to_dlpack(nullptr, nullptr, &managed), "tensor"},
      {rabbet_tensor_to_dlpack(x.get(), nullptr, nullptr), "managed"},
      {rabbet_tensor_info(nullptr, &info), "tensor"},
      {rabbet_tensor_info(x.get(), nullptr), "info"},
      {rabbet_tensor_read(nullptr, nullptr, data, 8), "tensor"},
      {rabbet_tensor_read(x.get(), nullptr, nullptr, 8), "values"},
      {rabbet_tensor_copy(nullptr, x.get(), nullptr), "to"},
      {rabbet_tensor_copy(x.get(), nullptr, nullptr), "from"},
      {rabbet_model_load(nullptr, nullptr, &loaded), "path"},
      {rabbet_model_load("model.onnx", nullptr, nullptr), "model"},
      {rabbet_model_load_bytes(nullptr, 1, nullptr, &loaded), "bytes"},
      {rabbet_model_load_bytes("x", 1, nullptr, nullptr), "model"},
      {rabbet_model_check(nullptr, 1, nullptr), "bytes"},
      {rabbet_model_input(nullptr, 0, &info), "model"},
      {rabbet_model_input(model.get(), 0, nullptr), "info"},
      {rabbet_model_output(nullptr, 0, &info), "model"},
      {rabbet_model_output(model.get(), 0, nullptr), "info"},
      {rabbet_model_warm_up(nullptr, inputs, 1), "model"},
      {rabbet_model_warm_up(model.get(), nullptr, 1), "inputs"},
      {rabbet_model_run(nullptr, inputs, 1, nullptr, &tensor, 1), "model"},
      {rabbet_model_run(model.get(), &tensor, 1, nullptr, &tensor, 1), "input 0"},
      {rabbet_model_run(model.get(), inputs, 1, nullptr, nullptr, 1), "outputs"}};
  for (const auto& [status, name] : cases) {
    EXPECT_EQ(rabbet_status_code(status), RABBET_ERROR);
    EXPECT_THAT(message_of(status), testing::EndsWith(name + " is null"));
  }
  EXPECT_TRUE(tensor == nullptr && loaded == nullptr && stream == nullptr && managed == nullptr);
  EXPECT_EQ(lender.returns, 0);

  EXPECT_EQ(rabbet_status_code(nullptr), RABBET_OK);
  EXPECT_STREQ(rabbet_model_device(nullptr), "");
  EXPECT_EQ(rabbet_model_input_count(nullptr) + rabbet_model_output_count(nullptr), 0);
  rabbet_status_free(nullptr);
  rabbet_options_free(nullptr);
  rabbet_stream_free(nullptr);
  rabbet_tensor_free(nullptr);
  rabbet_model_free(nullptr);
}

TEST(CApiArguments, EachBadOneHasItsCause) {
  const Owned<RabbetModel> model = model_on(Device::cpu());
  const Owned<RabbetOptions> options = options_of({});
  const Owned<RabbetTensor> x = tensor_with({1, 2, 3}, {3});
  float data[2] = {};
  const std::int64_t negative = -2;
  RabbetTensor* const inputs[] = {x.get()};
  RabbetTensor* tensor = nullptr;
  RabbetModel* loaded = nullptr;
  RabbetStream* stream = nullptr;
  RabbetInfo info{};
  const std::string bytes = model_bytes();
  const auto load_with = [&](const char* name, const char* value) {
    return rabbet_model_load_bytes(bytes.data(), bytes.size(), options_of({{name, value}}).get(), &loaded);
  };
  const std::pair<RabbetStatus*, const char*> cases[] = {
      {rabbet_options_set(options.get(), "speed", "9"), "no option 'speed'"},
      {rabbet_options_set(options.get(), "precision", "f8"), "not one of f32, tf32, f16, bf16"},
      {rabbet_options_set(options.get(), "max_nodes", "-1"), "not a whole number"},
      {rabbet_stream_wrap(nullptr, "cpu", &stream), "CPU"},
      {rabbet_tensor_create(data, 15, 2, row, &tensor), "no dtype 15"},
      {rabbet_tensor_create(data, RABBET_F32, 33, row, &tensor), "rank is 33"},
      {rabbet_tensor_create(data, RABBET_F32, 1, &negative, &tensor), "-2"},
      {rabbet_tensor_wrap(data, RABBET_F32, 2, row, nullptr, "tpu", &tensor), "tpu"},
      {rabbet_tensor_read(x.get(), nullptr, data, sizeof data), "has 12 bytes, but 8"},
      {rabbet_tensor_copy(x.get(), tensor_with({1}, {}).get(), nullptr), "cannot copy f32[] to f32[3]"},
      {rabbet_model_load("absent.onnx", nullptr, &loaded), "absent.onnx"},
      {rabbet_model_load_bytes(bytes.data(), bytes.size() - 1, nullptr, &loaded), "cut short"},
      {load_with("device", "cuda:999"), "999"},
      {load_with("max_tensor_bytes", "4"), "max_tensor_bytes"},
      {load_with("keep_f32", "y,z"), "no node 'z'"},
      {rabbet_model_input(model.get(), 1, &info), "index is 1"},
      {rabbet_model_output(model.get(), 1, &info), "index is 1"},
      {rabbet_model_run(model.get(), inputs, 0, nullptr, &tensor, 1), "takes 1 input"},
      {rabbet_model_run(model.get(), inputs, 1, nullptr, &tensor, 2), "room for 2"},
      {rabbet_model_run(model.get(), inputs, 1, nullptr, &tensor, 1), "expects f32[batch,2], but got f32[3]"}};
  for (const auto& [status, cause] : cases) EXPECT_THAT(message_of(status), HasSubstr(cause));
  EXPECT_TRUE(tensor == nullptr && loaded == nullptr && stream == nullptr);
}

TEST(CApiCheck, FindsWhatOnlyACallWould) {
  const auto objection = [](const std::string& bytes) {
    return message_of(rabbet_model_check(bytes.data(), bytes.size(), nullptr));
  };
  EXPECT_EQ(objection(model_bytes()), "");
  EXPECT_THAT(objection(model_bytes("Blur")), HasSubstr("unsupported operator: Blur"));
  EXPECT_THAT(objection(model_bytes("Mul", field(5, field(1, "twist") + field(3, 1)))), HasSubstr("'twist'"));
  EXPECT_THAT(objection(model_bytes("Gather")), HasSubstr("must be integers"));
}

TEST(CApiProcess, TheVersionAndTheWarnings) {
  EXPECT_EQ(rabbet_version(), version());
  std::string heard;
  const auto handler = [](const char* message, void* context) { *static_cast<std::string*>(context) += message; };
  ASSERT_EQ(message_of(rabbet_set_warning_handler(handler, &heard)), "");
  detail::warn("slow");
  ASSERT_EQ(message_of(rabbet_set_warning_handler(nullptr, nullptr)), "");
  detail::warn("slower");
  EXPECT_EQ(heard, "slow");
}

using CApiFiles = ScratchTest;

TEST_F(CApiFiles, TheWeightsThatThePluginWritesMayPassProtobufsLimit) {
  const std::uint64_t size = std::uint64_t{5} << 30;
  const auto open_field = [&](int number, const std::string& head) {
    return varint(number << 3 | 2) + varint(head.size() + size) + head;
  };
  const std::string weight = varint(1 << 3) + varint(size) + field(2, 2) + field(8, "w") + open_field(9, "");
  const std::string head = field(8, field(2, 17)) + open_field(7, field(12, field(1, "w")) + open_field(5, weight));
  std::filesystem::resize_file(write(head), head.size() + size);
  EXPECT_EQ(inspect_onnx(path()).weight_bytes(), size);
}

TEST_F(CApiFiles, AnEngineFileKeepsItsOptionsUnlessTheyAreSet) {
  build_engine(write(model_bytes("MatMul")), path("engine"), {{ones({1, 2})}},
               {.precision = Precision::bf16, .tune = Tune::off, .device = Device::cpu()});
  const auto result = [&](const Owned<RabbetOptions>& options) {
    const auto model = make<RabbetModel>(rabbet_model_load, path("engine").c_str(), options.get());
    return read(run(model, tensor_with({257, 0}, {1, 2})), 1)[0];
  };
  EXPECT_EQ(result(options_of({{"device", "cpu"}})), 256);  // bf16 has 8 bits
  EXPECT_EQ(result(options_of({{"device", "cpu"}, {"precision", "f32"}})), 257);
}

}  // namespace
}  // namespace rabbet::test::c
