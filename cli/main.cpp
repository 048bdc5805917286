// The command line's grammar. CLI11 is slow to compile, so no other file includes it.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <utility>

#include "commands.h"
#include "python.h"
#include "quantize.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

/// "32x3x224x224".
Shape parse_sizes(const std::string& flag, const std::string& text) {
  Shape sizes;
  const char* const end = text.data() + text.size();
  for (const char* next = text.data();;) {
    const auto [stop, error] = std::from_chars(next, end, sizes.emplace_back());
    if (error != std::errc{} || sizes.back() < 0 || (stop != end && *stop != 'x' && *stop != ',')) {
      throw CLI::ValidationError(flag, "'" + text + "' is not a list of sizes such as 32x3x224x224");
    }
    if (stop == end) return sizes;
    next = stop + 1;
  }
}

NamedShape parse_named_shape(const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) return {"", parse_sizes("--shape", text)};
  return {text.substr(0, equals), parse_sizes("--shape", text.substr(equals + 1))};
}

std::string check_device_name(const std::string& name) {
  const bool numbered =
      name.starts_with("cuda:") && name.size() > 5 && name.find_first_not_of("0123456789", 5) == std::string::npos;
  return numbered || name == "auto" || name == "cpu" || name == "cuda" || name == "all"
             ? ""
             : "'" + name + "' is not auto, cpu, cuda, cuda:N or all";
}

std::string check_device_or_precision(const std::string& name) {
  const bool is_precision = std::ranges::any_of(precisions, [&](const auto& known) { return known.first == name; });
  return is_precision || check_device_name(name).empty() ? "" : "'" + name + "' is neither a device nor a precision";
}

std::string check_not_negative(const std::string& number) {
  return number.starts_with('-') ? "must not be negative" : "";
}

/// A flag whose value is one of a few words.
template <class T>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, T& value,
                        const std::vector<std::pair<std::string, T>>& choices, const std::string& help) {
  std::string words;
  std::string initial;
  for (const auto& [word, meaning] : choices) {
    words += (words.empty() ? "" : "|") + word;
    if (meaning == value) initial = word;
  }
  const auto choose = [&value, flag, choices, words](const std::string& word) {
    const auto found = std::ranges::find(choices, word, &std::pair<std::string, T>::first);
    if (found == choices.end()) throw CLI::ValidationError(flag, "'" + word + "' is not one of " + words);
    value = found->second;
  };
  return command.add_option_function<std::string>(flag, choose, help)->type_name(words)->default_str(initial);
}

/// A flag for values separated by commas. It takes one word, so that files may follow it.
template <class T>
CLI::Option* add_list(CLI::App& command, const std::string& flag, std::vector<T>& values, const std::string& help) {
  return command.add_option(flag, values, help)->delimiter(',')->allow_extra_args(false);
}

/// "256M".
std::string with_suffix(std::size_t amount) {
  std::string suffix;
  for (const char next : {'K', 'M', 'G'}) {
    if (amount % 1024 != 0) break;
    amount /= 1024;
    suffix = next;
  }
  return std::to_string(amount) + suffix;
}

CLI::Option* add_count(CLI::App& command, const std::string& flag, std::optional<std::int64_t>& value,
                       const std::string& help) {
  const auto set = [&value, flag](std::int64_t count) {
    if (count < 1) throw CLI::ValidationError(flag, "must be at least 1");
    value = count;
  };
  return command.add_option_function<std::int64_t>(flag, set, help);
}

CLI::Option* add_amount(CLI::App& command, const std::string& flag, std::size_t& value, const std::string& help) {
  constexpr bool kilo_is_1000 = false;
  return command.add_option(flag, value, help)
      ->transform(CLI::AsSizeValue(kilo_is_1000).description(""))
      ->transform(CLI::Validator(check_not_negative, ""))
      ->type_name("N")
      ->default_str(with_suffix(value));
}

