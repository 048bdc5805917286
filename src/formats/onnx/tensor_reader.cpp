#include "formats/onnx/tensor_reader.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <optional>

#include "formats/onnx/message.h"
#include "formats/signature.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

namespace fs = std::filesystem;

enum class TensorField : std::uint32_t {
  dims = 1,
  data_type = 2,
  segment = 3,
  float_data = 4,
  int32_data = 5,
  int64_data = 7,
  name = 8,
  raw_data = 9,
  double_data = 10,
  uint64_data = 11,
  external_data = 13,
  data_location = 14,
};
enum class EntryField : std::uint32_t { key = 1, value = 2 };

struct ElementType {
  std::string_view name;
  std::optional<DType> dtype;
};

/// In the order of TensorProto.DataType.
constexpr ElementType element_types[] = {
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
    {"float8e4m3fn"},
    {"float8e4m3fnuz"},
    {"float8e5m2"},
    {"float8e5m2fnuz"},
    {"uint4"},
    {"int4"},
    {"float4e2m1"},
    {"float8e8m0"},
    {"uint2"},
    {"int2"},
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

/// The field that lists a type's values when they are not raw bytes. The narrow floats are listed as their bits.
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

/// The listed values as raw bytes.
std::string read_list(std::string_view bytes, DType dtype) {
  std::string raw;
  const std::size_t width = size_of(dtype);
  const auto append = [&](auto value) {
    raw.append(reinterpret_cast<const char*>(&value), std::min(width, sizeof value));
  };
  for (Message<TensorField> message(bytes); message.next();) {
    if (message.field() != list_field(dtype)) continue;
    switch (dtype) {
      case DType::f32: message.each<float>(append); break;
      case DType::f64: message.each<double>(append); break;
      default: message.each<std::int64_t>(append);
    }
  }
  return raw;
}

std::size_t parse_byte_count(std::string_view digits, std::string_view what) {
  std::size_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  if (error != std::errc{} || end != digits.data() + digits.size())
    fail("its ", what, " '", digits, "' is not a count of bytes");
  return count;
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first == folder.end();
}

/// A model from a stranger must not make Rabbet read, and perhaps output, any other file of the machine.
std::string external_path(const fs::path& model, std::string_view location) {
  if (location.empty() || location.find('\0') != std::string_view::npos) fail("that is not a file name");
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.is_absolute() || *relative.begin() == "..") fail("that is outside the model's folder");

  std::error_code error;
  const fs::path named_folder = fs::canonical(fs::absolute(model, error).parent_path(), error);
  const fs::path real_folder = fs::canonical(model, error).parent_path();
  // A link to a model leaves its data behind. A download cache links both into one store.
  fs::path file = fs::canonical(named_folder / relative, error);
  if (error) file = fs::canonical(real_folder / relative, error);
  if (error) fail("cannot open: ", error.message());
  if (!is_inside(file, named_folder) && !is_inside(file, real_folder)) fail("that links outside the model's folder");
  return file.string();
}

}  // namespace

DType dtype_from_onnx(std::int64_t code) {
  if (code < 0 || code >= std::ssize(element_types)) fail("the element type number ", code, " is unknown");
  const ElementType& type = element_types[code];
  if (!type.dtype) fail("the element type ", type.name, " is not supported");
  return *type.dtype;
}

struct TensorReader::Description {
  std::string_view name;
  std::int64_t type = 0;
  Shape shape;
  std::optional<std::string_view> raw;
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

Tensor TensorReader::read_external(const Description& description, const TensorSpec& spec, std::size_t needed) {
  const std::size_t offset = parse_byte_count(description.offset, "offset");
  if (description.length && parse_byte_count(*description.length, "length") != needed) {
    fail(to_string(spec), " needs ", needed, " bytes, but its length is ", *description.length);
  }
  auto& file = external_files_[description.location];
  if (!file) file = std::make_shared<const formats::MappedFile>(external_path(path_, description.location));

  const std::string_view bytes = file->bytes();
  if (bytes.starts_with(formats::lfs_signature)) formats::fail_if_recognised(bytes, "the weights");
  if (offset > bytes.size() || needed > bytes.size() - offset) {
    fail("is cut short: ", to_string(spec), " needs ", needed, " bytes at offset ", offset, ", but it holds ",
         bytes.size());
  }
  return formats::view_tensor(bytes.substr(offset, needed), spec, file);
}

std::pair<std::string_view, Tensor> TensorReader::read(std::string_view message) {
  const Description tensor = describe(message);
  const auto read_values = [&] {
    if (tensor.segmented) fail("tensors in segments are not supported");
    const TensorSpec spec{tensor.shape, dtype_from_onnx(tensor.type)};
    const std::size_t needed = formats::checked_bytes(spec, limits_);
    if (tensor.external) {
      return within(text("external data '", tensor.location, "'"), [&] { return read_external(tensor, spec, needed); });
    }
    const auto listed = tensor.raw ? nullptr : std::make_shared<const std::string>(read_list(message, spec.dtype));
    const std::string_view bytes = listed ? *listed : *tensor.raw;
    if (bytes.size() != needed) fail(to_string(spec), " needs ", needed, " bytes, but it holds ", bytes.size());
    return formats::view_tensor(bytes, spec, listed ? std::shared_ptr<const void>(listed) : file_);
  };
  return {tensor.name, within(text("tensor '", tensor.name, "'"), read_values)};
}

}  // namespace rabbet::detail::onnx
