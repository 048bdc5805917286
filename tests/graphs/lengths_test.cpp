// Random functions, each called at many lengths: a reused plan, with NaN in its tails, against an exact one.
// RABBET_GRAPHS and RABBET_GRAPH_SEED choose how many, and from which seed.
#include "support/lengths.h"

#include <iostream>

#include "api/attention.h"
#include "api/sizes.h"
#include "support/dice.h"
#include "support/environment.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using namespace detail;

/// Its choices depend on the seed and on ranks alone, so it writes the same function at any lengths. Values stay small
/// whole numbers until something smooth comes, and nothing stepped comes after that.
class Program : Dice {
 public:
  explicit Program(std::uint64_t seed) : Dice(seed) {}

  /// Of x [batch, length, 8] and y [batch, other length, 8].
  Tensors operator()(const Tensors& in) {
    Tensors results;
    Tensor x = in[0];
    if (one_in(2)) {
      const bool is_cache = one_in(2);
      x = is_cache ? concat({in[0], in[1]}, 1) : concat({in[1] + 1, in[0], in[1]}, 1);
      if (is_cache) results.push_back(x);
    }
    for (int64_t steps = between(2, 7); steps > 0; --steps) {
      x = any_step(x, in[1]);
      while (x.rank() < 2) x = unsqueeze(x, 0);
      if (is_whole_) x = clip(x, -9, 9);
      if (one_in(6)) results.push_back(x);
    }
    results.push_back(x);
    return results;
  }

  std::string text;

 private:
  int64_t axis_of(const Tensor& x) { return between(0, x.rank() - 1); }
  Tensor noted(const char* name, const Tensor& value) { return text += cat(name, ' '), value; }
  Tensor smooth(const char* name, const Tensor& value) { return is_whole_ = false, noted(name, value); }

  Tensor whole_weights(const Shape& shape) {
    std::vector<float> values(element_count(shape));
    for (float& value : values) value = static_cast<float>(between(-2, 2));
    return from_host(values, shape);
  }

  Tensor merged(const Tensor& x, int64_t axis) {
    Sizes shape = followed_shape(x);
    shape[axis] = one_in(2) ? -1 : shape[axis] * shape[axis + 1];
    shape.erase(shape.begin() + axis + 1);
    return reshape_to(x, shape);
  }

  /// [batch, 1 or 2 channels, length].
  Tensor as_signal(const Tensor& x) {
    const Tensor rows = x.rank() == 2 ? x : sum(x, {0});
    const Tensor flat = rows.rank() == 2 ? rows : merged(rows, 0);
    return stack({flat, -flat}, 1);
  }

  Tensor reduced(const Tensor& x) {
    const Axes axes{axis_of(x)};
    const ReduceOptions options{.keep_dims = one_in(2)};
    switch (between(0, is_whole_ ? 8 : 4)) {
      case 0: return noted("sum", sum(x, axes, options));
      case 1: return noted("max", max(x, axes, options));
      case 2: return noted("min", min(x, axes, options));
      case 3: return smooth("mean", mean(x, axes, options));
      case 4: return smooth("variance", variance(x, axes, {.keep_dims = options.keep_dims}));
      case 5: return noted("argmax", cast(argmax(x, axes, options), DType::f32));
      case 6: return noted("argmin", cast(argmin(x, one_in(2) ? axes : Axes{}, options), DType::f32));
      case 7: return noted("prod", prod(where(x > 0, 1, x * 0 - 1), axes, options));
      default:
        return noted("any all", cast(one_in(2) ? any(x > 2, axes, options) : all(x > -3, axes, options), DType::f32));
    }
  }

  Tensor sliced(const Tensor& x) {
    const int64_t axis = axis_of(x);
    const Size size = followed_dim(x, axis);
    switch (between(0, 5)) {
      case 0: return noted("flip", flip(x, axis));
      case 1: return noted("select", select(x, axis, one_of({0, -1})));
      case 2: return noted("last", slice(x, axis, -between(1, 12), {}));
      case 3: return noted("first", slice(x, axis, 0, between(1, 12)));
      case 4: return noted("step", slice(x, axis, {}, {}, one_of({2, 3, -2})));
      default: return noted("half", slice_between(x, axis, size / 2, {}));
    }
  }

