// Changes one field of a protocol buffer, and mends the lengths around it. Few changes to its bytes would get past the
// parser, and hardly any could turn a small number into a large one.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <protozero/buffer_string.hpp>
#include <protozero/exception.hpp>
#include <protozero/varint.hpp>
#include <random>
#include <string>
#include <string_view>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace {

enum class Wire : std::uint8_t { varint = 0, fixed64 = 1, sized = 2, fixed32 = 5 };

struct Field {
  std::uint64_t key;
  std::string_view bytes;  ///< Without the key and the length.

  Wire wire() const { return static_cast<Wire>(key % 8); }
};

using Fields = std::vector<Field>;

std::string varint(std::uint64_t value) {
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, value);
  return bytes;
}

/// Empty unless the bytes are a message. With no schema, a name or a tensor's data may pass for one.
Fields parse(std::string_view message) try {
  Fields fields;
  for (const char *at = message.begin(), *end = message.end(); at != end;) {
    Field field{protozero::decode_varint(&at, end)};
    std::size_t size = field.wire() == Wire::fixed64 ? 8 : 4;
    if (field.wire() == Wire::sized) {
      size = protozero::decode_varint(&at, end);
    } else if (field.wire() == Wire::varint) {
      const char* after = at;
      protozero::skip_varint(&after, end);
      size = after - at;
    } else if (field.wire() != Wire::fixed32 && field.wire() != Wire::fixed64) {
      return {};
    }
    if (field.key < 8 || size > end - at) return {};
    field.bytes = {at, size};
    fields.push_back(field);
    at += size;
  }
  return fields;
} catch (const protozero::exception&) {
  return {};
}

std::string encode(const Fields& fields) {
  std::string message;
  for (const Field& field : fields) {
    message += varint(field.key);
    if (field.wire() == Wire::sized) message += varint(field.bytes.size());
    message += field.bytes;
  }
  return message;
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::string mutated(Fields fields) {
    // A longer field holds more to change, but a tensor's data should not get every turn.
    std::vector<std::size_t> weights;
    for (const Field& field : fields) weights.push_back(std::min<std::size_t>(field.bytes.size() + 2, 100));
    const auto chosen = fields.begin() + std::discrete_distribution(weights.begin(), weights.end())(random_);
    std::string bytes;
    if (one_in(24)) {
      fields.erase(chosen);
    } else if (one_in(24)) {
      fields.insert(chosen, Field(*chosen));
    } else {
      chosen->bytes = bytes = new_value(*chosen);
    }
    return encode(fields);
  }

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }

  /// Small, or beside a power of two.
  std::uint64_t number() {
    const std::uint64_t size = one_in(2) ? random_() % 12 : (std::uint64_t{1} << random_() % 64) - random_() % 2;
    return one_in(5) ? -size : size;
  }

  float real() {
    using Limits = std::numeric_limits<float>;
    constexpr float extremes[] = {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), Limits::max(), 0};
    const auto whole = static_cast<float>(static_cast<std::int64_t>(number()));
    return one_in(3) ? extremes[random_() % std::size(extremes)] : one_in(2) ? whole : 1 / whole;
  }

  template <class T>
  std::string with_element(std::string bytes, T value) {
    std::memcpy(&bytes[random_() % (bytes.size() / sizeof value) * sizeof value], &value, sizeof value);
    return bytes;
  }

  std::string new_value(const Field& field) {
    if (field.wire() == Wire::varint) return varint(number());
    if (const Fields inner = field.wire() == Wire::sized ? parse(field.bytes) : Fields{}; !inner.empty())
      return mutated(inner);
    std::string bytes(field.bytes);
    if (!bytes.empty() && bytes.size() % 8 == 0 && one_in(2)) return with_element(bytes, number());
    if (!bytes.empty() && bytes.size() % 4 == 0 && (field.wire() != Wire::sized || one_in(2)))
      return with_element(bytes, real());
    bytes.resize(bytes.size() + 16);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), field.bytes.size(), bytes.size()));
    return bytes;
  }

  std::mt19937 random_;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  const Fields fields = parse({reinterpret_cast<const char*>(data), size});
  const std::string message = fields.empty() || seed % 8 == 0 ? "" : Mutator(seed).mutated(fields);
  if (message.empty() || message.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(message, data);
  return message.size();
}