void add_limits(CLI::App& command, ReadLimits& limits) {
  command.option_defaults()->group("Limits on files");
  add_amount(command, "--max-tensor-bytes", limits.max_tensor_bytes, "Of one tensor");
  add_amount(command, "--max-image-pixels", limits.max_image_pixels, "Of one image");
  add_amount(command, "--max-nodes", limits.max_nodes, "Of a model");
  add_amount(command, "--max-nesting", limits.max_nesting, "Of subgraphs and functions");
  add_amount(command, "--max-rank", limits.max_rank, "Axes of one tensor, up to 32");
  add_amount(command, "--max-loop-trips", limits.max_loop_trips, "Of all the loops in one call");
}

void add_device(CLI::App& command, Settings& settings) {
  command.option_defaults()->group("Engine");
  command
      .add_option("--device", settings.device,
                  "Where to run; auto is the first usable GPU, else the CPU; all scores a folder on every GPU")
      ->type_name("auto|cpu|cuda|cuda:N|all")
      ->check(CLI::Validator(check_device_name, ""))
      ->capture_default_str();
}

void add_settings(CLI::App& command, Settings& settings) {
  CompileOptions& options = settings.compile;
  options.on_progress = show_tuning;
  add_device(command, settings);
  add_choice(command, "--precision", options.precision, {precisions.begin(), precisions.end()},
             "How the f32 parts of the model run");
  add_list(command, "--keep-f32", options.keep_f32, "Nodes that stay f32 under f16 and bf16")->type_name("NODE[,NODE]");
  add_choice(command, "--tune", options.tune, {{"off", Tune::off}, {"quick", Tune::quick}, {"full", Tune::full}},
             "How hard to look for the fastest kernels");
  add_list(command, "--providers", options.providers, "Steps that these can run use no other; `devices` lists them")
      ->type_name("NAME[,NAME]");
  command.add_flag_callback(
      "--no-libraries", [&options] { options.libraries = false; }, "Use only Rabbet's own kernels");
  add_amount(command, "--workspace-limit", options.workspace_limit,
             "Bytes of scratch memory for a step, such as 64M; no limit by default")
      ->default_str("");
  add_limits(command, settings.limits);
}

/// An engine file's options stand for the flags that are not given.
void take_stored_options(const CLI::App& command, const std::string& model, CompileOptions& options) {
  const std::optional<EngineInfo> engine = inspect_engine(model);
  if (!engine) return;
  const auto take = [&](const char* flag, auto option) {
    if (command.count(flag) == 0) options.*option = engine->options.*option;
  };
  take("--precision", &CompileOptions::precision);
  take("--keep-f32", &CompileOptions::keep_f32);
  take("--tune", &CompileOptions::tune);
  take("--providers", &CompileOptions::providers);
  take("--no-libraries", &CompileOptions::libraries);
  take("--workspace-limit", &CompileOptions::workspace_limit);
}

void add_image_flags(CLI::App& command, ImageFlags& images) {
  PreprocessOptions& options = images.preprocess;
  const auto set_size = [&images](const std::string& text) {
    images.size = parse_sizes("--size", text);
    if (images.size.size() == 1) images.size.push_back(images.size.front());
    if (images.size.size() != 2) throw CLI::ValidationError("--size", "give HEIGHTxWIDTH, or one number for both");
  };
  command.option_defaults()->group("Images (the defaults are ImageNet's)");
  command.add_option_function<std::string>("--size", set_size, "Where the model leaves it free; else 224x224")
      ->type_name("HxW");
  command.add_option("--crop", options.crop, "The share of the short side that is kept")->capture_default_str();
  command.add_flag("--stretch", options.stretch, "Give up the aspect ratio");
  add_choice(command, "--resample", options.mode,
             {{"nearest", Interpolation::nearest}, {"linear", Interpolation::linear}, {"cubic", Interpolation::cubic}},
             "The filter that resizes");
  command.add_flag("--bgr", images.bgr, "Blue first");
  command.add_option("--white", options.white, "Pixels go from 0 to this before --mean and --std")
      ->capture_default_str();
  add_list(command, "--mean", options.mean, "Subtracted: one number, or one a channel")->type_name("X[,X,X]");
  add_list(command, "--std", options.deviation, "Then divided by: likewise")->type_name("X[,X,X]");
}

CLI::App& add_model_command(CLI::App& app, const std::string& name, const std::string& help, Request& request) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("MODEL", request.model, "An ONNX file, or an engine file")->required()->type_name("");
  return command;
}

