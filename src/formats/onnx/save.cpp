// Writing a model: its outline as it was read, with each tensor's values put back.
#include <algorithm>
#include <filesystem>
#include <iterator>
#include <protozero/pbf_writer.hpp>
#include <random>

#include "formats/onnx/editing.h"
#include "formats/onnx/fields.h"
#include "formats/onnx/message.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_protobuf = INT32_MAX;
/// Other readers need the small ones, such as shapes, before they open any external data.
constexpr std::size_t smallest_external = 1024;
constexpr std::size_t external_alignment = 64;
constexpr std::size_t tag_digits = 16;

/// A file's bytes, with its tensors left where they are until it is written.
class Pieces {
 public:
  std::size_t size() const { return size_; }

  void add(std::string_view bytes) {
    if (pieces_.empty() || pieces_.back().second.defined()) pieces_.emplace_back();
    pieces_.back().first += bytes;
    size_ += bytes.size();
  }

  void add(const Tensor& tensor) {
    add("");
    pieces_.back().second = tensor;
    size_ += tensor.size() * size_of(tensor.dtype());
  }

  void add_field(std::uint32_t number, Pieces inner) {
    std::string head;
    protozero::write_varint(std::back_inserter(head),
                            number << 3 | static_cast<std::uint32_t>(protozero::pbf_wire_type::length_delimited));
    protozero::write_varint(std::back_inserter(head), inner.size_);
    add(head);
    std::ranges::move(inner.pieces_, std::back_inserter(pieces_));
    size_ += inner.size_;
  }

  void write(AtomicFile& file) const {
    for (const auto& [bytes, tensor] : pieces_) {
      file.write(bytes);
      if (tensor.defined()) formats::write_tensor(file, tensor);
    }
  }

 private:
  std::vector<std::pair<std::string, Tensor>> pieces_;
  std::size_t size_ = 0;
};

/// Calls `visit` with each field's number, all its bytes, and its contents if it may be a message.
template <class Visit>
void each_field(std::string_view message, Visit visit) {
  protozero::pbf_reader reader(message.data(), message.size());
  for (const char* begin = message.data(); reader.next(); begin = reader.data().data()) {
    const std::uint32_t number = reader.tag();
    protozero::data_view inner;
    if (reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      inner = reader.get_view();
    } else {
      reader.skip();
    }
    visit(number, std::string_view(begin, reader.data().data()), std::string_view(inner.data(), inner.size()));
  }
}

bool is_any_of(std::uint32_t number, std::initializer_list<TensorField> fields) {
  return std::ranges::count(fields, static_cast<TensorField>(number)) > 0;
}

class Rewriter {
 public:
  /// With no `location`, all values go in the model.
  Rewriter(const ModelImpl& source, const TensorSites& sites, std::string location)
      : sites_(sites), location_(std::move(location)) {
    model = message(*source.outline);
  }

  Pieces model;
  Pieces data;

 private:
  /// It enters only the fields that lead to a tensor, so the reader's limit on nesting holds here too.
  Pieces message(std::string_view bytes) {
    Pieces pieces;
    each_field(bytes, [&](std::uint32_t number, std::string_view whole, std::string_view inner) {
      const auto next = inner.empty() ? sites_.end() : sites_.lower_bound(inner.data());
      if (next == sites_.end() || next->first >= inner.data() + inner.size()) {
        pieces.add(whole);
      } else if (next->first != inner.data()) {
        pieces.add_field(number, message(inner));
      } else if (next->second.values.defined()) {
        pieces.add_field(number, tensor(next->second));
      } else if (next->second.owner != nullptr && is_whole(inner)) {  // nothing reads those that are dropped
        pieces.add(whole);
      }
    });
    return pieces;
  }

  static bool is_whole(std::string_view tensor) {
    bool whole = true;
    each_field(tensor, [&](std::uint32_t number, std::string_view /*all*/, std::string_view /*inner*/) {
      whole &= !is_any_of(number, {TensorField::left_in_file, TensorField::external_data});
    });
    return whole;
  }

