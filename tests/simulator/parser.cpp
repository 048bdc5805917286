// Reads the PTX that NVRTC writes.
#include <algorithm>
#include <set>

#include "machine.h"

namespace simulator {
namespace {

struct Token {
  std::string_view text;
  int line;
};

std::vector<Token> tokenize(const std::vector<std::string>& lines) {
  std::vector<Token> tokens;
  for (int line = 0; line < lines.size(); ++line) {
    for (std::string_view rest = lines[line]; !rest.empty() && !rest.starts_with("//");) {
      size_t size = 0;
      while (size < rest.size()) {
        if (rest.substr(size).starts_with("::")) {
          size += 2;
        } else if (std::isalnum(rest[size]) != 0 || std::strchr("_$%.", rest[size]) != nullptr) {
          ++size;
        } else {
          break;
        }
      }
      const std::string_view text = rest.substr(0, std::max<size_t>(size, 1));
      if (text == ".loc" || text == ".file" || text == ".version" || text == ".target" || text == ".address_size")
        break;
      if (std::isspace(text[0]) == 0) tokens.push_back({text, line});
      rest.remove_prefix(text.size());
    }
  }
  return tokens;
}

std::optional<Type> parse_type(std::string_view name) {
  if (name == "pred") return Type{'p', 1};
  const int count = name.ends_with("x2") ? 2 : 1;
  if (count == 2) name.remove_suffix(2);
  if (name == "e4m3") return Type{'E', 8, count};
  if (name == "tf32") return Type{'T', 32};
  if (name == "bf16") return Type{'B', 16, count};
  for (const int bits : {8, 16, 32, 64}) {
    if (name.size() > 1 && std::strchr("busf", name[0]) != nullptr && name.substr(1) == to_text(bits))
      return Type{name[0], bits, count};
  }
  return std::nullopt;
}

u32 round_up(u32 value, u32 step) { return (value + step - 1) / step * step; }

class Parser {
 public:
  explicit Parser(Module& module) : module_(module), tokens_(tokenize(module.lines)) {}

  void parse() {
    try {
      while (at_ < tokens_.size()) item();
      for (const Jump& jump : jumps_) module_.code[jump.from].target = lookup(jump.label, jump.scope).value();
      link_calls();
    } catch (const std::exception& error) {
      const int line = tokens_[std::min(at_, tokens_.size() - 1)].line;
      fault("cannot read the PTX near line ", line + 1, " (", error.what(), "): ", module_.lines[line]);
    }
  }

 private:
  static constexpr Reg unused = ~0U;

  struct Scope {
    int parent;
    std::map<std::string, u32, std::less<>> names;  ///< a register, or where a label or a function is in the code
  };
  struct Jump {
    size_t from;
    std::string_view label;
    int scope;
  };
  struct Variable {
    std::string name;
    u32 bytes = 1, alignment = 1;
    Type type;
  };
  struct Function {
    std::vector<Reg> results, parameters;
    Reg return_address;
  };

  std::string_view peek(int ahead = 0) const { return tokens_.at(at_ + ahead).text; }
  std::string_view next() { return tokens_.at(at_++).text; }
  bool accept(std::string_view text) { return peek() == text && ++at_ != 0; }
  void skip_past(std::string_view text) {
    while (next() != text) continue;
  }

  u64 integer() {
    const u64 value = accept("-") ? -integer() : std::stoull(std::string(next()), nullptr, 0);
    return accept("*") ? value * integer() : accept("+") ? value + integer() : value;
  }

  u64 literal(Type type) {
    const bool negative = peek() == "-";
    const std::string text(peek(negative ? 1 : 0));
    const int prefix = text.size() > 2 ? std::tolower(text[1]) : 0;
    if (prefix != 'f' && prefix != 'd' && text.find('.') == std::string::npos) return integer();
    at_ += negative ? 2 : 1;
    if (prefix == 'f') return std::stoull(text.substr(2), nullptr, 16) ^ (u64{negative} << 31);
    const double value =
        prefix == 'd' ? std::bit_cast<double>(std::stoull(text.substr(2), nullptr, 16)) : std::stod(text);
    return from_double({'f', type.bits == 64 ? 64 : 32}, negative ? -value : value);
  }

