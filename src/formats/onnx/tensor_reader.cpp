#include "formats/onnx/tensor_reader.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "formats/onnx/fields.h"
#include "formats/onnx/message.h"
#include "formats/onnx/packing.h"
#include "formats/signature.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

struct NamedType {
  std::string_view name;
  std::optional<DType> dtype;
  std::int64_t bits = 8;
};

/// In the order of TensorProto.DataType.
constexpr NamedType element_types[] = {
    {"undefined"},
    {"float", DType::f32},
    {"uint8", DType::u8},
    {"int8", DType::i8},
    {"uint16", DType::u16},
    {"int16", DType::i16},
    {"int32", DType::i32},
    {"int64", DType::i64},
    {"string"},
    {"bool", DType::boolean},
    {"float16", DType::f16},
    {"double", DType::f64},
    {"uint32", DType::u32},
    {"uint64", DType::u64},
    {"complex64"},
    {"complex128"},
    {"bfloat16", DType::bf16},
    {"float8e4m3fn", DType::f8e4m3},
    {"float8e4m3fnuz"},
    {"float8e5m2", DType::f8e5m2},
    {"float8e5m2fnuz"},
    {"uint4", DType::u8, 4},
    {"int4", DType::i8, 4},
    {"float4e2m1"},
    {"float8e8m0"},
    {"uint2", DType::u8, 2},
    {"int2", DType::i8, 2},
    {"float6e2m3"},
    {"float6e3m2"},
};

std::pair<std::string_view, std::string_view> read_entry(std::string_view bytes) {
  std::pair<std::string_view, std::string_view> entry;
  for (Message<EntryField> message(bytes); message.next();) {
    if (message.field() == EntryField::key) {
      entry.first = message.bytes();
    } else if (message.field() == EntryField::value) {
      entry.second = message.bytes();
    }
  }
  return entry;
}

/// The field that lists a type's values when they are not raw bytes. Narrow floats are listed as their bits, and
/// packed integers as their bytes.
TensorField list_field(DType dtype) {
  switch (dtype) {
    case DType::f32: return TensorField::float_data;
    case DType::f64: return TensorField::double_data;
    case DType::i64: return TensorField::int64_data;
    case DType::u32:
    case DType::u64: return TensorField::uint64_data;
    default: return TensorField::int32_data;
  }
}

/// Appends the values that the current field lists, as raw bytes.
void append_list(Message<TensorField>& message, DType dtype, std::string& raw) {
  if (message.field() != list_field(dtype)) return;
  const std::size_t width = size_of(dtype);
  const auto append = [&](auto value) {
    raw.append(reinterpret_cast<const char*>(&value), std::min(width, sizeof value));
  };
  switch (dtype) {
    case DType::f32: message.each<float>(append); break;
    case DType::f64: message.each<double>(append); break;
    default: message.each<std::int64_t>(append);
  }
}

std::size_t parse_byte_count(std::string_view digits, std::string_view what) {
  std::size_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  if (error != std::errc{} || end != digits.data() + digits.size())
    fail("its {} '{}' is not a count of bytes", what, digits);
  return count;
}

}  // namespace

ElementType element_type(std::int64_t code) {
  if (code < 0 || code >= std::ssize(element_types)) fail("the element type number {} is unknown", code);
  const NamedType& type = element_types[code];
  if (!type.dtype) fail("the element type {} is not supported", type.name);
  return {*type.dtype, type.bits};
}

DType dtype_from_onnx(std::int64_t code) {
  const ElementType type = element_type(code);
  if (type.bits < 8) fail("the element type {} is not supported here", element_types[code].name);
  return type.dtype;
}

bool is_supported_type(std::int64_t code) {
  return code >= 0 && code < std::ssize(element_types) && element_types[code].dtype;
}

struct TensorReader::Description {
  std::string_view name;
  std::int64_t type = 0;
  Shape shape;
  std::optional<std::string_view> raw;
  std::vector<std::string_view> left_in_file;
  bool segmented = false;
  bool external = false;
  std::string_view location;
  std::string_view offset = "0";
  std::optional<std::string_view> length;
};

TensorReader::Description TensorReader::describe(std::string_view bytes) {
  Description tensor;
  // One axis past the limit is enough to refuse the tensor, which waits until its name is known.
  const auto add_axis = [&](std::int64_t size) {
    if (formats::is_allowed_rank(tensor.shape.size())) tensor.shape.push_back(size);
  };
  for (Message<TensorField> message(bytes); message.next();) {
    switch (message.field()) {
      case TensorField::name: tensor.name = message.bytes(); break;
      case TensorField::data_type: tensor.type = message.number<std::int64_t>(); break;
      case TensorField::dims: message.each<std::int64_t>(add_axis); break;
      case TensorField::raw_data: tensor.raw = message.bytes(); break;
      case TensorField::left_in_file: tensor.left_in_file.push_back(message.bytes()); break;
      case TensorField::segment: tensor.segmented = true; break;
      case TensorField::data_location: tensor.external = message.number<std::int64_t>() == 1; break;
      case TensorField::external_data: {
        const auto [key, value] = read_entry(message.bytes());
        if (key == "location") tensor.location = value;
        if (key == "offset") tensor.offset = value;
        if (key == "length") tensor.length = value;
        break;
      }
      default: break;
    }
  }
  return tensor;
}

