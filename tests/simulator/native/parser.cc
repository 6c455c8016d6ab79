// Turns the text of PTX into kernels.

#include <algorithm>
#include <cstring>

#include "memory.h"
#include "ptx.h"

bool Instruction::has(const std::string& modifier) const {
  return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end();
}

namespace {

bool is_word(char c) { return isalnum(c) || (c && strchr("_$%.", c)); }

// Comments and debug information are dropped. Neither ends in a semicolon.
std::vector<std::string> tokenize(const std::string& text) {
  std::vector<std::string> tokens;
  auto skip_to = [&](size_t at, const char* end) { return std::min(text.find(end, at), text.size()); };
  for (size_t at = 0; at < text.size();) {
    size_t end = at;
    while (is_word(text[end]) || (end > at && !text.compare(end, 2, "::"))) end += text[end] == ':' ? 2 : 1;
    std::string token = text.substr(at, std::max<size_t>(end - at, 1));
    if (!text.compare(at, 2, "//") || token == ".loc" || token == ".file") {
      at = skip_to(at, "\n");
    } else if (!text.compare(at, 2, "/*")) {
      at = skip_to(at, "*/") + 2;
    } else if (token == ".section") {
      at = skip_to(at, "}") + 1;
    } else {
      if (!isspace(token[0])) tokens.push_back(token);
      at += token.size();
    }
  }
  return tokens;
}

Type type_named(const std::string& name) {
  if (name == "pred") return {'p', 1};
  bool is_brain = name.rfind("bf", 0) == 0;
  char* rest;
  int bits = strtol(name.c_str() + 1 + is_brain, &rest, 10), count = strcmp(rest, "x2") ? 1 : 2;
  if (!strchr("busf", name[0]) || bits < 8 || (*rest && count == 1)) return {};
  return {is_brain ? 'h' : name[0], bits, count};
}

u64 number(const std::string& token) {
  bool is_float = token[0] == '0' && token.size() > 1 && strchr("fFdD", token[1]);
  return is_float ? std::stoull(token.substr(2), nullptr, 16) : std::stoull(token, nullptr, 0);
}

int aligned(int offset, int alignment) { return (offset + alignment - 1) / alignment * alignment; }

struct Variable {
  std::string name;
  int alignment = 1, bytes = 0, element_bytes = 0;
};

class Parser {
 public:
  explicit Parser(const std::string& text) : tokens_(tokenize(text)) {}

  Module module() {
    Module module;
    while (at_ < tokens_.size()) {
      std::string token = take();
      if (token == ".entry") module.kernels.push_back(entry());
      if (token == ".shared") shared_.push_back(variable());
      if (token == ".global" || token == ".const") table();
      if (token == ".func") throw Fault{kInvalidPtx, "functions are not simulated"};
    }
    return module;
  }

 private:
  std::string take() {
    if (at_ == tokens_.size()) throw Fault{kInvalidPtx, "the text ends early"};
    return tokens_[at_++];
  }

  bool accept(const char* token) { return at_ < tokens_.size() && tokens_[at_] == token && ++at_; }

  u64 signed_number() { return accept("-") ? -number(take()) : number(take()); }

  Variable variable() {
    Variable found;
    bool is_pointer = false;  // then `.align` is that of what it points to
    while ((found.name = take())[0] == '.') {
      is_pointer |= found.name == ".ptr";
      int alignment = found.name == ".align" ? number(take()) : type_named(found.name.substr(1)).bytes();
      if (!is_pointer) found.alignment = std::max(found.alignment, alignment);
      if (found.name != ".align" && alignment) found.bytes = found.element_bytes = alignment;
    }
    if (accept("[")) {
      found.bytes *= tokens_[at_] == "]" ? 0 : number(take());
      take();
    }
    return found;
  }

  void table() {
    Variable found = variable();
    u8* place = allocate(std::max(found.bytes, 1), 0);
    addresses_[found.name] = u64(place);
    if (!accept("=")) return;
    accept("{");
    do {
      u64 value = signed_number();
      place = std::copy_n(reinterpret_cast<u8*>(&value), found.element_bytes, place);
    } while (accept(","));
  }