  Tensor padded(const Tensor& x) {
    Shape before(x.rank());
    Shape after(x.rank());
    const int64_t axis = axis_of(x);
    before[axis] = between(0, 3);
    after[axis] = between(0, 3);
    return noted("pad", pad(x, before, after, {.mode = static_cast<PadMode>(between(0, 3)), .value = 2}));
  }

  Tensor windowed(const Tensor& x) {
    const Tensor signal = as_signal(x);
    const int64_t stride = between(1, 3);
    switch (between(0, 3)) {
      case 0:
        return noted("conv", conv(signal, whole_weights({3, 2, 3}), {.stride = stride, .padding = between(1, 2)}));
      case 1:
        return noted("transposed", conv(signal, whole_weights({2, 1, 3}), {.stride = stride, .transposed = true}));
      case 2: return noted("max_pool", max_pool(signal, 3, {.stride = stride, .padding = 1, .ceil_mode = one_in(2)}));
      default:
        return smooth("average_pool",
                      average_pool(signal, 3, {.stride = stride, .padding = 1, .count_padding = one_in(2)}));
    }
  }

  Tensor by_length(const Tensor& x) {
    const int64_t axis = axis_of(x);
    const Size size = followed_dim(x, axis);
    switch (between(0, 4)) {
      case 0: return noted("seventh", size % 7 == 0 ? -x : x);
      case 1: return noted("special", size == 11 ? x + 1 : x);
      case 2: return noted("as number", x + static_cast<double>(x.dim(axis) % 3));
      case 3: return noted("as tensor", x + cast(tensor_of({size}) * 2 % 5 + tensor_of({size}), DType::f32));
      default:
        return noted("counted", transpose(transpose(x, axis, -1) + cast(count_to(size) % 3, DType::f32), axis, -1));
    }
  }

  Tensor looked_up(const Tensor& x) {
    const int64_t axis = axis_of(x);
    if (!is_whole_ || one_in(3)) return noted("take", take(x, from_host<int64_t>({-1, 0, -1}, {3}), axis));
    if (one_in(2)) return noted("sort", gather(x, argsort(x, {axis, one_in(2)}), axis));
    return noted("table", take(whole_weights({19}), cast(clip(x, -9, 9), DType::i64)));
  }

  /// The indices repeat, and some count from the end.
  Tensor scattered(const Tensor& x) {
    const int64_t axis = axis_of(x);
    const Tensor updates = one_in(2) ? flip(x, axis) : slice(x, axis, 0, 1);
    const Tensor places = count_to(followed_dim(updates, axis)) * 3 % tensor_of({followed_dim(x, axis)}) - 1;
    Sizes along(x.rank(), 1);
    along[axis] = -1;
    const ScatterMode mode = one_of({ScatterMode::replace, ScatterMode::add, ScatterMode::maximum});
    return noted("scatter", scatter(x, reshape_to(places, along), updates + 1, axis, mode));
  }

  /// Two neighbouring axes trade their sizes, but no element moves.
  Tensor recut(const Tensor& x) {
    Sizes shape = followed_shape(x);
    const int64_t axis = between(0, x.rank() - 2);
    std::swap(shape[axis], shape[axis + 1]);
    return noted("recut", reshape_to(x, shape));
  }

  Tensor attended(const Tensor& x, const Tensor& y) {
    const Tensor rows = as_signal(x);
    const Tensor keys = matmul(reshape_to(rows, {1, -1, 1}), whole_weights({1, 8}));
    const Tensor queries = sum(one_in(2) ? y : slice(y, 1, 0, 1), {0}, {.keep_dims = true}) / 32;
    if (one_in(2)) return smooth("attention", biased_attention(queries, keys, keys, {}, 0.25));
    return smooth("spelled attention", matmul(softmax(matmul(queries, transpose(keys)) / 4), keys));
  }

