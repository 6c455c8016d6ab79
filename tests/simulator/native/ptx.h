// A PTX module, decoded for the interpreter.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// These have the same numbers in CUDA and in HIP, where it has them.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kMisalignedAddress = 716,
  kLaunchFailed = 719,
  kNotSupported = 801,
};

struct Fault {
  Status status;
  std::string message;
};

struct Type {
  char kind = 0;  // b, u, s or f as in PTX, p for a predicate, and h for bf16
  int bits = 0;
  int count = 1;  // 2 for a packed pair, such as f16x2

  bool is_float() const { return kind == 'f' || kind == 'h'; }
  int bytes() const { return bits * count / 8; }
};

// Immediates, addresses of variables and special registers are all given registers too.
struct Operand {
  std::vector<int> registers;  // several for a vector, or for `value|predicate`
  i64 offset = 0;              // of an address
  bool is_negated = false, is_predicate = false;
};

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };

// What one lane computes from up to four operands.
using Function = std::function<u64(u64, u64, u64, u64)>;

class Warp;

struct Instruction {
  std::string text, name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;
  Operand guard;  // it has no register if every lane runs
  Space space = Space::kGeneric;
  Function function;
  void (*execute)(Warp&, const Instruction&, u64 lanes) = nullptr;  // null for control flow
  int target = -1;                                                  // of a branch
  int reconvergence = -1;                                           // its post-dominator
  bool is_in_loop = false;
  bool is_collective = false;  // whether every lane must run it together

  bool has(const std::string& modifier) const;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  int register_count = 0;
  std::map<int, u64> constants;         // by register
  std::map<int, std::string> specials;  // such as %tid.x
  std::vector<std::pair<int, int>> parameters;  // the offset and size of each
  int static_shared_bytes = 0, local_bytes = 0;
  int max_threads = 1024, required_threads = 0;
  int warp_size = 32;
  int shared_limit = 48 << 10;  // of dynamic shared memory, until the caller asks for more
};

struct Module {
  std::vector<std::unique_ptr<Kernel>> kernels;
};

// These throw a Fault for anything that they do not know.
Module parse(const std::string& text);
void decode(Instruction& instruction);
Function arithmetic(const Instruction& instruction);
void analyze_control_flow(std::vector<Instruction>& code);

u64 extend(u64 bits, Type type);  // to 64 bits, by the type's sign
double to_double(u64 bits, Type type);
u64 from_double(double value, Type type);
