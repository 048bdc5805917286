#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace rabbet::test {

/// A seed gives the same draws everywhere, which the standard distributions do not.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included. `low` if the range is empty.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return high <= low ? low : low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  /// In [0, 1).
  double fraction() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }
  bool chance(double probability) { return fraction() < probability; }
  bool one_in(std::int64_t count) { return between(1, count) == 1; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  template <class List>
  void shuffle(List& list) {
    for (std::int64_t i = 1; i < std::ssize(list); ++i) std::swap(list[i], list[between(0, i)]);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace rabbet::test