  Tensor any_step(const Tensor& x, const Tensor& y) {
    switch (between(-2, 15)) {
      case -2: return scattered(x);
      case -1: return recut(x);
      case 0: return noted("map", relu(x) - flip(x, axis_of(x)));
      case 1:
      case 2: return reduced(x);
      case 3:
      case 4: return sliced(x);
      case 5: return noted("transpose", transpose(x, axis_of(x), axis_of(x)));
      case 6: return noted("merge", merged(x, between(0, x.rank() - 2)));
      case 7:
        return noted("merge and part", reshape_to(abs(merged(x, between(0, x.rank() - 2))) - 1, followed_shape(x)));
      case 8: return one_in(2) ? padded(x) : noted("concat", concat({x, -x}, axis_of(x)));
      case 9: return one_in(2) ? noted("cumsum", cumsum(x, axis_of(x))) : smooth("softmax", softmax(x, axis_of(x)));
      case 10:
        return smooth("norm", one_in(2) ? layer_norm(x, {.epsilon = 1}, axis_of(x)) : rms_norm(x, {.epsilon = 1}));
      case 11: return noted("matmul", matmul(slice(x, -2, 0, 20), transpose(slice(x, -2, -20, {}))));
      case 12: return windowed(x);
      case 13: return by_length(x);
      case 14: return looked_up(x);
      default: return attended(x, y);
    }
  }

  bool is_whole_ = true;
};

Tensor whole_numbers(Dice& dice, const Shape& shape, Device device) {
  std::vector<float> values(element_count(shape));
  for (float& value : values) value = static_cast<float>(dice.between(-4, 4));
  return from_host(values, shape, device);
}

/// Returns how many of its calls ran on a plan for a range.
int check_program(std::uint64_t seed, Device device, int calls) {
  std::string text;
  const auto body = [&](const Tensors& in) {
    Program program(seed);
    Tensors results = program(in);
    text = program.text;
    return results;
  };
  Dice dice(seed);
  const bool batch_varies = dice.one_in(3);
  std::vector<LengthHints::Axis> axes{{0, 1}, {1, 1}};
  if (batch_varies) axes.insert(axes.end(), {{0, 0}, {1, 0}});
  const Function reused = with_free_axes(body, axes, {.tune = Tune::off});
  int ranged = 0;
  for (int call = 0; call < calls; ++call) {
    const int64_t batch = batch_varies ? dice.between(8, 12) : 1 + static_cast<int64_t>(seed % 2);
    const Tensors arguments{whole_numbers(dice, {batch, dice.between(9, 24), 8}, device),
                            whole_numbers(dice, {batch, dice.between(1, 12), 8}, device)};
    Tensors on_cpu;
    for (const Tensor& argument : arguments) on_cpu.push_back(argument.to(Device::cpu()));
    const Tensors expected = Function(body, {.tune = Tune::off}).run(on_cpu);
    const PoisonedTails poison;
    const Tensors got = reused.run(arguments);
    for (size_t i = 0; i < expected.size(); ++i) {
      const Tensor own = got[i].to(Device::cpu());
      const bool is_close = own.shape() == expected[i].shape() && own.is_contiguous() &&
                            all(abs(own - expected[i]) <= 1e-3 * (1 + max(abs(expected[i])))).item<bool>();
      if (is_close) continue;
      ADD_FAILURE() << "seed " << seed << ": " << text << "differs in result " << i << " for "
                    << to_string(arguments[0].shape()) << " and " << to_string(arguments[1].shape());
      return 0;
    }
    ranged += static_cast<int>(serves_a_range(reused.explain(arguments)));
  }
  return ranged;
}

class RandomLengths : public DeviceTest {};
RABBET_ON_EVERY_DEVICE(RandomLengths);

TEST_P(RandomLengths, AReusedPlanMatchesAnExactOne) {
  constexpr int calls = 5;
  const std::uint64_t first = number_from_environment("RABBET_GRAPH_SEED", 0);
  const std::uint64_t count = number_from_environment("RABBET_GRAPHS", device == Device::cpu() ? 300 : 6);
  std::uint64_t ranged = 0;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const std::string error = error_of([&] { ranged += check_program(seed, device, calls); });
    EXPECT_EQ(error, "no error") << "seed " << seed;
  }
  std::cout << ranged << " of " << count * calls << " calls ran on a plan for a range.\n";
  EXPECT_GT(ranged, count * calls / 2);
}

}  // namespace
}  // namespace rabbet::test
