#include "stress/networks.h"

namespace rabbet::test {

RABBET_ON_EVERY_DEVICE(Stress);

Network image_network() {
  const Tensor wide = normal({64, 64, 3, 3}, 1) / 24;
  const Tensor narrow = normal({64, 64, 1, 1}, 2) / 8;
  const Tensor shortcut = normal({64, 64, 1, 1}, 10) / 8;
  const Tensor bias = normal({64, 1, 1}, 3) / 4;
  const Tensor head = normal({64, 16}, 4) / 8;
  return [=](const Tensor& x) {
    // On a GPU the last two convolutions can merge.
    const Tensor inner = relu(conv(x, wide, {.padding = 1}) + bias);
    return matmul(mean(relu(conv(inner, narrow) + bias + conv(x, shortcut)), {2, 3}), head);
  };
}

Network text_network() {
  constexpr std::int64_t width = 128;
  const Tensor table = normal({vocabulary, width}, 5);
  const auto weight = [](std::uint64_t seed) { return normal({width, width}, seed) / 11; };
  return [=, q = weight(6), k = weight(7), v = weight(8), out = weight(9)](const Tensor& ids) {
    const Tensor x = layer_norm(take(table, ids));
    const auto heads = [&](const Tensor& w) { return permute(reshape(matmul(x, w), {1, -1, 2, 64}), {0, 2, 1, 3}); };
    const Tensor mixed = matmul(softmax(matmul(heads(q), transpose(heads(k), -2, -1)) / 8), heads(v));
    return matmul(reshape(permute(mixed, {0, 2, 1, 3}), {1, -1, width}), out) + x;
  };
}

Tensor images(std::int64_t batch, std::uint64_t seed) { return normal({batch, 64, 8, 8}, 100 + seed); }

Tensor token_ids(std::int64_t length, std::uint64_t seed) {
  return cast(uniform({1, length}, 100 + seed) * (vocabulary - 1), DType::i64);
}

}  // namespace rabbet::test
