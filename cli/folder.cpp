// Scores a folder. Files are decoded in parallel, joined into batches where that changes no result, and written in
// order.
#include <algorithm>
#include <deque>
#include <filesystem>

#include "inputs.h"
#include "listing.h"
#include "output.h"
#include "rabbet/views.h"
#include "rabbet/workers.h"
#include "session.h"
#include "table.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

using Tensors = std::vector<Tensor>;

constexpr std::int64_t default_batch = 32;

/// One file on its way. After an error it only keeps its place in the order.
struct Item {
  std::string name;
  std::string error;
  Tensor argument;
  bool is_image = false;
  Tensors results;

  /// How many rows its first axis holds, or 0 if that is not a batch axis.
  std::int64_t rows() const { return argument.rank() >= (is_image ? 4 : 2) ? argument.dim(0) : 0; }

  template <class F>
  void attempt(const F& work) {
    try {
      work();
    } catch (const Error& failure) {
      error = failure.what();
    } catch (const std::bad_alloc&) {
      error = "out of host memory";
    }
  }
};

struct Batch {
  std::vector<Item> items;
  Tensors arguments;  ///< Of the items that were read.
  std::int64_t rows = 0;
  std::future<Tensors> results;
};

bool has_rows(const Tensors& results, std::int64_t rows) {
  return rows > 0 && std::ranges::all_of(results, [&](const Tensor& x) { return x.rank() > 0 && x.dim(0) == rows; });
}

bool has_free_first_axis(const Port& port) { return port.dims && !port.dims->empty() && !port.dims->front().size; }

Model with_one_input(const Model& model, const Request& request) {
  if (model.inputs().size() != 1)
    fail("{}: a folder needs a model with one input, but this has {}", request.model, model.inputs().size());
  return model;
}

class Scorer {
 public:
  Scorer(const Model& model, const Request& request, const RunFlags& flags)
      : request_(request),
        flags_(flags),
        folder_(request.files.front()),
        model_(with_one_input(model, request)),
        function_(compile(model_, request.settings.compile)),
        listing_(folder_),
        label_lines_(flags.labels.empty() ? std::vector<std::string>{} : read_lines(flags.labels)),
        table_(flags, names_of(model_.outputs())),
        group_(devices_named(request.settings.device)) {
    std::vector<std::string> inputs = inputs_of(request, model_, flags.labels);
    for (const Listing::File& file : listing_.files) inputs.push_back(std::filesystem::path(folder_) / file.name);
    refuse_overwriting({flags.out}, inputs);
    const auto even_share = static_cast<std::int64_t>((listing_.files.size() + group_.size() - 1) / group_.size());
    batch_rows_ =
        has_free_first_axis(model_.inputs().front()) ? flags.batch.value_or(std::min(default_batch, even_share)) : 1;
    while (std::ssize(decoders_) < Device::cpu().properties().processors) decoders_.emplace_back(Device::cpu(), 1);
  }

  int run() {
    const std::size_t count = listing_.files.size();
    const std::size_t lead = batch_rows_ + 2 * decoders_.size();
    std::deque<std::future<Item>> decoding;
    for (std::size_t next = 0; next < count || !decoding.empty(); decoding.pop_front()) {
      for (; next < count && decoding.size() < lead; ++next)
        decoding.push_back(decoders_[next % decoders_.size()].submit([this, next](Device) { return decode(next); }));
      add(decoding.front().get());
    }
    submit();
    while (!running_.empty()) finish_oldest();
    table_.commit();

    if (listing_.skipped > 0)
      print_error(fmt::format("skipped {} of another kind than JPEG, PNG or .npy", files(listing_.skipped)));
    if (failed_ > 0) print_error(fmt::format("{} of {} could not be scored", failed_, files(count)));
    if (!flags_.out.empty()) fmt::print("{}: {} scored\n", printable(flags_.out), files(count - failed_));
    return failed_ == 0 ? exit_done : exit_failed;
  }

 private:
  static std::string files(std::size_t count) { return fmt::format("{} file{}", count, count == 1 ? "" : "s"); }

  std::string path_of(const Item& item) const { return std::filesystem::path(folder_) / item.name; }

  Item decode(std::size_t index) const {
    Item item{listing_.files[index].name, listing_.files[index].error};
    if (!item.error.empty()) return item;
    item.attempt([&] {
      const Sample sample = read_file(path_of(item), model_.inputs().front(), request_, BatchAxis::optional);
      if (sample.arguments.front().size() == 0) fail("holds no values");
      item.argument = sample.arguments.front();
      item.is_image = sample.is_image;
    });
    return item;
  }

  bool fits(const Item& item) const {
    const Shape& shape = item.argument.shape();
    const Shape& others = open_.arguments.front().shape();
    return item.rows() > 0 && open_.rows + item.rows() <= batch_rows_ &&
           std::equal(shape.begin() + 1, shape.end(), others.begin() + 1, others.end());
  }

