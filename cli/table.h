// A folder's results as CSV or JSON Lines.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "classes.h"
#include "commands.h"
#include "output.h"

namespace rabbet::cli {

/// One row of one file's results: its likeliest classes, or else its part of each output.
struct Row {
  std::vector<Likelihood> classes;
  std::vector<Tensor> outputs;
};

/// Calls `use` with a vector of the values, in a type that holds them and shows no more digits than they have.
template <class Use>
auto with_elements(const Tensor& values, const Use& use) {
  switch (values.dtype()) {
    case DType::boolean: return use(values.to_vector<bool>());
    case DType::u64: return use(values.to_vector<std::uint64_t>());
    case DType::f64: return use(values.to_vector<double>());
    default:
      return is_floating(values.dtype()) ? use(values.to_vector<float>()) : use(values.to_vector<std::int64_t>());
  }
}

class Table {
 public:
  /// Goes to `flags.out`, or to standard output.
  Table(const RunFlags& flags, std::vector<std::string> output_names);

  /// Why the table cannot hold these rows, or nothing if it can.
  std::string objection(const std::vector<Row>& rows) const;
  void add(const std::string& file, const std::vector<Row>& rows);
  void add_error(const std::string& file, const std::string& error);
  void commit();

 private:
  void start_csv(const Row& first);
  void write_csv_error(const std::string& file, const std::string& error);

  TableFormat format_;
  std::vector<std::string> output_names_;
  Output output_;

  // A CSV file's columns follow its first result, and errors before that wait for it.
  std::optional<Shape> widths_;
  std::size_t result_columns_ = 0;
  std::vector<std::pair<std::string, std::string>> early_errors_;
};

}  // namespace rabbet::cli