  std::unique_ptr<Kernel> entry() {
    auto kernel = std::make_unique<Kernel>();
    kernel_ = kernel.get();
    kernel->name = take();
    registers_.clear();
    for (int size = 0; !accept(")");) {
      if (take() != ".param") continue;
      Variable found = variable();
      addresses_[found.name] = size = aligned(size, found.alignment);
      kernel->parameters.emplace_back(size, found.bytes);
      size += found.bytes;
    }
    while (!accept("{")) {
      std::string token = take();
      if (token == ".maxntid") kernel->max_threads = number(take());
      if (token == ".reqntid") kernel->required_threads = number(take());
    }
    body();
    place_shared_variables();
    return kernel;
  }

  void body() {
    std::map<std::string, int> labels;
    std::map<int, std::string> targets;
    auto& code = kernel_->code;
    for (int depth = 1; depth;) {
      if (accept("{") || accept("}")) {
        depth += tokens_[at_ - 1] == "{" ? 1 : -1;
      } else if (tokens_[at_][0] == '.') {
        declaration();
      } else if (tokens_.at(at_ + 1) == ":") {
        labels[take()] = code.size();
        take();
      } else if (!accept(";")) {
        code.push_back(instruction(targets));
      }
    }
    code.push_back({"ret", "ret"});
    for (auto& [position, label] : targets) code[position].target = labels.at(label);
    analyze_control_flow(code);
  }

  void declaration() {
    if (accept(".shared")) shared_.push_back(variable());
    if (accept(".local")) {
      Variable found = variable();
      addresses_[found.name] = aligned(kernel_->local_bytes, found.alignment);
      kernel_->local_bytes = addresses_[found.name] + found.bytes;
    }
    while (take() != ";") continue;
  }

  // Dynamic shared memory follows the static.
  void place_shared_variables() {
    std::stable_partition(shared_.begin(), shared_.end(), [](auto& x) { return x.bytes; });
    for (auto& found : shared_) {
      if (!registers_.count(found.name)) continue;
      int start = aligned(kernel_->static_shared_bytes, found.alignment);
      kernel_->constants[registers_[found.name]] = start;
      kernel_->static_shared_bytes = start + found.bytes;
    }
  }

  Instruction instruction(std::map<int, std::string>& targets) {
    Instruction result;
    size_t first = at_;
    if (accept("@")) result.guard = operand();
    std::string opcode = take();
    for (size_t start = 0, end; start < opcode.size(); start = end + 1) {
      end = std::min(opcode.find('.', start), opcode.size());
      std::string part = opcode.substr(start, end - start);
      if (!start) result.name = part;
      else if (type_named(part).kind) result.types.push_back(type_named(part));
      else result.modifiers.push_back(part.substr(0, part.find("::")));
    }
    if (result.name == "bra") targets[kernel_->code.size()] = take();
    while (!accept(";")) {
      result.operands.push_back(operand());
      accept(",");
    }
    for (size_t n = first; n + 1 < at_; n++) result.text += tokens_[n] + " ";
    decode(result);
    return result;
  }

  Operand operand() {
    Operand result;
    bool is_address = accept("["), is_vector = accept("{");
    result.is_negated = accept("!");
    result.is_predicate = tokens_.at(at_).starts_with("%p");  // as LLVM names them
    do result.registers.push_back(register_of(accept("-") ? "-" + take() : take()));
    while (accept("|") || (is_vector && accept(",")));
    if (is_address && accept("+")) result.offset = signed_number();
    if (is_address || is_vector) take();
    return result;
  }

  int register_of(const std::string& token) {
    auto [place, is_new] = registers_.emplace(token, kernel_->register_count);
    if (!is_new) return place->second;
    int index = kernel_->register_count++;
    if (token[0] == '-') kernel_->constants[index] = -number(token.substr(1));
    if (isdigit(token[0])) kernel_->constants[index] = number(token);
    if (addresses_.count(token)) kernel_->constants[index] = addresses_[token];
    if (token[0] == '%' && !isdigit(token.back())) kernel_->specials[index] = token;
    return index;
  }

  std::vector<std::string> tokens_;
  size_t at_ = 0;
  Kernel* kernel_ = nullptr;
  std::map<std::string, int> registers_;
  std::map<std::string, u64> addresses_;  // of the variables that are not shared
  std::vector<Variable> shared_;
};

}  // namespace

Module parse(const std::string& text) { return Parser(text).module(); }
