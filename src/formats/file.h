// Reading a file, and replacing one in a single step. Errors leave the path to the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace rabbet::detail::formats {

/// An open file.
class Descriptor {
 public:
  /// Takes the result of `open`. If that failed, throws `action` with the system's reason.
  Descriptor(int number, std::string_view action);
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }

 private:
  int number_;
};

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

  /// As it was when it was opened.
  const Stamp& stamp() const { return stamp_; }
  std::size_t size() const { return stamp_.size; }

  /// Fewer bytes where the file ends.
  std::string read(std::size_t offset, std::size_t most) const;
  void read(std::size_t offset, std::span<std::byte> to) const;
  /// Call after the last read, so that no result mixes two versions of the file.
  void check_unchanged(const Stamp& since) const;
  void check_unchanged() const { check_unchanged(stamp_); }

 private:
  Descriptor file_;
  Stamp stamp_;
};

/// Collects bytes in a draft beside the file. Only `commit` touches the file itself.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  void commit();

 private:
  std::string target_;
  std::string draft_;
  Descriptor file_;
  bool committed_ = false;
};

}  // namespace rabbet::detail::formats
