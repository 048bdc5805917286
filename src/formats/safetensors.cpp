// The safetensors format: the header's length, a JSON object that describes each tensor, and their bytes.
#include "formats/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "formats/limits.h"
#include "formats/signature.h"
#include "formats/stored_tensor.h"
#include "rabbet/io.h"

namespace rabbet::detail::formats {
namespace {

using Json = nlohmann::json;
using NamedTensors = std::map<std::string, Tensor>;

constexpr std::size_t length_bytes = 8;
constexpr std::size_t longest_header = 100'000'000;
constexpr std::string_view metadata_key = "__metadata__";

struct TypeName {
  std::string_view name;
  DType dtype;
};

constexpr TypeName type_names[] = {
    {"BOOL", DType::boolean}, {"I8", DType::i8},          {"I16", DType::i16},        {"I32", DType::i32},
    {"I64", DType::i64},      {"U8", DType::u8},          {"U16", DType::u16},        {"U32", DType::u32},
    {"U64", DType::u64},      {"F16", DType::f16},        {"BF16", DType::bf16},      {"F32", DType::f32},
    {"F64", DType::f64},      {"F8_E4M3", DType::f8e4m3}, {"F8_E5M2", DType::f8e5m2},
};

struct Entry {
  std::string name;
  std::string type;
  std::optional<Shape> shape;
  std::vector<std::uint64_t> offsets;
};

/// Follows {NAME: {"dtype": TEXT, "shape": [...], "data_offsets": [BEGIN, END]}, ...} as it is parsed.
/// A tree of JSON values would let a bad header take many times its size in memory.
class HeaderReader final : public Json::json_sax_t {
 public:
  HeaderReader(const ReadLimits& limits, const std::vector<std::string_view>& wanted)
      : limits_(limits), wanted_(wanted) {}
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;

  bool key(std::string& name) override {
    if (depth_ == 1) {
      in_tensor_ = name != metadata_key;
      if (in_tensor_) entries.push_back({.name = std::move(name)});
    } else if (depth_ == 2) {
      field_ = std::move(name);
    }
    return true;
  }

  bool string(std::string& value) override {
    if (!in_tensor_ && depth_ == 2 && std::ranges::count(wanted_, field_) > 0) metadata[field_] = value;
    if (!in_field("dtype") || depth_ != 2) return other_value();
    entries.back().type = std::move(value);
    return true;
  }

  bool number_unsigned(std::uint64_t value) override {
    if (in_field("shape") && depth_ == 3) {
      Shape& shape = entries.back().shape.value();
      within(fmt::format("tensor '{}'", entries.back().name), [&] { check_rank(shape.size() + 1, limits_); });
      shape.push_back(static_cast<std::int64_t>(value));
    } else if (in_field("data_offsets") && depth_ == 3 && entries.back().offsets.size() < 2) {
      entries.back().offsets.push_back(value);
    } else {
      other_value();
    }
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (in_field("shape") && depth_ == 2) {
      entries.back().shape.emplace();
    } else if (!in_field("data_offsets") || depth_ != 2) {
      other_value();
    }
    return descend();
  }

  bool start_object(std::size_t /*size*/) override {
    if (depth_ == 1) field_.clear();
    return (depth_ < 2 || other_value()) && descend();
  }

  bool end_array() override { return --depth_, true; }
  bool end_object() override { return --depth_, true; }
  bool null() override { return other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(std::int64_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*spelling*/) override { return other_value(); }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }

  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("has a damaged header: it stops being JSON at byte {}", position);
  }

 private:
  bool in_field(std::string_view name) const { return in_tensor_ && depth_ >= 2 && field_ == name; }

  /// Anything may stand in the metadata and in unknown fields, and nowhere else.
  bool other_value() const {
    if (in_tensor_ && depth_ == 1) fail("tensor '{}': its description is not an object", entries.back().name);
    if (in_field("dtype") || in_field("shape") || in_field("data_offsets"))
      fail("tensor '{}': its {} is malformed", entries.back().name, field_);
    return true;
  }

  bool descend() {
    if (++depth_ <= limits_.max_nesting) return true;
    fail_past_limit("max_nesting", "has a header nested more than {} deep", limits_.max_nesting);
  }

