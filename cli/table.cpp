#include "table.h"

#include <fmt/ranges.h>

#include <utility>

#include "json.h"
#include "listing.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

TableFormat format_for(const RunFlags& flags) {
  if (flags.format != TableFormat::by_name) return flags.format;
  const std::string extension = extension_of(flags.out);
  if (flags.out.empty() || extension == ".csv") return TableFormat::csv;
  if (extension == ".jsonl" || extension == ".ndjson") return TableFormat::json_lines;
  throw BadUsage(flags.out + ": with a folder, --out names the table: end it in .csv or .jsonl, or give --format");
}

/// Quoted, and with an apostrophe before anything that a spreadsheet would take for a formula.
std::string csv_text(std::string_view text) {
  const std::size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string_view::npos && first == text.find_first_of("=+-@\t\r\n");
  std::string cell = is_formula ? "\"'" : "\"";
  for (const char character : text) cell.append(character == '"' ? 2 : 1, character);
  return cell + '"';
}

/// With the fewest digits that read back as the same values.
std::string csv_values(const Tensor& values) {
  return with_elements(
      values, [](const auto& all) { return fmt::format("{}{}", fmt::join(all, ","), all.empty() ? "" : ","); });
}

Shape widths_of(const Row& row) {
  if (!row.classes.empty()) return {std::ssize(row.classes)};
  Shape widths;
  for (const Tensor& output : row.outputs) widths.push_back(output.size());
  return widths;
}

std::string csv_cells(const Row& row) {
  std::string cells;
  for (const auto& [index, label, probability] : row.classes)
    cells += fmt::format("{},{},{:.6g},", index, csv_text(label), probability);
  for (const Tensor& output : row.outputs) cells += csv_values(output);
  return cells;
}

}  // namespace

Table::Table(const RunFlags& flags, std::vector<std::string> output_names)
    : format_(format_for(flags)), output_names_(std::move(output_names)), output_(flags.out) {}

std::string Table::objection(const std::vector<Row>& rows) const {
  if (!widths_ || widths_of(rows.front()) == *widths_) return {};
  return fmt::format("its results have {} values, but the CSV's columns are for {}: use --format jsonl",
                     to_string(widths_of(rows.front())), to_string(*widths_));
}

void Table::add(const std::string& file, const std::vector<Row>& rows) {
  if (format_ == TableFormat::csv && !widths_) start_csv(rows.front());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    output_.write(format_ == TableFormat::csv ? fmt::format("{},{},{}\n", csv_text(file), i, csv_cells(rows[i]))
                                              : json_line(file, i, rows[i], output_names_));
  }
}

void Table::add_error(const std::string& file, const std::string& error) {
  if (format_ == TableFormat::json_lines) {
    output_.write(json_line(file, error));
  } else if (widths_) {
    write_csv_error(file, error);
  } else {
    early_errors_.emplace_back(file, error);
  }
}

void Table::commit() {
  if (format_ == TableFormat::csv && !widths_) start_csv({});
  output_.commit();
}

void Table::start_csv(const Row& first) {
  std::string header = "file,row,";
  const auto add_column = [&](const std::string& name) {
    header += name + ',';
    ++result_columns_;
  };
  for (std::size_t rank = 1; rank <= first.classes.size(); ++rank) {
    for (const char* name : {"class", "label", "probability"}) add_column(fmt::format("{}_{}", name, rank));
  }
  for (std::size_t i = 0; i < first.outputs.size(); ++i) {
    for (std::int64_t k = 0; k < first.outputs[i].size(); ++k)
      add_column(csv_text(fmt::format("{}[{}]", output_names_[i], k)));
  }
  output_.write(header + "error\n");
  widths_ = widths_of(first);
  for (const auto& [file, error] : std::exchange(early_errors_, {})) write_csv_error(file, error);
}

void Table::write_csv_error(const std::string& file, const std::string& error) {
  output_.write(csv_text(file) + std::string(result_columns_ + 2, ',') + csv_text(error) + '\n');
}

}  // namespace rabbet::cli
