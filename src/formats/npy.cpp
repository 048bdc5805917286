// NumPy's format: a signature, a version, the header's length, a Python dict that describes the array, and its bytes.
#include <algorithm>
#include <charconv>
#include <numeric>
#include <optional>
#include <utility>

#include "api/tensor_impl.h"
#include "formats/failure.h"
#include "formats/signature.h"
#include "formats/stored_tensor.h"
#include "rabbet/io.h"
#include "rabbet/views.h"

namespace rabbet::detail::formats {
namespace {

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr TypeCode type_codes[] = {
    {"b1", DType::boolean}, {"i1", DType::i8},  {"i2", DType::i16}, {"i4", DType::i32},
    {"i8", DType::i64},     {"u1", DType::u8},  {"u2", DType::u16}, {"u4", DType::u32},
    {"u8", DType::u64},     {"f2", DType::f16}, {"f4", DType::f32}, {"f8", DType::f64},
};

struct Header {
  TensorSpec spec;
  bool big_endian = false;
  bool column_major = false;
};

/// Reads {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)} in any order and spacing.
class HeaderParser {
 public:
  HeaderParser(std::string_view source, const ReadLimits& limits) : rest_(source), limits_(limits) {}

  Header parse() {
    std::optional<std::string_view> type;
    std::optional<bool> column_major;
    std::optional<Shape> shape;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        if (accept("[")) fail("holds records, not plain numbers");
        type = string();
      } else if (key == "fortran_order") {
        column_major = boolean();
      } else if (key == "shape") {
        shape = tuple();
      } else {
        fail("has a damaged header: unknown key '{}'", key.substr(0, 40));
      }
      accept(",");
    }
    if (!type || !column_major || !shape) fail("has a damaged header: it needs 'descr', 'fortran_order' and 'shape'");
    return {{*shape, dtype_named(*type)}, type->starts_with('>'), *column_major};
  }

 private:
  static DType dtype_named(std::string_view type) {
    const std::string_view code = type.substr(type.find_first_of("<>|=") == 0 ? 1 : 0);
    const auto* found = std::ranges::find(type_codes, code, &TypeCode::code);
    if (found != std::end(type_codes)) return found->dtype;
    if (code.starts_with('O')) fail("holds pickled Python objects, not plain numbers");
    fail("has the type '{}'; only bool, integers, and floats of 16 to 64 bits are supported", type.substr(0, 40));
  }

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("has a damaged header: expected {}", token);
  }

  std::string_view string() {
    const bool double_quoted = accept("\"");
    if (!double_quoted) expect("'");
    const std::string_view quote = double_quoted ? "\"" : "'";
    const std::string_view contents = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(contents.size());
    expect(quote);
    return contents;
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  Shape tuple() {
    Shape sizes;
    expect("(");
    while (!accept(")")) {
      check_rank(sizes.size() + 1, limits_);
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc{}) fail("has a damaged header: expected a size");
      rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
      accept("L");  // Python 2's long integers.
      accept(",");
    }
    return sizes;
  }

  std::string_view rest_;
  const ReadLimits& limits_;
};

void swap_bytes(const Tensor& tensor) {
  const std::size_t width = size_of(tensor.dtype());
  std::byte* element = impl_of(tensor).data;
  for (std::int64_t left = tensor.size(); left > 0; --left, element += width) std::reverse(element, element + width);
}

Tensor reverse_axes(const Tensor& tensor) {
  Axes order(tensor.shape().size());
  std::iota(order.rbegin(), order.rend(), 0);
  return contiguous(permute(tensor, order));
}

Tensor read_npy(const InputFile& file, const ReadLimits& limits) {
  if (const std::string start = file.read(0, signature_bytes); !start.starts_with(npy_signature)) {
    fail_if_recognised(start, "a .npy file");
    fail("is not a .npy file");
  }
  std::size_t offset = npy_signature.size();
  const auto take = [&](std::size_t count) {
    if (count > file.size() - offset) fail("is cut short in its header");
    constexpr std::size_t longest_header = 1 << 16;  // a plain array's has only padding past this
    return file.read(std::exchange(offset, offset + count), std::min(count, longest_header));
  };
  const int version = static_cast<unsigned char>(take(2).front());
  if (version < 1 || version > 3) fail("has .npy version {}; versions 1 to 3 are supported", version);
  Header header = HeaderParser(take(from_little_endian(take(version == 1 ? 2 : 4))), limits).parse();

  const std::size_t needed = checked_bytes(header.spec, limits);
  if (file.size() - offset < needed)
    fail("is cut short: {} needs {} bytes, but it holds {}", to_string(header.spec), needed, file.size() - offset);
  if (header.column_major) std::ranges::reverse(header.spec.shape);
  const Tensor stored = reserve_tensor(header.spec, false);
  fill_tensor(stored, file, offset);
  file.check_unchanged();
  if (header.big_endian) swap_bytes(stored);
  return header.column_major ? reverse_axes(stored) : stored;
}

std::string npy_header(const TensorSpec& spec) {
  const auto* type = std::ranges::find(type_codes, spec.dtype, &TypeCode::dtype);
  if (type == std::end(type_codes)) fail(".npy has no {}: cast to f32, or use safetensors", to_string(spec.dtype));
  std::string sizes;
  for (const std::int64_t size : spec.shape) sizes += fmt::format("{},", size);
  std::string dict = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({})}}",
                                 size_of(spec.dtype) == 1 ? "|" : "<", type->code, sizes);

  constexpr std::string_view version("\1\0", 2);
  constexpr std::size_t alignment = 64;
  const std::size_t unpadded = npy_signature.size() + version.size() + 2 + dict.size();
  dict.append(alignment - unpadded % alignment, ' ').back() = '\n';
  return fmt::format("{}{}{}{}", npy_signature, version, to_little_endian(dict.size(), 2), dict);
}

}  // namespace
}  // namespace rabbet::detail::formats

namespace rabbet {

using namespace detail::formats;

Tensor load_npy(const std::string& path, const ReadLimits& limits) {
  return within(path, [&] { return read_npy(InputFile(path), limits); });
}

void save_npy(const std::string& path, const Tensor& tensor) {
  within(path, [&] {
    detail::AtomicFile file(path);
    file.write(npy_header(tensor.spec()));
    write_tensor(file, tensor);
    file.commit();
  });
}

}  // namespace rabbet
