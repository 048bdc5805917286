#pragma once

#include <memory>
#include <string>
#include <vector>

namespace rabbet::detail::cuda {

/// One of NVIDIA's shared libraries. It is never unloaded.
class Library {
 public:
  /// Takes a copy that is loaded already. Otherwise it looks under $RABBET_CUDA_ROOTS, where the system does, and
  /// beside the headers that Rabbet was built with. `needs` are libraries that it would not find there by itself.
  explicit Library(std::string soname, const std::vector<std::string>& needs = {});

  /// Whether a copy is loaded, or else under which of $RABBET_CUDA_ROOTS it lies: lower is nearer. It loads nothing.
  static std::size_t distance_to(const std::string& soname);

  bool is_loaded() const { return handle_ != nullptr; }
  /// Why it is not.
  const std::string& failure() const { return failure_; }
  void explain_failure(std::string text) { failure_ = std::move(text); }
  /// Loads a library that this one will ask for by name, from this one's folder.
  void load_sibling(const std::string& soname) const;

  /// Throws, with the reason, if the library or the symbol is missing.
  void* symbol(const char* name) const;

 private:
  std::string soname_;
  void* handle_ = nullptr;
  std::string failure_;
};

/// A handle of such a library's, with the function that destroys it.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

}  // namespace rabbet::detail::cuda

// NVIDIA's headers rename many functions by macro (cuMemAlloc is cuMemAlloc_v2), so the name is expanded first.
#define RABBET_NAME_OF(function) #function

/// A pointer to a function of `library()`, with the type that its header declares. It is looked up once.
#define RABBET_SYMBOL(library, function)                                                     \
  ([] {                                                                                      \
    static auto* const rabbet_symbol =                                                       \
        reinterpret_cast<decltype(&(function))>(library().symbol(RABBET_NAME_OF(function))); \
    return rabbet_symbol;                                                                    \
  }())

/// Calls it, and hands its status to the `check` for that type.
#define RABBET_CHECKED(library, function, ...) check(RABBET_SYMBOL(library, function)(__VA_ARGS__), #function)
