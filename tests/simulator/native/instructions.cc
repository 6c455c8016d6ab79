// What each instruction does to a warp: its memory accesses, and its exchanges between lanes.

#include <algorithm>
#include <cstring>

#include "warp.h"

namespace {

// A generic address within one of these windows is in that space. Any other is global.
constexpr u64 kSharedWindow = u64(0x70) << 56, kLocalWindow = u64(0x71) << 56;

u64 window_of(Space space) {
  return space == Space::kShared ? kSharedWindow : space == Space::kLocal ? kLocalWindow : 0;
}

// Registers

void compute(Warp& warp, const Instruction& x, u64 lanes) {
  const u64* in[4];
  for (size_t n = 0; n < 4; n++) in[n] = warp.values(x.operands[std::min(n + 1, x.operands.size() - 1)]);
  u64* out = warp.values(x.operands[0]);
  FOR_EACH_LANE(lane, lanes) out[lane] = x.function(in[0][lane], in[1][lane], in[2][lane], in[3][lane]);
}

// A second predicate takes the comparison of a pair's high halves, or else the first one's opposite.
void compare_twice(Warp& warp, const Instruction& x, u64 lanes) {
  u64 *a = warp.values(x.operands[1]), *b = warp.values(x.operands[2]);
  FOR_EACH_LANE(lane, lanes) {
    u64 first = x.function(a[lane], b[lane], 0, 0), high = x.function(a[lane] >> 16, b[lane] >> 16, 0, 0);
    warp.values(x.operands[0], 0)[lane] = first;
    warp.values(x.operands[0], 1)[lane] = x.types[0].count == 2 ? high : !first;
  }
}

void repack(Warp& warp, const Instruction& x, u64 lanes) {
  auto &to = x.operands[0].registers, &from = x.operands[1].registers;
  Type given{'b', int(x.types[0].bits / from.size())}, taken{'b', int(x.types[0].bits / to.size())};
  FOR_EACH_LANE(lane, lanes) {
    u64 whole = 0;
    for (size_t n = 0; n < from.size(); n++) whole |= extend(warp.values(from[n])[lane], given) << n * given.bits;
    for (size_t n = 0; n < to.size(); n++) warp.values(to[n])[lane] = extend(whole >> n * taken.bits, taken);
  }
}

// Memory

// One access by each of some lanes. Making it checks their alignment, and counts their cost.
class Access {
 public:
  Access(Warp& warp, const Instruction& x, Space space, const Operand& address, u64 lanes, int bytes)
      : warp_(warp), space_(space), bytes_(bytes) {
    const u64* bases = warp.values(address);
    FOR_EACH_LANE(lane, lanes) {
      u64 at = addresses[lane] = bases[lane] + address.offset;
      for (Space windowed : {Space::kShared, Space::kLocal}) {
        if (space == Space::kGeneric && at >> 56 == window_of(windowed) >> 56) space_ = windowed;
      }
      if (window_of(space_)) addresses[lane] = u32(at);
      if (at % bytes) throw Fault{kMisalignedAddress, "a misaligned access"};
    }
    if (space_ == Space::kGeneric || space_ == Space::kGlobal) warp.counts.sectors += sectors(addresses, lanes);
    u64 conflicts = space_ == Space::kShared ? bank_conflicts(addresses, lanes, bytes) : 0;
    warp.counts.bank_conflicts += conflicts;
    warp.counts.bank_conflicts_in_loops += conflicts * x.is_in_loop;
  }

  void read(u64 lane, void* to) {
    if (space_ == Space::kShared) return warp_.shared->read(warp_.accessor(lane), addresses[lane], bytes_, to);
    memcpy(to, place(lane), bytes_);
  }

  void write(u64 lane, const void* from) {
    if (space_ == Space::kShared) return warp_.shared->write(warp_.accessor(lane), addresses[lane], bytes_, from);
    memcpy(place(lane), from, bytes_);
  }

  u64 addresses[64] = {};

 private:
  u8* place(u64 lane) {
    u64 at = addresses[lane], each = warp_.launch.kernel->local_bytes;
    if (space_ == Space::kParameter) return const_cast<u8*>(&warp_.launch.parameters.at(at));
    if (space_ != Space::kLocal) return global_memory(at, bytes_);
    if (at + bytes_ > each) throw Fault{kIllegalAddress, "a stray access to local memory"};
    return &warp_.local[lane * each + at];
  }

