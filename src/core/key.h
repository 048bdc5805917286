#pragma once

#include <array>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace rabbet::detail {

/// Serialises values into a cache key. Lists carry their length, so different values never give the same bytes.
class Key {
 public:
  template <class... Parts>
  Key& add(const Parts&... parts) {
    if constexpr (sizeof...(Parts) > 1 && (is_plain<Parts> && ...)) {
      std::array<char, (sizeof(Parts) + ...)> packed;  // one append is much cheaper than several
      char* next = packed.data();
      ((std::memcpy(next, &parts, sizeof parts), next += sizeof parts), ...);
      append(packed.data(), packed.size());
    } else {
      (add_one(parts), ...);
    }
    return *this;
  }

  void clear() { bytes_.clear(); }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  static constexpr bool is_plain = std::is_arithmetic_v<T> || std::is_enum_v<T>;

  template <class T>
  void add_one(const T& part) {
    if constexpr (is_plain<T>) {
      append(&part, sizeof part);
    } else if constexpr (requires { part.fields(); }) {
      std::apply([this](const auto&... fields) { this->add(fields...); }, part.fields());
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view text = part;
      add_one(text.size());
      bytes_ += text;
    } else {
      add_one(static_cast<unsigned>(part.size()));
      if constexpr (requires { requires std::is_arithmetic_v<std::remove_cvref_t<decltype(*part.data())>>; }) {
        append(part.data(), part.size() * sizeof *part.data());
      } else {
        for (const auto& item : part) add_one(item);
      }
    }
  }

  void append(const void* data, std::size_t size) { bytes_.append(static_cast<const char*>(data), size); }

  std::string bytes_;
};

/// A 128-bit hash in 32 hexadecimal digits, equal in every process. It is not cryptographic.
std::string digest(std::string_view bytes);

}  // namespace rabbet::detail
