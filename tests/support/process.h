#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

namespace rabbet::test {

/// Runs the current test again in a new process, which it can tell by `assignments` ("A=1 B=2") to its environment.
inline bool passes_in_a_new_process(const std::string& assignments) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string command = assignments + " GTEST_TOTAL_SHARDS=1 GTEST_SHARD_INDEX=0 /proc/" +
                              std::to_string(getpid()) +
                              "/exe --gtest_brief=1 --gtest_filter=" + test.test_suite_name() + '.' + test.name();
  return std::system(command.c_str()) == 0;  // NOLINT(bugprone-command-processor): the test wrote every word of it
}

}  // namespace rabbet::test
