// Bad calls, and the message that each gives.
#include "pitfalls/pitfall.h"

namespace rabbet::test {
namespace {

using enum DType;

/// The operands are f32[2,3], f32[1,4,5,5], i8[2,3] and bool[2,3].
struct BadCall {
  const char* text;
  void (*make)(const Tensor& matrix, const Tensor& image, const Tensor& whole, const Tensor& truth);
  const char* message;
};

#define BAD(call, message)                                                                           \
  {#call,                                                                                            \
   []([[maybe_unused]] const Tensor& matrix, [[maybe_unused]] const Tensor& image,                   \
      [[maybe_unused]] const Tensor& whole, [[maybe_unused]] const Tensor& truth) { (void)(call); }, \
   message}

Tensor like(const Tensor& x, const Shape& shape) { return zeros(shape, x.dtype(), x.device()); }

const BadCall bad_calls[] = {
    BAD(matrix + transpose(matrix), "add: shapes [2,3] and [3,2] do not broadcast"),
    BAD(truth - truth, "subtract: expects numbers, but got bool: cast first"),
    BAD(matrix& whole, "bitwise_and: expects integers or bool, but the operands promote to f32"),
    BAD(truth << truth, "left_shift: expects integers, but the operands promote to bool"),
    BAD(whole + 300, "add: 300 is out of range for i8"),
    BAD(add(matrix, 1, whole), "add: the result is f32, which an output of i8 cannot hold: cast it first"),
    BAD(exp(image, matrix), "exp: the result has shape [1,4,5,5], but the output has [2,3]"),
    BAD(matrix.copy_from(image), "copy_from: the source has shape [1,4,5,5], but the target has [2,3]"),

    BAD(reshape(matrix, {4, 2}), "reshape: [2,3] has 6 elements, but [4,2] has 8"),
    BAD(reshape(matrix, {-1, -1}), "reshape: only one size of [-1,-1] may be -1"),
    BAD(reshape(matrix, {4, -1}), "reshape: no size for the -1 makes [4,-1] hold [2,3]"),
    BAD(permute(matrix, {0, 0}), "permute: [0,0] must name each axis of [2,3] once"),
    BAD(transpose(matrix, 0, 2), "transpose: axis 2 is out of range for rank 2"),
    BAD(broadcast_to(matrix, {2, 6}), "broadcast_to: [2,3] does not broadcast to [2,6]"),
    BAD(squeeze(matrix, 0), "squeeze: axis 0 of [2,3] does not have size 1"),
    BAD(slice(matrix, 0, 0, 1, 0), "slice: the step is 0"),
    BAD(select(matrix, 1, 3), "select: index 3 is out of range for axis 1 of [2,3]"),
    BAD(split(matrix, {1, 1}, 1), "split: sizes [1,1] must add up to axis 1 of [2,3]"),
    BAD(concat({}), "concat: there are no parts"),
    BAD(concat({matrix, transpose(matrix)}), "concat: [2,3] and [3,2] may differ only along axis 0"),
    BAD(stack({matrix, image}), "stack: shapes [2,3] and [1,4,5,5] differ"),
    BAD(pad(matrix, {1}, {1}), "pad: [1] and [1] need one count for each axis of [2,3]"),
    BAD(pad(matrix, {-2, 0}, {-1, 0}), "pad: [-2,0] and [-1,0] crop more than axis 0 of [2,3] holds"),
    BAD(pad(like(matrix, {0}), {1}, {1}, {PadMode::edge}),
        "pad: axis 0 of [0] is empty, so only a constant can pad it"),
    BAD(gather(matrix, matrix, 0), "gather: indices must be integers, but are f32"),
    BAD(gather(image, whole, 0), "gather: indices [2,3] need the rank of the data [1,4,5,5]"),
    BAD(scatter(matrix, whole, transpose(matrix), 0),
        "scatter: updates [3,2] do not broadcast to the indexed shape [2,3]"),

    BAD(full({2, -1}, 0), "full: [2,-1] has a negative size"),
    BAD(full({1L << 40, 1L << 40}, 0), "full: [1099511627776,1099511627776] has too many elements"),
    BAD(arange(0, 5, 0), "arange: the step is 0"),
    BAD(arange(0, 1, 0.5), "arange: real bounds or steps need a float type, but it is i64"),
    BAD(uniform({2}, 0, i32), "uniform: expects a float type, but got i32"),

    BAD(sum(matrix, {-3}), "sum: axis -3 is out of range for rank 2"),
    BAD(mean(matrix, {1, -1}), "mean: axes [1,-1] name one axis twice"),
    BAD(argmax(like(matrix, {2, 0}), {1}), "argmax: axis 1 of [2,0] is empty"),
    BAD(top_k(matrix, 4), "top_k: k=4 is out of range for axis 1 of [2,3]"),

    BAD(matmul(matrix, matrix), "matmul: [2,3] has 3 columns, but [2,3] has 2 rows"),
    BAD(matmul(image, like(image, {3, 5, 5})), "matmul: the leading axes of [1,4,5,5] and [3,5,5] do not broadcast"),
    BAD(matmul(matrix, sum(matrix)), "matmul: [2,3] and [] each need an axis: use * for a scalar"),
    BAD(matmul(truth, transpose(truth)), "matmul: expects numbers, but got bool: cast first"),
    BAD(matvec(matrix, like(matrix, {2})), "matvec: expects [..., M, K] and [..., K], but got [2,3] and [2]"),
    BAD(dot(matrix, matrix), "dot: expects two vectors of one length, but got [2,3] and [2,3]"),
    BAD(svd(whole), "svd: expects matrices of f32 or f64, but got i8[2,3]"),

    BAD(conv(image, like(image, {16, 3, 1, 1})),
        "conv: input [1,4,5,5] has 4 channels, but weight [16,3,1,1] with groups=1 expects 3"),
    BAD(conv(matrix, matrix), "conv: input [2,3] must be [batch, channels] and 1 to 3 spatial axes"),
    BAD(conv(image, matrix), "conv: input [1,4,5,5] and weight [2,3] need the same rank"),
    BAD(conv(image, image, {.groups = 2}),
        "conv: groups=2 must be positive and divide the first axis of weight [1,4,5,5]"),
    BAD(conv(image, image, {.stride = 0}), "conv: stride [0,0] must lie between 1 and 1073741824"),
    BAD(conv(image, image, {.padding = {1, 1, 1}}), "conv: padding [1,1,1] needs 1 or 2 values"),
    BAD(conv(image, image, {.dilation = 2}),
        "conv: the window spans 9 along axis 2, but input [1,4,5,5] has only 5 there, padding included"),
    BAD(conv(image, image, {.output_padding = 1}), "conv: output_padding is only for a transposed convolution"),
    BAD(conv_shape({1, 4, 5, 5}, {4, 1, 1, 1}, {.transposed = true, .output_padding = 1}),
        "conv: output_padding [1,1] must be at least 0, and below the stride or the dilation"),
    BAD(conv_accumulate(matrix, image, image, 1, 1),
        "conv_accumulate: the convolution has shape [1,1,1,1], but y has [2,3]"),
    BAD(max_pool(image, 0), "max_pool: the window [0,0] must lie between 1 and 1073741824"),
    BAD(average_pool(cast(image, u8), 2), "average_pool: expects floats, but got u8[1,4,5,5]"),
    BAD(resize(image, {4, 0}), "resize: size [4,0] needs a positive value for each spatial axis of [1,4,5,5]"),
    BAD(resize(cast(image, u8), 8), "resize: only floats can be interpolated, not u8[1,4,5,5]"),
    BAD(softmax(whole), "softmax: expects floats, but got i8[2,3]"),
    BAD(layer_norm(image, {.scale = matrix}),
        "layer_norm: scale and bias must broadcast to the input [1,4,5,5], but one is [2,3]"),
    BAD(group_norm(image, 3), "group_norm: 3 groups do not divide the channels of [1,4,5,5]"),
    BAD(batch_norm(image, matrix, matrix),
        "batch_norm: input [1,4,5,5] has 4 channels, but a parameter has shape [2,3]"),
};

TEST_P(Pitfall, ABadCallSaysWhatIsWrongAndLosesNothing) {
  const Tensors operands{ones({2, 3}, f32, device), ones({1, 4, 5, 5}, f32, device), ones({2, 3}, i8, device),
                         ones({2, 3}, boolean, device)};
  for (const BadCall& bad : bad_calls) {
    EXPECT_EQ(error_of([&] { prepare(bad.make)(operands); }), bad.message) << bad.text;
  }
  for (const Tensor& operand : operands) EXPECT_THAT(values(operand), testing::Each(1));
}

TEST_P(Pitfall, AnIndexOutOfRangeIsAnErrorAndTheDeviceLives) {
  const Tensor x = floats({1, 2, 3}, {3});
  const auto taken = [](const Tensor& a, const Tensor& at) { return take(a, at); };
  const auto scattered = [](const Tensor& a, const Tensor& at) { return scatter(a, at, sum(a), 0); };
  for (const int64_t index : {int64_t{3}, int64_t{-4}, int64_t{1} << 40}) {
    const Tensor at = from_host({int64_t{0}, index}, {2}, device);
    const auto says_so = testing::HasSubstr("out of range");
    EXPECT_THAT(error_of([&] { run(taken, {x, at}).to_vector<float>(); }), says_so) << index;
    EXPECT_THAT(error_of([&] { run(scattered, {x, at}).to_vector<float>(); }), says_so) << index;
  }
  EXPECT_THAT(values(run(taken, {x, from_host({-1, 0}, {2}, device)})), are({3, 1}));
}

}  // namespace
}  // namespace rabbet::test