void add_files(CLI::App& command, Request& request) {
  command.add_option("FILE", request.files, "[NAME=]FILE: .npy, .pb, JPEG or PNG; unnamed ones bind in order")
      ->type_name("");
}

void add_shapes(CLI::App& command, Request& request) {
  const auto parse = [&request](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) request.shapes.push_back(parse_named_shape(text));
  };
  command
      .add_option_function<std::vector<std::string>>("--shape", parse, "An input's shape; unnamed ones bind in order")
      ->type_name("[NAME=]32x3x224x224")
      ->allow_extra_args(false);
}

/// Levenshtein's, whatever the case of `typed`.
std::size_t edit_distance(std::string_view typed, std::string_view name) {
  std::vector<std::size_t> row(name.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : typed) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replacing = diagonal + (std::tolower(letter) == name[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replacing, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

struct CommandLine {
  CommandLine() {
    app.set_version_flag("--version", "rabbet " + version());
    app.require_subcommand(0, 1);
    app.footer(
        "`rabbet COMMAND --help` lists a command's flags.\nExit status: 0 done, 1 bad input or a failed check, 2 bad "
        "usage.");
    add_run();
    add_generate();
    add_bench();
    add_explain();
    add_profile();
    add_check();
    add_quantize();
    add_build();
    app.add_subcommand("serve", "Serve a model over HTTP, in the Open Inference Protocol");
    add_inspect();
    app.add_subcommand("devices", "List devices and library versions, and say why a back end is off")->callback([this] {
      status = devices();
    });
    for (CLI::App* command : app.get_subcommands({})) command->footer("");
  }

  /// Adds the settings, and what to do.
  void on_model(CLI::App& command, const std::function<int()>& act) {
    add_settings(command, request.settings);
    command.callback([this, &command, act] {
      take_stored_options(command, request.model, request.settings.compile);
      status = act();
    });
  }

  void add_run() {
    CLI::App& command = add_model_command(app, "run", "Run a model on files, or score a folder of them", request);
    add_files(command, request);
    command.add_option("--out", run_flags.out, "Write output_0.npy, ... there; for a folder, the .csv or .jsonl table")
        ->type_name("DIR|FILE");
    add_count(command, "--top", run_flags.top, "Give the K likeliest classes")->type_name("K");
    command.add_option("--labels", run_flags.labels, "Class names, one a line")->type_name("FILE");
    command.option_defaults()->group("Scoring a folder");
    add_count(command, "--batch", run_flags.batch, "The most rows a call, where files can share one; 32 by default")
        ->type_name("N");
    add_choice(command, "--format", run_flags.format, {{"csv", TableFormat::csv}, {"jsonl", TableFormat::json_lines}},
               "Of the table; by default it follows --out, and is csv on standard output");
    add_image_flags(command, request.images);
    on_model(command, [this] { return run(request, run_flags); });
  }

  void add_generate() {
    CLI::App& command = add_model_command(app, "generate", "Continue prompts of token ids with a decoder", request);
    GenerateOptions& options = generate_flags.options;
    DecoderNames& names = generate_flags.names;
    command.add_option("PROMPT", generate_flags.prompts, "Token ids, such as 1,2,3, for each row; or one .npy file")
        ->required()
        ->allow_extra_args()
        ->type_name("");
    command.add_option("--max-new-tokens", options.max_new_tokens, "The most for a row")->capture_default_str();
    command.add_option("--temperature", options.temperature, "0 is greedy")->capture_default_str();
    command.add_option("--top-k", options.top_k, "Draw from only so many of the likeliest tokens");
    command.add_option("--top-p", options.top_p, "Draw from the fewest that hold this share of the probability");
    command.add_option("--seed", options.seed, "Makes the draws repeatable")
        ->check(CLI::Validator(check_not_negative, ""));
    add_list(command, "--stop", options.stop_tokens, "A row ends with the first of these")->type_name("ID[,ID]");
    command.add_option("--input", request.files, "Another input of the model, such as encoder_hidden_states")
        ->type_name("NAME=FILE.npy")
        ->allow_extra_args(false);
    command.option_defaults()->group("Ports that have unusual names");
    command.add_option("--ids", names.ids, "The input for token ids")->type_name("NAME");
    command.add_option("--mask", names.mask, "The input for the attention mask")->type_name("NAME");
    command.add_option("--positions", names.positions, "The input for position ids")->type_name("NAME");
    command.add_option("--logits", names.logits, "The output for logits")->type_name("NAME");
    add_list(command, "--cache", generate_flags.cache, "Each input of the cache, and its next value")
        ->type_name("INPUT=OUTPUT[,...]");
    on_model(command, [this] { return generate(request, generate_flags); });
  }

  void add_bench() {
    CLI::App& command =
        add_model_command(app, "bench", "Time a model, on random inputs unless files are given", request);
    add_files(command, request);
    add_shapes(command, request);
    command.add_flag("--json", json, "Print one JSON object");
    add_image_flags(command, request.images);
    on_model(command, [this] { return bench(request, json); });
  }

  void add_explain() {
    CLI::App& command = add_model_command(app, "explain", "Show each step of a model's plan, and why it won", request);
    add_files(command, request);
    add_shapes(command, request);
    command.add_option("--target", target, "Predict the plan for a device that need not be here")
        ->type_name("cpu|sm_90|...");
    command.add_flag("--json", json, "Print one JSON object");
    add_image_flags(command, request.images);
    on_model(command, [this] { return explain(request, target, json); });
  }

  void add_profile() {
    CLI::App& command = add_model_command(app, "profile", "Time each step of a model, against its floor", request);
    add_files(command, request);
    add_shapes(command, request);
    command.add_option("--html", profile_flags.html, "Write one self-contained page")->type_name("FILE");
    command.add_option("--trace", profile_flags.trace, "Write a trace that Perfetto opens")->type_name("FILE");
    command.add_flag("--json", json, "Print one JSON object");
    add_image_flags(command, request.images);
    on_model(command, [this] { return profile(request, profile_flags, json); });
  }

  void add_check() {
    CLI::App& command =
        *app.add_subcommand("check", "Compare a model's outputs with the expected ones, or with another run's");
    command
        .add_option("DIR", check_flags.paths,
                    "Each holds model.onnx and test_data_set_*/; with --against, MODEL [[NAME=]FILE...]")
        ->required()
        ->type_name("");
    CLI::Option* against = command
                               .add_option("--against", check_flags.against,
                                           "Run the model there too, and name the first node where the runs part")
                               ->type_name("DEVICE|PRECISION")
                               ->check(CLI::Validator(check_device_or_precision, ""));
    add_shapes(command, request);
    command.get_option("--shape")->needs(against);
    command.add_option("--rtol", check_flags.rtol, "A value may be off by atol + rtol * |expected|")
        ->check(CLI::Validator(check_not_negative, ""));
    command.add_option("--atol", check_flags.atol, "By default both follow the precision")
        ->check(CLI::Validator(check_not_negative, ""));
    add_image_flags(command, request.images);
    add_settings(command, request.settings);
    command.callback([this, &command] {
      if (!check_flags.against.empty())
        take_stored_options(command, check_flags.paths.front(), request.settings.compile);
      status = check_flags.against.empty() ? check(request.settings, check_flags) : check_against(request, check_flags);
    });
  }

  void add_quantize() {
    QuantizeFlags& flags = quantize_flags;
    CLI::App& command =
        add_model_command(app, "quantize", "Write a model in int8, fp8 or int4, and report its error", request);
    command
        .add_option("DATA", request.files,
                    "[NAME=]FILE or FOLDER of typical inputs: .npy, .npz, JPEG or PNG; int4 needs none")
        ->type_name("");
    command.add_option("--to", flags.to, "Weights and activations in 8 bits, or only the weights in 4")
        ->required()
        ->check(CLI::IsMember({"int8", "fp8", "int4"}).description(""))
        ->type_name("int8|fp8|int4");
    command.add_option("--out", flags.out, "The ONNX file to write")->required()->type_name("FILE");
    const auto set_limit = [&flags](double limit) {
      if (!std::isfinite(limit) || limit <= 0) throw CLI::ValidationError("--max-error", "must be a positive number");
      flags.max_error = limit;
    };
    CLI::Option* limit =
        command
            .add_option_function<double>("--max-error", set_limit,
                                         "Keep the worst layers in floats until the relative error is at most this")
            ->type_name("X");
    add_list(command, "--keep", flags.keep, "Layers that stay in floats; * and ? are wildcards")
        ->type_name("NODE[,NODE]");
    add_list(command, "--outputs", flags.outputs, "Those whose error counts; by default the float ones but a KV cache")
        ->type_name("NAME[,NAME]");
    command.add_flag("--symmetric", flags.symmetric, "For int4: no zero points, which is smaller and less accurate");
    command.add_flag("--no-measure", flags.no_measure, "Skip the comparison with the float model")->excludes(limit);
    command.add_flag("--json", json, "Print one JSON object");
    add_image_flags(command, request.images);
    add_device(command, request.settings);
    add_limits(command, request.settings.limits);
    command.callback([this] { quantize(request, quantize_flags, json); });
  }

  void add_build() {
    CLI::App& command =
        add_model_command(app, "build", "Write an engine file: the model with its tuned kernels", request);
    add_files(command, request);
    add_shapes(command, request);
    command.get_option("--shape")->description("An input's shape; give it again for each further call to tune for");
    command.add_option("--out", engine_path, "The file to write")->required()->type_name("FILE.rabbet");
    add_image_flags(command, request.images);
    on_model(command, [this] { return build(request, engine_path); });
  }

  void add_inspect() {
    CLI::App& command =
        add_model_command(app, "inspect", "Describe a model, and list every node that is unsupported", request);
    command.add_flag("--json", json, "Print one JSON object");
    add_limits(command, request.settings.limits);
    command.callback([this] { status = inspect(request, json); });
  }

  int refuse_command(const std::string& word) {
    const auto distance = [&](const CLI::App* command) { return edit_distance(word, command->get_name()); };
    const CLI::App* nearest = std::ranges::min(app.get_subcommands({}), {}, distance);
    const bool is_near =
        2 * distance(nearest) <= nearest->get_name().size() + 1 || word.starts_with(nearest->get_name());
    print_error(fmt::format("there is no command '{}'; {}", word,
                            is_near ? "did you mean `rabbet " + nearest->get_name() + "`?" : "see `rabbet --help`"));
    return exit_bad_usage;
  }

  int execute(int argc, char** argv) {
    if (argc > 1 && argv[1] == std::string_view("serve"))  // its flags are Python's to read
      hand_over("serve", "serve", "rabbet._serving.command", "main(sys.argv[1:])", {argv + 2, argv + argc});
    try {
      // CLI11 would take "[1, 2]" for two prompts.
      std::vector<std::string> words(std::make_reverse_iterator(argv + argc), std::make_reverse_iterator(argv + 1));
      for (std::string& word : words) word += words.back() == "generate" && word.ends_with(']') ? " " : "";
      app.parse(std::move(words));
    } catch (const CLI::Success& answer) {
      return app.exit(answer);
    } catch (const CLI::ParseError& error) {
      const std::vector<CLI::App*> chosen = app.get_subcommands();
      if (chosen.empty() && argc > 1 && argv[1][0] != '-') return refuse_command(argv[1]);
      print_error(error.what() +
                  ("; see `rabbet " + (chosen.empty() ? "" : chosen.front()->get_name() + " ") + "--help`"));
      return exit_bad_usage;
    } catch (const BadUsage& error) {
      print_error(error.what());
      return exit_bad_usage;
    }
    if (app.get_subcommands().empty()) std::fputs(app.help().c_str(), stderr);
    return status;
  }

  CLI::App app{"Rabbet runs ONNX models, fused and tuned, on NVIDIA GPUs and the CPU.", "rabbet"};
  Request request;
  RunFlags run_flags;
  GenerateFlags generate_flags;
  ProfileFlags profile_flags;
  CheckFlags check_flags;
  QuantizeFlags quantize_flags;
  std::string target;
  std::string engine_path;
  bool json = false;
  int status = exit_bad_usage;
};

}  // namespace
}  // namespace rabbet::cli

int main(int argc, char** argv) {
  using namespace rabbet::cli;
  try {
    rabbet::set_warning_handler(print_warning);
    const int status = CommandLine().execute(argc, argv);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    print_error("cannot write to standard output");
  } catch (const std::bad_alloc&) {
    print_error("out of host memory");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return exit_failed;
}
