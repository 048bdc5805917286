// Reading a file. Errors leave the path to the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace rabbet::detail::formats {

/// It is read and never mapped: a mapping would show later writes, and crash the process once the file is cut short.
class InputFile {
 public:
  /// Differs after a write, and for another file at the same path.
  struct Stamp {
    std::size_t size = 0;
    std::uint64_t inode = 0;
    std::int64_t modified = 0;
    bool operator==(const Stamp&) const = default;
  };

  explicit InputFile(const std::string& path);
  /// Bytes in memory, which must outlive it.
  static InputFile over(std::string_view bytes);
  /// Some of its bytes, as a file.
  InputFile part(std::size_t offset, std::size_t size) const;
  /// For one of more files than a process may keep open.
  InputFile closed_between_uses() const;

  /// As it was when it was opened.
  const Stamp& stamp() const { return stamp_; }
  std::size_t size() const { return size_; }

  /// Fewer bytes where the file ends.
  std::string read(std::size_t offset, std::size_t most) const;
  void read(std::size_t offset, std::span<std::byte> to) const;
  /// Call after the last read, so that no result mixes two versions of the file.
  void check_unchanged(const Stamp& since) const;
  void check_unchanged() const { check_unchanged(stamp_); }

 private:
  struct Descriptor;

  InputFile() = default;
  /// Null for bytes in memory.
  std::shared_ptr<const Descriptor> descriptor() const;

  std::string path_;
  std::shared_ptr<const Descriptor> file_;
  const char* memory_ = nullptr;
  Stamp stamp_;
  std::size_t begin_ = 0;
  std::size_t size_ = 0;
};

}  // namespace rabbet::detail::formats