  Warp& warp_;
  Space space_;
  int bytes_;
};

void load(Warp& warp, const Instruction& x, u64 lanes) {
  auto& parts = x.operands[0].registers;
  int each = x.types[0].bytes();
  Access access(warp, x, x.space, x.operands[1], lanes, each * parts.size());
  FOR_EACH_LANE(lane, lanes) {
    u8 bytes[32];
    access.read(lane, bytes);
    for (size_t n = 0; n < parts.size(); n++) {
      u64 value = 0;
      memcpy(&value, bytes + n * each, each);
      warp.values(parts[n])[lane] = extend(value, x.types[0]);
    }
  }
}

void store(Warp& warp, const Instruction& x, u64 lanes) {
  auto& parts = x.operands[1].registers;
  int each = x.types[0].bytes();
  Access access(warp, x, x.space, x.operands[0], lanes, each * parts.size());
  FOR_EACH_LANE(lane, lanes) {
    u8 bytes[32];
    for (size_t n = 0; n < parts.size(); n++) memcpy(bytes + n * each, &warp.values(parts[n])[lane], each);
    access.write(lane, bytes);
  }
}

void update(Warp& warp, const Instruction& x, u64 lanes) {
  bool has_result = x.name == "atom";
  Access access(warp, x, x.space, x.operands[has_result], lanes, x.types[0].bytes());
  const u64 *first = warp.values(x.operands[has_result + 1]), *last = warp.values(x.operands.back());
  FOR_EACH_LANE(lane, lanes) {
    u64 old = 0;
    access.read(lane, &old);
    u64 value = x.function(old, first[lane], last[lane], 0);
    access.write(lane, &value);
    if (has_result) warp.values(x.operands[0])[lane] = extend(old, x.types[0]);
  }
}

Function combiner(const Instruction& x) {
  Type bits{'b', 8 * x.types.at(0).bytes()};
  if (x.has("exch")) return [](u64, u64 value, u64, u64) { return value; };
  if (x.has("cas")) return [=](u64 old, u64 expected, u64 value, u64) { return old == extend(expected, bits) ? value : old; };
  Instruction plain = x;
  for (auto name : {"add", "min", "max", "and", "or", "xor"}) plain.name = x.has(name) ? name : plain.name;
  plain.modifiers = {"ftz"};  // an atomic on f32 flushes subnormals
  return arithmetic(plain);
}

// The bytes beyond the source's size are zeros, and are not read. A predicate may make that size 0.
void begin_copy(Warp& warp, const Instruction& x, u64 lanes) {
  u32 bytes = *warp.values(x.operands[2]);
  const Operand& last = x.operands[std::min<size_t>(x.operands.size() - 1, 3)];
  u64 sizes[64], reading = 0;
  FOR_EACH_LANE(lane, lanes) {
    u32 value = warp.values(last)[lane];
    sizes[lane] = last.is_predicate ? bytes * !(value & 1) : value;
    reading |= u64(sizes[lane] > 0) << lane;
  }
  Access to(warp, x, Space::kShared, x.operands[0], lanes, bytes);
  Access from(warp, x, Space::kGlobal, x.operands[1], reading, bytes);
  FOR_EACH_LANE(lane, lanes) {
    AsyncCopy copy{u32(lane), u32(to.addresses[lane]), bytes, {}};
    u32 size = sizes[lane];
    if (size > bytes) throw Fault{kLaunchFailed, "a copy's source is larger than its destination"};
    if (size) memcpy(&copy.content, global_memory(from.addresses[lane], size), size);
    warp.shared->begin_copy(warp.accessor(lane), copy.address, bytes);
    warp.copies.back().push_back(copy);
  }
  warp.counts.async_copies++;
}

void commit_copies(Warp& warp, const Instruction&, u64 lanes) {
  warp.require_every_lane(lanes);
  warp.copies.emplace_back();
}

void await_copies(Warp& warp, const Instruction& x, u64 lanes) {
  warp.require_every_lane(lanes);
  if (x.has("wait_all")) warp.copies.emplace_back();
  u64 pending = x.has("wait_all") ? 0 : *warp.values(x.operands[0]);
  for (; warp.copies.size() > pending + 1; warp.copies.pop_front()) {
    for (AsyncCopy& copy : warp.copies.front()) {
      warp.shared->end_copy(warp.accessor(copy.lane), copy.address, copy.bytes, &copy.content);
    }
  }
}

// Exchanges between lanes

void synchronize_lanes(Warp& warp, const Instruction&, u64 lanes) {
  warp.require_every_lane(lanes);
  warp.warp_barriers++;
}

void shuffle(Warp& warp, const Instruction& x, u64 lanes) {
  warp.require_every_lane(lanes);
  u64 given[64], *b = warp.values(x.operands[2]), *c = warp.values(x.operands[3]);
  std::copy_n(warp.values(x.operands[1]), warp.size, given);
  bool is_up = x.has("up"), is_down = x.has("down"), is_butterfly = x.has("bfly");
  FOR_EACH_LANE(lane, lanes) {
    i64 all = warp.size - 1, distance = b[lane] & all, segment = c[lane] >> 8 & all;
    i64 first = lane & segment, limit = first | (c[lane] & all & ~segment);
    i64 source = is_up ? lane - distance : is_down ? lane + distance : is_butterfly ? lane ^ distance : first | (distance & ~segment);
    bool is_valid = is_up ? source >= limit : source <= limit;
    warp.values(x.operands[0])[lane] = given[is_valid ? source : lane];
    if (x.operands[0].registers.size() > 1) warp.values(x.operands[0], 1)[lane] = is_valid;
  }
}

// Lanes 8m to 8m + 7 address the rows of matrix m. Lane l holds a pair of its row or column l / 4.
void move_matrices(Warp& warp, const Instruction& x, u64 lanes) {
  warp.require_every_lane(lanes);
  bool is_load = x.name == "ldmatrix", is_transposed = x.has("trans");
  auto& parts = x.operands[!is_load].registers;
  u64 addressing = (u64(1) << 8 * parts.size()) - 1;
  Access access(warp, x, x.space, x.operands[is_load], addressing, 16);
  uint16_t rows[32][8];
  FOR_EACH_LANE(lane, is_load ? addressing : 0) access.read(lane, rows[lane]);
  for (size_t m = 0; m < parts.size(); m++) {
    FOR_EACH_LANE(lane, lanes) {
      auto at = [&](u64 n) -> uint16_t& { return is_transposed ? rows[8 * m + n][lane / 4] : rows[8 * m + lane / 4][n]; };
      uint16_t &low = at(lane % 4 * 2), &high = at(lane % 4 * 2 + 1);
      u64& pair = warp.values(parts[m])[lane];
      if (is_load) pair = low | u64(high) << 16;
      else low = pair, high = pair >> 16;
    }
  }
  FOR_EACH_LANE(lane, is_load ? 0 : addressing) access.write(lane, rows[lane]);
}

// The operands of a matrix instruction, gathered from the lanes. Sums are rounded once.
struct Product {
  // Puts the elements of one register in a row of `matrix`, from depth `k` on.
  static void unpack(double* row, int k, u64 bits, Type type) {
    for (int n = 0; n < 32 / type.bits; n++, bits >>= type.bits) {
      row[k + n] = type.is_float() ? to_double(bits, type) : double(i64(extend(bits, type)));
    }
  }

