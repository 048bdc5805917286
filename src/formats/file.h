// Reading a file by mapping it, and replacing one in a single step. Errors leave the path to the caller.
#pragma once

#include <cstddef>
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

class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  std::size_t size_ = 0;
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