  Reg constant(u64 value, Module::Constant::Base base = Module::Constant::absolute) {
    const auto [entry, fresh] = constants_.try_emplace({value, base}, module_.registers);
    if (fresh) module_.constants.push_back({module_.registers++, value, base});
    return entry->second;
  }

  std::optional<u32> lookup(std::string_view name, int scope) {
    for (; scope >= 0; scope = scopes_[scope].parent) {
      const auto found = scopes_[scope].names.find(name);
      if (found == scopes_[scope].names.end()) continue;
      if (found->second == unused) found->second = module_.registers++;
      return found->second;
    }
    return std::nullopt;
  }

  void define(std::string_view name, u32 value) { scopes_[scope_].names[std::string(name)] = value; }

  void open_scope() {
    scopes_.push_back({scope_});
    scope_ = scopes_.size() - 1;
  }

  Variable variable() {
    Variable v;
    while (peek().starts_with('.')) {
      const std::string_view word = next();
      if (word.ends_with(".align")) v.alignment = integer();
      if (const auto type = parse_type(word.substr(1))) v.type = *type;
    }
    v.name = next();
    v.bytes = v.type.bytes();
    v.alignment = std::max(v.alignment, v.bytes);
    for (; accept("["); next()) v.bytes *= peek() == "]" ? 0 : integer();
    return v;
  }

  static u32 place(const Variable& v, u32& used) {
    used = round_up(used, v.alignment) + v.bytes;
    return used - v.bytes;
  }

  Reg local_variable() {
    const Variable v = variable();
    const Reg reg = constant(local_window + place(v, module_.local_bytes));
    define(v.name, reg);
    local_sizes_[reg] = v.bytes;
    return reg;
  }

  void global_variable() {
    const Variable v = variable();
    u8* data = module_.variables.emplace_back(allocate(v.bytes)).get();
    std::memset(data, 0, v.bytes);
    define(v.name, constant(reinterpret_cast<u64>(data)));
    for (u32 filled = 0; !accept(";");) {
      if (accept("=") || accept("{") || accept(",") || accept("}")) continue;
      const u64 value = literal(v.type);
      if (filled >= v.bytes) fault("too many values");
      std::memcpy(data + filled, &value, v.type.bytes());
      filled += v.type.bytes();
    }
  }

  void shared_variable() {
    const Variable v = variable();
    if (v.bytes == 0) {
      module_.dynamic_shared_alignment = std::max(module_.dynamic_shared_alignment, v.alignment);
      return define(v.name, constant(0, Module::Constant::dynamic_shared));
    }
    u32& used = kernel_ != nullptr ? kernel_->static_shared_bytes : common_shared_bytes_;
    define(v.name, constant(place(v, used), Module::Constant::static_shared));
  }

  void registers() {
    while (peek().starts_with('.')) next();
    const bool is_predicate = peek(-1).ends_with(".pred");
    do {
      if (is_predicate) predicates_.insert(peek());
      const std::string name(next());
      if (accept("<")) {
        for (u64 i = integer(); i-- > 0;) define(name + to_text(i), unused);
        next();
      } else {
        define(name, unused);
      }
    } while (accept(","));
  }

  Dim3 dimensions() {
    Dim3 result{1, 1, 1};
    for (int i = 0; i == 0 || accept(","); ++i) result.at(i) = integer();
    return result;
  }

  void entry() {
    const std::string name(next());
    kernel_ = &(module_.kernels[name] = {.module = &module_, .name = name, .entry = u32(module_.code.size())});
    kernel_->static_shared_bytes = common_shared_bytes_;
    open_scope();
    for (next(); !accept(")"); accept(",")) {
      const Variable v = variable();
      kernel_->parameters.push_back({place(v, kernel_->parameter_bytes), v.bytes});
      define(v.name, constant(param_window + kernel_->parameters.back().offset));
    }
    while (!accept("{")) {
      const std::string_view word = next();
      if (word == ".reqnctapercluster") kernel_->required_cluster = dimensions();
      if (word != ".maxntid" && word != ".reqntid") continue;
      const Dim3 most = dimensions();
      kernel_->most_threads = most[0] * most[1] * most[2];
    }
  }