  Pieces tensor(const TensorSite& site) {
    using enum TensorField;
    Pieces pieces;
    each_field(site.message, [&](std::uint32_t number, std::string_view whole, std::string_view /*inner*/) {
      if (!is_any_of(number, {raw_data, float_data, double_data, int32_data, int64_data, uint64_data, external_data,
                              data_location, left_in_file}))
        pieces.add(whole);
    });
    const std::size_t bytes = site.values.size() * size_of(site.values.dtype());
    if (location_.empty() || bytes < smallest_external) {
      Pieces values;
      values.add(site.values);
      pieces.add_field(static_cast<std::uint32_t>(raw_data), std::move(values));
      return pieces;
    }
    data.add(std::string(-data.size() % external_alignment, '\0'));
    std::string place;
    protozero::pbf_writer writer(place);
    for (const auto& [key, value] : {std::pair("location", location_), std::pair("offset", std::to_string(data.size())),
                                     std::pair("length", std::to_string(bytes))}) {
      protozero::pbf_writer entry(writer, static_cast<std::uint32_t>(external_data));
      entry.add_string(static_cast<std::uint32_t>(EntryField::key), key);
      entry.add_string(static_cast<std::uint32_t>(EntryField::value), value);
    }
    writer.add_enum(static_cast<std::uint32_t>(data_location), 1);
    pieces.add(place);
    data.add(site.values);
    return pieces;
  }

  const TensorSites& sites_;
  std::string location_;
};

/// Two files cannot be replaced at once, so each save's data has a new name, and the model's rename switches to it.
std::string new_data_name(const fs::path& model) {
  std::random_device random;
  return fmt::format("{}.{:0{}x}.data", model.filename().native(),
                     std::uniform_int_distribution<std::uint64_t>()(random), tag_digits);
}

/// What an earlier save wrote for the model that is there now. Any other data may be shared with other models.
std::vector<fs::path> earlier_data(const fs::path& model, const ReadLimits& limits) {
  std::vector<fs::path> own;
  try {
    const std::string stem = model.filename().native() + '.';
    for (const fs::path file : inspect_onnx(model, limits).files()) {
      const std::string name = file.filename();
      if (name.starts_with(stem) &&
          name.find_first_not_of("0123456789abcdef", stem.size()) == stem.size() + tag_digits &&
          name.substr(stem.size() + tag_digits) == ".data" && file.parent_path() == model.parent_path())
        own.push_back(file);
    }
  } catch (const Error&) {
    return {};  // there is no model
  }
  return own;
}

/// A new file, which goes again unless it is kept.
class DataFile {
 public:
  explicit DataFile(fs::path path) : path_(std::move(path)) {}
  DataFile(const DataFile&) = delete;
  DataFile& operator=(const DataFile&) = delete;
  ~DataFile() {
    if (std::error_code ignored; !is_kept_) fs::remove(path_, ignored);
  }

  /// It is as private as the model that it will serve.
  void write(const Pieces& data, const fs::path& model) {
    AtomicFile(path_).commit(false);
    std::error_code ignored;
    if (const fs::file_status old = fs::status(model, ignored); fs::exists(old))
      fs::permissions(path_, old.permissions(), ignored);
    AtomicFile file(path_);
    data.write(file);
    file.commit();
  }

  void keep() { is_kept_ = true; }

 private:
  fs::path path_;
  bool is_kept_ = false;
};

}  // namespace

void save_model(const std::string& path, const ModelImpl& model, const TensorSites& sites,
                std::optional<bool> external_data) {
  std::error_code ignored;
  for (std::size_t i = 1; i < model.files.size(); ++i) {
    if (fs::equivalent(model.files[i], path, ignored)) fail("is the model's external data, which it must not replace");
  }
  AtomicFile file(path);
  const fs::path folder = fs::canonical(fs::absolute(path, ignored).parent_path(), ignored);
  const fs::path target = fs::weakly_canonical(folder / fs::path(path).filename(), ignored);
  const bool is_external = external_data
                               ? *external_data
                               : model.files.size() > 1 || Rewriter(model, sites, "").model.size() > largest_protobuf;
  const std::string location = new_data_name(target);
  const Rewriter rewritten(model, sites, is_external ? location : "");
  if (rewritten.model.size() > largest_protobuf)
    fail("would take {} bytes, and other readers stop at 2 GB: save it with external data", rewritten.model.size());

  DataFile data(folder / location);
  if (rewritten.data.size() > 0) {
    if (target.parent_path() != folder)
      fail("links to another folder, and external data can lie in only one: save to {}", target.native());
    data.write(rewritten.data, target);
  }
  const std::vector<fs::path> earlier = earlier_data(target, model.limits);
  rewritten.model.write(file);
  file.commit();
  data.keep();
  for (const fs::path& old : earlier) fs::remove(old, ignored);
}

}  // namespace rabbet::detail::onnx
