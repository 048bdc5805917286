#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace rabbet::detail {

/// Serialises values into a cache key. Lists carry their length, so different values never give the same bytes.
class Key {
 public:
  template <class... Parts>
  Key& add(const Parts&... parts) {
    (add_one(parts), ...);
    return *this;
  }

  void clear() { size_ = 0; }
  /// Until the key changes. `bytes` is a copy to keep.
  std::string_view view() const { return {room_.data(), size_}; }
  std::string bytes() const { return std::string(view()); }
  std::uint64_t hash() const;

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
      append(text.data(), text.size());
    } else {
      add_one(static_cast<unsigned>(part.size()));
      if constexpr (requires { requires std::is_arithmetic_v<std::remove_cvref_t<decltype(*part.data())>>; }) {
        append(part.data(), part.size() * sizeof *part.data());
      } else {
        for (const auto& item : part) add_one(item);
      }
    }
  }

  /// Unlike a string's append, this compiles to a comparison and a store.
  void append(const void* data, std::size_t size) {
    if (size_ + size > room_.size()) [[unlikely]]
      grow(size);
    if (size > 0) std::memcpy(&room_[size_], data, size);
    size_ += size;
  }
  void grow(std::size_t more);

  std::string room_;
  std::size_t size_ = 0;
};

/// A 128-bit hash in 32 hexadecimal digits, equal in every process. It is not cryptographic.
std::string digest(std::string_view bytes);

}  // namespace rabbet::detail