  void function() {
    const auto list = [&] {
      std::vector<Reg> regs;
      for (const bool present = accept("("); present && !accept(")"); accept(",")) regs.push_back(local_variable());
      return regs;
    };
    open_scope();
    const std::vector<Reg> results = list();
    const std::string_view name = next();
    function_ = &(functions_[name] = {results, list(), module_.registers++});
    accept(".noreturn");
    if (accept(";")) return close_scope();
    next();
    scopes_[0].names[std::string(name)] = module_.code.size();
  }

  void close_scope() {
    scope_ = scopes_[scope_].parent;
    if (scope_ != 0) return;
    module_.code.push_back({.flow = Instruction::Flow::exit, .line = tokens_[at_ - 1].line});
    kernel_ = nullptr;
  }

  void item() {
    if (accept(";") || accept(".visible") || accept(".extern") || accept(".weak")) return;
    if (accept("{")) return open_scope();
    if (accept("}")) return close_scope();
    if (accept(".pragma")) return skip_past(";");
    if (accept(".section")) return skip_past("}");
    if (accept(".entry")) return entry();
    if (accept(".func")) return function();
    if (accept(".reg")) return registers();
    if (accept(".shared")) return shared_variable();
    if (accept(".global") || accept(".const")) return global_variable();
    if (accept(".local") || accept(".param")) return void(local_variable());
    if (peek().starts_with(".reg.") && !next().empty()) return registers();
    if (peek(1) != ":") return instruction();
    define(next(), module_.code.size());
    next();
  }

  Reg value(Type type) {
    if (peek() == "-" || std::isdigit(peek()[0]) != 0) return constant(literal(type));
    const std::string_view name = next();
    if (name == "_") return sink;
    if (name == "WARP_SZ") return constant(32);
    if (const auto reg = lookup(name, scope_)) return *reg;
    if (!name.starts_with('%')) fault("unknown name ", name);
    return module_.special_registers.try_emplace(std::string(name), module_.registers++).first->second;
  }

  Operand operand(Type type) {
    Operand result{.negated = accept("!")};
    int depth = 0;
    do {
      while (accept("[") || accept("{") || accept("(")) ++depth;
      if (peek() != ")") result.regs.push_back(value(type));
      if (accept("+") || peek() == "-") result.offset = integer();
      while (depth > 0 && (accept("]") || accept("}") || accept(")"))) --depth;
    } while (accept("|") || (depth > 0 && accept(",")));
    return result;
  }

  /// The callee may be defined further down, so `link_calls` fills in the call and the return.
  void call(const Instruction& in) {
    const std::vector<Reg> results = peek() == "(" ? operand({}).regs : std::vector<Reg>{};
    accept(",");
    const std::string_view name = next();
    const std::vector<Reg> arguments = accept(",") ? operand({}).regs : std::vector<Reg>{};
    calls_.push_back({module_.code.size(), name, results, arguments});
    module_.code.insert(module_.code.end(), 2, in);
  }

  Handler copy_variables(const std::vector<Reg>& to, const std::vector<Reg>& from, Reg link, u64 return_address) {
    std::vector<u32> sizes;
    for (const Reg reg : to) sizes.push_back(local_sizes_.at(reg));
    return per_lane([=](Warp& w) {
      const auto at = [&](Reg reg) { return w.at(Space::generic, w[reg], 1, Access::write); };
      for (size_t i = 0; i < to.size(); ++i) std::memcpy(at(to[i]), at(from.at(i)), sizes[i]);
      w[link] = return_address;
    });
  }

