// Writes the cases for tests/python/test_reference.py.
#include "ops/export.h"

#include "core/text.h"
#include "ops/cases.h"

namespace rabbet::test {
namespace {

using detail::cat;

/// cases.jsonl has a line a case. values.bin holds the arguments and then the results of each, row-major.
TEST(DISABLED_Export, Cases) {
  std::ofstream index = export_file("cases.jsonl");
  std::ofstream values = export_file("values.bin");
  const auto write = [&](const std::vector<Array>& arrays) {
    std::vector<std::string> specs;
    for (const Array& array : arrays) {
      values.write(reinterpret_cast<const char*>(array.bytes.data()), std::ssize(array.bytes));
      specs.push_back(cat("[\"", array.spec.dtype, "\",", array.spec.shape, ']'));
    }
    return cat('[', detail::join(specs, ","), ']');
  };
  for (const Case& item : all_cases()) {
    std::vector<Array> arguments;
    for (const Argument& argument : item.arguments) arguments.push_back(values_of(argument, arguments.size()));
    index << R"({"family":")" << item.family << R"(","name":")" << to_string(item) << R"(","expression":")"
          << item.meaning.text << R"(","accuracy":)" << static_cast<int>(item.accuracy);
    index << R"(,"arguments":)" << write(arguments);
    index << R"(,"results":)" << write(expected_results(item)) << "}\n";
  }
  EXPECT_TRUE(index.flush() && values.flush());
}

/// Each line has two types and the type of their sum.
TEST(DISABLED_Export, Promotions) {
  std::ofstream table = export_file("promotions.txt");
  constexpr int types = static_cast<int>(DType::f64) + 1;
  for (int pair = 0; pair < types * types; ++pair) {
    const auto a = static_cast<DType>(pair / types);
    const auto b = static_cast<DType>(pair % types);
    EXPECT_EQ((ones({2}, a) + ones({2}, b)).dtype(), promote(a, b));
    table << cat(a, ' ', b, ' ', promote(a, b), '\n');
  }
  EXPECT_TRUE(table.flush());
}

}  // namespace
}  // namespace rabbet::test
