#include "api/composites.h"
#include "rabbet/creation.h"
#include "rabbet/gradients.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"

namespace rabbet {

using namespace detail;

namespace {

/// Every row stays a column of one, so that the loss and its gradient are one kernel.
Tensor softmax_loss(const Tensor& logits, const Tensor& given, const CrossEntropyOptions& options) {
  const int64_t classes = logits.dim(-1);
  const Axes last{logits.rank() - 1};
  const Tensor labels = unsqueeze(given, -1);
  const Tensor counts = labels >= 0;
  const Tensor count = maximum(wide_sum(cast(counts, compute_type(logits.dtype())), row_major_order(logits.rank())), 1);
  // Each row reads all of these, so they are narrow. The gather refuses a label that is too large.
  const Tensor names = arange(0, classes, 1, classes <= 65536 ? DType::u16 : DType::i64);
  const Tensor is_label = names == take(names, maximum(labels, 0));

  const Tensor largest = stop_gradient(dispatch(Reduce{Reduction::max, last, compute_type(logits.dtype())}, {logits}));
  const Tensor shifted = logits - largest;
  Tensor wanted = wide_sum(where(is_label, shifted, 0), last);
  if (options.smoothing != 0) wanted = wanted * (1 - options.smoothing) + wide_mean(shifted, last) * options.smoothing;
  const Tensor losses = where(counts, log(wide_sum(exp(shifted), last)) - wanted, 0);
  return options.keep_rows ? squeeze(losses, -1) : reshape(sum(losses, {}, {.keep_dims = true}) / count, {});
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  if (!is_floating(logits.dtype()) || logits.rank() == 0 || logits.dim(-1) == 0)
    fail("cross_entropy: the logits must be floats [..., classes], but are ", logits.spec());
  const Sizes shape = followed_shape(logits);
  if (!is_integer(labels.dtype()) || followed_shape(labels) != Sizes(shape.begin(), shape.end() - 1))
    fail("cross_entropy: logits ", logits.shape(), " need an integer label for each row, but got ", labels.spec());
  if (!(options.smoothing >= 0 && options.smoothing <= 1))
    fail("cross_entropy: the smoothing ", options.smoothing, " must lie in [0, 1]");
  return dispatch({"cross_entropy", Key().add(options.smoothing, options.keep_rows)}, {logits, labels},
                  [&](Operands in) { return softmax_loss(in[0], in[1], options); });
}

}  // namespace rabbet