  u64 added_to(u64 start, int row, int column, int depth, Type type) const {
    double total = -0.0;
    for (int k = 0; k < depth; k++) total += left[row][k] * right[column][k];
    return type.is_float() ? from_double(total + to_double(start, type), type) : start + i64(total);
  }

  double left[16][32], right[16][32];
};

// mma.sync.m16n8k16 on floats, and m16n8k32 on bytes.
void multiply(Warp& warp, const Instruction& x, u64 lanes) {
  warp.require_every_lane(lanes);
  Product product;
  int each = 32 / x.types[1].bits;
  FOR_EACH_LANE(lane, lanes) {
    int line = lane / 4, k = lane % 4 * each;
    for (int n = 0; n < 4; n++) {
      Product::unpack(product.left[line + n % 2 * 8], k + n / 2 * 4 * each, warp.values(x.operands[1], n)[lane], x.types[1]);
      if (n < 2) Product::unpack(product.right[line], k + n * 4 * each, warp.values(x.operands[2], n)[lane], x.types[2]);
    }
  }
  FOR_EACH_LANE(lane, lanes) {
    u64 sums[4];
    for (int n = 0; n < 4; n++) {
      u64 start = warp.values(x.operands[3], n)[lane];
      sums[n] = product.added_to(start, lane / 4 + n / 2 * 8, lane % 4 * 2 + n % 2, 8 * each, x.types[0]);
    }
    for (int n = 0; n < 4; n++) warp.values(x.operands[0], n)[lane] = sums[n];
  }
  warp.counts.matrix_instructions++;
}

// AMD's v_mfma_f32_16x16x16, which amd.ll spells as if it were PTX, on registers of 64 bits.
void multiply_as_amd(Warp& warp, const Instruction& x, u64 lanes) {
  warp.require_every_lane(lanes);
  Product product;
  Type type{*warp.values(x.operands[4]) ? 'h' : 'f', 16};
  FOR_EACH_LANE(lane, lanes) {
    for (int n = 0; n < 2; n++) {
      int k = lane / 16 * 4 + 2 * n;
      Product::unpack(product.left[lane % 16], k, warp.values(x.operands[1])[lane] >> 32 * n, type);
      Product::unpack(product.right[lane % 16], k, warp.values(x.operands[2])[lane] >> 32 * n, type);
    }
  }
  FOR_EACH_LANE(lane, lanes) {
    for (int n = 0; n < 2; n++) {
      u64 start = warp.values(x.operands[3], n)[lane], row = lane / 16 * 4 + 2 * n;
      auto sum = [&](int part) { return product.added_to(start >> 32 * part, row + part, lane % 16, 16, {'f', 32}); };
      warp.values(x.operands[0], n)[lane] = sum(0) | sum(1) << 32;
    }
  }
  warp.counts.matrix_instructions++;
}

// Blocks run one after another, so every write is visible at once.
void fence(Warp&, const Instruction&, u64) {}

void trap(Warp&, const Instruction&, u64) { throw Fault{kLaunchFailed, "a trap"}; }

}  // namespace

