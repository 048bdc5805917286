// Writes the importer's table, for tests/python/operator_page.py.
#include "formats/onnx/registry.h"
#include "ops/export.h"

namespace rabbet::test {
namespace {

TEST(DISABLED_Export, OperatorTable) {
  std::ofstream table = export_file("operators.tsv");
  for (const auto& [title, rows] : detail::onnx::operator_families()) {
    for (const auto& row : rows) table << title << '\t' << row.type << '\t' << row.since << '\n';
  }
  EXPECT_TRUE(table.flush());
}

}  // namespace
}  // namespace rabbet::test
