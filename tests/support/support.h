// What most tests need.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "rabbet/rabbet.h"
#include "support/tensors.h"

namespace rb = rabbet;

namespace rabbet::test {

inline bool has_gpu() { return Device::best().kind() == DeviceKind::cuda; }

/// For tests that need a GPU. Put "Cuda" in the suite's name, which is how the GPU tests are picked out.
class CudaTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "no GPU";
  }
  Device device = Device::best();
};

/// For tests that run on the CPU and on a GPU. Derive a suite, and instantiate it with RABBET_ON_EVERY_DEVICE.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
    device = Device::parse(GetParam());
  }
  Device device;
};

#define RABBET_ON_EVERY_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values("cpu", "cuda"), [](const auto& on) { return on.param; })

/// The message of the Error that `work` throws, or "no error".
template <class F>
std::string error_of(const F& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace rabbet::test