  void instruction() {
    Instruction in{.line = tokens_[at_].line};
    if (accept("@")) {
      in.negated = accept("!");
      in.guard = value({});
    }
    Statement s;
    for (std::string_view rest = next(); !rest.empty();) {
      const std::string_view part = rest.substr(0, rest.find('.'));
      rest.remove_prefix(std::min(rest.size(), part.size() + 1));
      if (s.name.empty()) {
        s.name = part;
      } else if (const auto type = parse_type(part)) {
        s.types.push_back(*type);
      } else {
        s.modifiers.emplace_back(part);
      }
    }
    if (s.name == "call") return call(in);
    if (s.name == "bra") {
      in.flow = Instruction::Flow::branch;
      jumps_.push_back({module_.code.size(), next(), scope_});
    } else if (s.name == "ret" && kernel_ == nullptr) {
      in.flow = Instruction::Flow::indirect;
      in.target = function_->return_address;
    } else if (s.name == "ret" || s.name == "exit") {
      in.flow = Instruction::Flow::exit;
    } else {
      for (; peek() != ";"; accept(",")) s.operands.push_back(operand(s.types.empty() ? Type{} : s.types.back()));
      s.last_is_predicate = predicates_.contains(peek(-1)) || peek(-1).starts_with("%p");
      in.run = decode(s);
      in.members = s.members;
    }
    module_.code.push_back(std::move(in));
  }

  Handler decode(Statement& s) {
    if ((s.name == "mov" || s.name == "wgmma") && !s.types.empty() && s.types[0].bits == 32)
      module_.accumulators.insert(module_.accumulators.end(), s.operands[0].regs.begin(), s.operands[0].regs.end());
    for (const auto decoder :
         {decode_bulk_copy, decode_memory, decode_synchronization, decode_matrix, decode_arithmetic}) {
      Handler handler = decoder(s);
      if (handler && s.modifiers.empty()) return handler;
      if (handler) return [modifier = s.modifiers[0]](Warp&, Mask) { fault("unknown modifier .", modifier); };
    }
    return [](Warp&, Mask) { fault("unknown instruction"); };
  }

  void link_calls() {
    for (const Call& call : calls_) {
      Instruction* in = &module_.code[call.at];
      const std::optional<u32> entry = lookup(call.callee, 0);
      if (!entry) {
        in->run = [name = std::string(call.callee)](Warp&, Mask) { fault("a call of ", name, ", which is not here"); };
        continue;
      }
      const Function& callee = functions_.at(call.callee);
      in[0].run = copy_variables(callee.parameters, call.arguments, callee.return_address, call.at + 1);
      in[0].flow = Instruction::Flow::branch;
      in[0].target = *entry;
      in[1].run = copy_variables(call.results, callee.results, sink, 0);
    }
  }

  struct Call {
    size_t at;
    std::string_view callee;
    std::vector<Reg> results, arguments;
  };

  Module& module_;
  std::vector<Token> tokens_;
  size_t at_ = 0;
  std::vector<Scope> scopes_{{-1}};
  int scope_ = 0;
  std::vector<Jump> jumps_;
  std::vector<Call> calls_;
  std::map<std::pair<u64, int>, Reg> constants_;
  std::map<Reg, u32> local_sizes_;
  std::set<std::string_view> predicates_;
  std::map<std::string_view, Function> functions_;
  Kernel* kernel_ = nullptr;
  Function* function_ = nullptr;
  u32 common_shared_bytes_ = 0;
};

}  // namespace

Module::Module(std::string_view ptx) {
  while (!ptx.empty()) {
    const std::string_view line = ptx.substr(0, ptx.find('\n'));
    lines.emplace_back(line);
    ptx.remove_prefix(std::min(ptx.size(), line.size() + 1));
  }
  Parser(*this).parse();
  std::ranges::sort(accumulators);
  accumulators.erase(std::ranges::unique(accumulators).begin(), accumulators.end());
  for (auto& [name, kernel] : kernels) kernel.most_dynamic_shared_bytes = (48 << 10) - kernel.static_shared_bytes;
}

bool Statement::take(std::string_view modifier) { return std::erase(modifiers, modifier) != 0; }

int Statement::choose(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return -1;
}

void Statement::ignore(std::initializer_list<std::string_view> harmless) {
  for (const std::string_view modifier : harmless) take(modifier);
}

void Statement::ignore_memory_hints() {
  ignore({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"});
  ignore({"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  if (take("L2::cache_hint")) operands.pop_back();
  std::erase_if(modifiers,
                [](const std::string& hint) { return hint.starts_with("L1::") || hint.starts_with("L2::"); });
}

}  // namespace simulator
