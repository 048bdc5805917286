#pragma once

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
    (add_one(parts), ...);
    return *this;
  }

  void clear() { bytes_.clear(); }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  void add_one(const T& part) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      append(&part, sizeof part);
    } else if constexpr (requires { part.fields(); }) {
      std::apply([this](const auto&... fields) { this->add(fields...); }, part.fields());
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view text = part;
      add_one(text.size());
      bytes_ += text;
    } else {
      add_one(static_cast<unsigned>(part.size()));
      for (const auto& item : part) add_one(item);
    }
  }

  void append(const void* data, std::size_t size) { bytes_.append(static_cast<const char*>(data), size); }

  std::string bytes_;
};

/// A 128-bit hash in 32 hexadecimal digits, equal in every process. It is not cryptographic.
std::string digest(std::string_view bytes);

}  // namespace rabbet::detail