  const ReadLimits& limits_;
  const std::vector<std::string_view>& wanted_;
  std::size_t depth_ = 0;
  bool in_tensor_ = false;
  std::string field_;
};

/// The file has `held` bytes of data, and `used` is where the previous tensor's ended.
TensorSpec checked_spec(const Entry& entry, std::size_t held, std::size_t& used, const ReadLimits& limits) {
  if (entry.type.empty() || !entry.shape || entry.offsets.size() != 2)
    fail("it needs a dtype, a shape and data_offsets");
  const auto* type = std::ranges::find(type_names, entry.type, &TypeName::name);
  if (type == std::end(type_names)) fail("the type {} is not supported", entry.type);
  TensorSpec spec{*entry.shape, type->dtype};
  const std::size_t needed = checked_bytes(spec, limits);

  const std::size_t begin = entry.offsets[0];
  const std::size_t end = entry.offsets[1];
  if (end < begin || end - begin != needed)
    fail("{} needs {} bytes, but its offsets are {} and {}", to_string(spec), needed, begin, end);
  if (end > held) fail("the file is cut short: the data should reach byte {}, but ends at {}", end, held);
  if (needed > 0 && begin < std::exchange(used, end)) fail("it overlaps another tensor");
  return spec;
}

std::string quoted_name(const std::string& name) {
  if (name == metadata_key) fail("the format reserves the name {}", name);
  try {
    return Json(name).dump();
  } catch (const Json::exception&) {
    fail("the name '{}' is not UTF-8", name);
  }
}

NamedTensors read_safetensors(const InputFile& file, const ReadLimits& limits) {
  NamedTensors tensors;
  for (const auto& [name, place] : read_safetensors_header(file, limits).tensors)
    fill_tensor(tensors[name] = reserve_tensor(place.spec, true), file, place.offset);
  file.check_unchanged();
  return tensors;
}

void write_safetensors(AtomicFile& file, const NamedTensors& tensors) {
  // With the widest types first, every tensor is aligned and the format's ban on gaps is kept.
  std::vector<std::pair<std::string, TensorSpec>> specs;
  for (const auto& [name, tensor] : tensors) specs.emplace_back(name, tensor.spec());
  std::ranges::stable_sort(specs, std::greater{}, [](const auto& named) { return size_of(named.second.dtype); });
  file.write(safetensors_header(specs));
  for (const auto& named : specs) write_tensor(file, tensors.at(named.first));
}

}  // namespace

bool looks_like_safetensors(const InputFile& file) {
  return file.read(length_bytes / 2, length_bytes / 2 + 1) == std::string_view("\0\0\0\0{", 5);
}

SafetensorsHeader read_safetensors_header(const InputFile& file, const ReadLimits& limits,
                                          const std::vector<std::string_view>& wanted) {
  const std::string start = file.read(0, signature_bytes);
  if (start.size() <= length_bytes || start[length_bytes] != '{') {
    fail_if_recognised(start, "a safetensors file");
    fail("is not a safetensors file");
  }
  const std::size_t header_size = from_little_endian(start.substr(0, length_bytes));
  if (header_size > file.size() - length_bytes)
    fail("is cut short: its header needs {} bytes, but it holds {}", header_size, file.size() - length_bytes);
  if (header_size > longest_header) fail("has a header of {} bytes; the format allows {}", header_size, longest_header);

  HeaderReader header(limits, wanted);
  Json::sax_parse(file.read(length_bytes, header_size), &header);
  std::ranges::sort(header.entries, {}, &Entry::offsets);

  const std::size_t data = length_bytes + header_size;
  SafetensorsHeader result{.metadata = std::move(header.metadata)};
  std::size_t used = 0;
  for (const Entry& entry : header.entries) {
    within(fmt::format("tensor '{}'", entry.name), [&] {
      if (result.tensors.contains(entry.name)) fail("it is listed twice");
      TensorSpec spec = checked_spec(entry, file.size() - data, used, limits);
      result.tensors[entry.name] = {std::move(spec), data + entry.offsets[0]};
    });
  }
  return result;
}

std::string safetensors_header(const std::vector<std::pair<std::string, TensorSpec>>& tensors,
                               const std::map<std::string, std::string>& metadata) {
  std::string header = metadata.empty() ? "{" : fmt::format(R"({{"{}":{})", metadata_key, Json(metadata).dump());
  std::size_t end = 0;
  for (const auto& [name, spec] : tensors) {
    const std::size_t bytes =
        std::accumulate(spec.shape.begin(), spec.shape.end(), size_of(spec.dtype), std::multiplies());
    const std::size_t begin = std::exchange(end, end + bytes);
    header += fmt::format(R"({}{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", header.size() > 1 ? "," : "",
                          quoted_name(name), std::ranges::find(type_names, spec.dtype, &TypeName::dtype)->name,
                          fmt::join(spec.shape, ","), begin, end);
  }
  header += "}";
  header.append(-header.size() % sizeof(double), ' ');
  return to_little_endian(header.size(), length_bytes) + header;
}

}  // namespace rabbet::detail::formats

namespace rabbet {

using namespace detail::formats;

std::map<std::string, Tensor> load_safetensors(const std::string& path, const ReadLimits& limits) {
  return within(path, [&] { return read_safetensors(InputFile(path), limits); });
}

void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors) {
  within(path, [&] {
    detail::AtomicFile file(path);
    write_safetensors(file, tensors);
    file.commit();
  });
}

}  // namespace rabbet