/// A file may hold this field too, so it is checked like any other.
LeftInFile TensorReader::place_of(std::string_view field) const {
  LeftInFile place{};
  if (field.size() != sizeof place) throw Malformed();
  std::memcpy(&place, field.data(), sizeof place);
  if (place.begin > place.value || place.value > place.end || place.end > file_.size()) throw Malformed();
  return place;
}

Tensor TensorReader::reserve(const TensorSpec& spec) const {
  if (reads_values_) return formats::reserve_tensor(spec, true);
  static std::uint64_t zero = 0;
  return wrap(&zero, spec.shape, spec.dtype, Device::cpu(), {.strides = Strides(spec.shape.size()), .read_only = true});
}

Tensor TensorReader::claim(Claims& claims, std::size_t offset, const TensorSpec& spec, std::size_t needed) const {
  Tensor& tensor = claims.tensors[{offset, to_string(spec)}];
  if (tensor.defined()) return tensor;
  claims.bytes += needed;
  if (claims.bytes / 4 > claims.size) fail("tensors overlap, and claim far more than the file holds");
  return tensor = reserve(spec);
}

Tensor TensorReader::read_inline(std::string_view message, const Description& description, const TensorSpec& spec,
                                 std::size_t needed) {
  const auto check_size = [&](std::size_t held) {
    if (held != needed) fail("{} needs {} bytes, but it holds {}", to_string(spec), needed, held);
  };
  for (const std::string_view field : description.left_in_file) {
    const LeftInFile place = place_of(field);
    if (static_cast<TensorField>(place.field) != TensorField::raw_data) continue;
    check_size(place.end - place.value);
    return claim(own_, place.value, spec, needed);
  }
  std::string listed;
  for (Message<TensorField> fields(message); !description.raw && fields.next();) {
    if (fields.field() != TensorField::left_in_file) {
      append_list(fields, spec.dtype, listed);
      continue;
    }
    const LeftInFile place = place_of(fields.bytes());
    own_.bytes += place.end - place.begin;
    if (own_.bytes > file_.size()) throw Malformed();
    const std::string bytes = file_.read(place.begin, place.end - place.begin);
    for (Message<TensorField> list(bytes); list.next();) append_list(list, spec.dtype, listed);
  }
  const std::string_view bytes = description.raw.value_or(listed);
  check_size(bytes.size());
  Tensor tensor = reserve(spec);
  if (reads_values_) formats::fill_tensor(tensor, bytes);
  return tensor;
}

Tensor TensorReader::read_external(const Description& description, const TensorSpec& spec, std::size_t needed) {
  const std::size_t offset = parse_byte_count(description.offset, "offset");
  if (description.length && parse_byte_count(*description.length, "length") != needed)
    fail("{} needs {} bytes, but its length is {}", to_string(spec), needed, *description.length);
  Claims*& claims = locations_[description.location];
  if (claims == nullptr) {
    const std::string path = files_.name_of(description.location);
    const formats::InputFile file = files_.open(path);
    if (const std::string start = file.read(0, formats::signature_bytes); start.starts_with(formats::lfs_signature))
      formats::fail_if_recognised(start, "the weights");
    claims = &external_.try_emplace(path, Claims{file.stamp(), file.size()}).first->second;
  }
  const std::size_t held = claims->size;
  if (offset > held || needed > held - offset)
    fail("is cut short: {} needs {} bytes at offset {}, but it holds {}", to_string(spec), needed, offset, held);
  return claim(*claims, offset, spec, needed);
}

TensorReader::Stored TensorReader::read(std::string_view message) {
  const Description tensor = describe(message);
  Packing packing;
  const auto read_values = [&] {
    if (tensor.segmented) fail("tensors in segments are not supported");
    const ElementType type = element_type(tensor.type);
    TensorSpec spec{tensor.shape, type.dtype};
    if (type.bits < 8) {
      formats::checked_bytes(spec, limits_);
      packing = {type.bits, std::exchange(spec.shape, packed_shape(spec.shape, type.bits))};
    }
    const std::size_t needed = formats::checked_bytes(spec, limits_);
    if (!tensor.external) return read_inline(message, tensor, spec, needed);
    return within(fmt::format("external data '{}'", tensor.location),
                  [&] { return read_external(tensor, spec, needed); });
  };
  return {tensor.name, within(fmt::format("tensor '{}'", tensor.name), read_values), packing};
}

std::vector<std::string> TensorReader::finish() {
  const auto fill = [&](const formats::InputFile& file, const Claims& claims) {
    for (const auto& [place, tensor] : claims.tensors) {
      if (reads_values_) formats::fill_tensor(tensor, file, place.first);
    }
    file.check_unchanged(claims.stamp);
  };
  std::vector<std::string> paths;
  for (const auto& file : external_) {
    within(fmt::format("external data '{}'", file.first), [&] { fill(files_.open(file.first), file.second); });
    paths.push_back(file.first);
  }
  fill(file_, own_);
  return paths;
}

}  // namespace rabbet::detail::onnx
