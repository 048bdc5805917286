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
  std::string json_fields(const Row& row) const;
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