void decode(Instruction& x) {
  const std::string& name = x.name;
  for (auto [modifier, space] : {std::pair{"global", Space::kGlobal}, {"const", Space::kGlobal},
                                 {"shared", Space::kShared}, {"local", Space::kLocal}, {"param", Space::kParameter}}) {
    if (x.has(modifier)) x.space = space;
  }
  static const std::map<std::string, decltype(x.execute)> plain = {
      {"bra", nullptr}, {"ret", nullptr}, {"exit", nullptr},
      {"ld", load}, {"st", store}, {"ldmatrix", move_matrices}, {"stmatrix", move_matrices},
      {"shfl", shuffle}, {"mfma", multiply_as_amd},
      {"fence", fence}, {"membar", fence}, {"trap", trap},
  };
  for (auto other : {"bar", "barrier", "shfl", "ldmatrix", "stmatrix", "mma", "mfma"}) x.is_collective |= name == other;
  if (plain.count(name)) {
    x.execute = plain.at(name);
  } else if (name == "bar" || name == "barrier") {
    x.execute = x.has("warp") ? synchronize_lanes : nullptr;
  } else if (name == "mma" && x.types[0].bits == 32 && x.has(x.types[1].bits == 8 ? "m16n8k32" : "m16n8k16")) {
    x.execute = multiply;
  } else if (name == "cp" && !x.has("bulk")) {
    x.execute = x.has("commit_group") ? commit_copies : x.operands.size() > 1 ? begin_copy : await_copies;
  } else if (name == "atom" || name == "red") {
    x.execute = update, x.function = combiner(x);
  } else if (name == "cvta") {
    u64 shift = x.has("to") ? -window_of(x.space) : window_of(x.space);
    x.execute = compute, x.function = [=](u64 address, u64, u64, u64) { return address + shift; };
  } else if (name == "mov" && x.operands[0].registers.size() + x.operands[1].registers.size() > 2) {
    x.execute = repack;
  } else {
    x.function = arithmetic(x);
    x.execute = x.operands[0].registers.size() > 1 ? compare_twice : compute;
  }
}