  void add(Item item) {
    if (item.error.empty()) {
      if (!open_.arguments.empty() && (open_.rows == 0 || !fits(item))) submit();
      open_.arguments.push_back(item.argument);
      open_.rows += item.rows();
    }
    open_.items.push_back(std::move(item));
    if (open_.rows >= batch_rows_) submit();
  }

  /// The first axis may be time, or the model may mix rows in some other way.
  bool may_share_a_call(const Batch& batch) const {
    TensorSpec joined = batch.arguments.front().spec();
    joined.shape[0] = batch.rows;
    return std::ranges::all_of(batch.arguments,
                               [&](const Tensor& x) { return function_.can_batch({joined}, x.dim(0)); });
  }

  void submit() {
    Batch batch = std::exchange(open_, {});
    if (batch.arguments.size() <= 1 || may_share_a_call(batch)) return start(std::move(batch));
    for (Item& item : batch.items) {
      Tensors arguments(item.error.empty() ? 1 : 0, item.argument);
      start({{std::move(item)}, std::move(arguments)});
    }
  }

  void start(Batch batch) {
    const Tensors& arguments = batch.arguments;
    if (!arguments.empty())
      batch.results = group_.submit(function_, {arguments.size() == 1 ? arguments.front() : concat(arguments)});
    running_.push_back(std::move(batch));
    if (running_.size() > 3 * group_.size()) finish_oldest();
  }

  void finish_oldest() {
    Batch batch = std::move(running_.front());
    running_.pop_front();
    const bool shared_out = batch.arguments.size() > 1 && share_out(batch);
    for (Item& item : batch.items) {
      if (item.error.empty() && !shared_out) {
        item.attempt([&] {
          item.results =
              batch.arguments.size() == 1 ? batch.results.get() : group_.submit(function_, {item.argument}).get();
        });
      }
      write(item);
    }
    done_ += batch.items.size();
    show_progress("scoring", done_, listing_.files.size());
  }

  /// Gives each file its rows of the results. If it cannot, the files must run one by one to show which is at fault.
  static bool share_out(Batch& batch) {
    Tensors results;
    try {
      results = batch.results.get();
    } catch (const Error&) {
      return false;
    }
    std::int64_t first = 0;
    for (Item& item : batch.items) {
      if (!item.error.empty()) continue;
      for (const Tensor& result : results) item.results.push_back(slice(result, 0, first, first + item.rows()));
      first += item.rows();
    }
    return true;
  }

  void write(Item& item) {
    if (item.error.empty()) {
      const std::vector<Row> rows = flags_.top || !flags_.labels.empty() ? class_rows(item) : output_rows(item);
      if (item.error.empty()) item.error = table_.objection(rows);
      if (item.error.empty()) return table_.add(item.name, rows);
    }
    const std::string prefix = path_of(item) + ": ";
    if (item.error.starts_with(prefix)) item.error.erase(0, prefix.size());
    print_error(prefix + item.error);
    table_.add_error(item.name, item.error);
    ++failed_;
  }

  /// Where a model fixes its batch size, an image fills it with copies, and only the first row counts.
  static std::int64_t rows_to_keep(const Item& item, std::int64_t rows) {
    return item.is_image && rows == item.rows() ? 1 : rows;
  }

  static std::vector<Row> output_rows(const Item& item) {
    if (!has_rows(item.results, item.rows())) return {{.outputs = item.results}};
    std::vector<Row> rows(rows_to_keep(item, item.rows()));
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      for (const Tensor& result : item.results) rows[i].outputs.push_back(select(result, 0, i));
    }
    return rows;
  }

  /// Flags that do not suit the model are no one file's fault, and end the run.
  std::vector<Row> class_rows(Item& item) {
    const Tensor scores = scores_of(model_.outputs().front().name, item.results.front());
    if (!flags_.labels.empty() && std::ssize(labels_) != scores.dim(1))
      labels_ = class_names(label_lines_, scores.dim(1), flags_.labels);
    std::vector<Row> rows(rows_to_keep(item, scores.dim(0)));
    item.attempt([&] {
      for (std::int64_t i = 0; i < std::ssize(rows); ++i)
        rows[i].classes = likeliest(path_of(item), select(scores, 0, i), flags_.top.value_or(default_top), labels_);
    });
    return rows;
  }

  const Request& request_;
  const RunFlags& flags_;
  std::string folder_;
  Model model_;
  Function function_;
  Listing listing_;
  std::vector<std::string> label_lines_;
  std::vector<std::string> labels_;
  Table table_;
  std::int64_t batch_rows_ = 1;

  Batch open_;
  std::deque<Batch> running_;
  std::size_t done_ = 0;
  std::size_t failed_ = 0;

  // Last, so that their threads end before what they use goes.
  DeviceGroup group_;
  std::deque<Worker> decoders_;
};

}  // namespace

int run_folder(const Model& model, const Request& request, const RunFlags& flags) {
  return Scorer(model, request, flags).run();
}

}  // namespace rabbet::cli
