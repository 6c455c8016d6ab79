#include "warp.h"

#include <algorithm>
#include <utility>

namespace {

constexpr u64 kGarbage = 0x7ff5bad57fd57fd5;  // a NaN of every width

u32 threads_of(const Launch& launch) { return launch.block[0] * launch.block[1] * launch.block[2]; }

void run_block(std::vector<Warp>& warps) {
  while (true) {
    std::vector<const Instruction*> barriers;
    for (Warp& warp : warps) barriers.push_back(warp.run_to_barrier());
    if (std::count(barriers.begin(), barriers.end(), barriers[0]) != i64(warps.size())) {
      throw Fault{kLaunchFailed, "a divergent barrier: not every warp reaches it"};
    }
    if (!barriers[0]) return;
    for (Warp& warp : warps) warp.block_barriers++;
  }
}

}  // namespace

void run(const Launch& launch, Counts& counts) {
  std::vector<Warp> warps;
  for (u32 first = 0; first < threads_of(launch); first += launch.kernel->warp_size) {
    warps.emplace_back(launch, warps.size(), counts);
  }
  counts.launches++;
  auto [across, down, deep] = launch.grid;
  for (u64 n = 0; n < u64(across) * down * deep; n++) {
    SharedMemory shared(launch.kernel->static_shared_bytes + launch.shared_bytes);
    std::array<u32, 3> block{u32(n % across), u32(n / across % down), u32(n / across / down)};
    for (Warp& warp : warps) warp.start(block, shared);
    run_block(warps);
  }
}

Warp::Warp(const Launch& launch, u32 number, Counts& counts)
    : launch(launch),
      number(number),
      size(launch.kernel->warp_size),
      counts(counts),
      local(size * launch.kernel->local_bytes, 0xff),
      registers_(size * launch.kernel->register_count, kGarbage),
      every_lane_(~u64(0) >> (64 - std::min(size, threads_of(launch) - number * size))) {
  for (auto [index, value] : launch.kernel->constants) std::fill_n(values(index), size, value);
}

void Warp::start(std::array<u32, 3> block, SharedMemory& memory) {
  for (auto& [index, name] : launch.kernel->specials) {
    FOR_EACH_LANE(lane, every_lane_) values(index)[lane] = special(name, lane, block);
  }
  shared = &memory;
  copies.assign(1, {});
  paths_ = {{0, int(launch.kernel->code.size()), every_lane_}};
}

u64 Warp::special(const std::string& name, u32 lane, std::array<u32, 3> block) const {
  u32 thread = number * size + lane, axis = name.back() - 'x';
  auto [across, down, deep] = launch.block;
  if (name.starts_with("%tid.")) return std::array{thread % across, thread / across % down, thread / across / down}[axis];
  if (name.starts_with("%ntid.")) return launch.block[axis];
  if (name.starts_with("%ctaid.")) return block[axis];
  if (name.starts_with("%nctaid.")) return launch.grid[axis];
  if (name == "%laneid") return lane;
  if (name == "%SP" || name == "%SPL") return kGarbage;  // these are plain registers
  throw Fault{kLaunchFailed, "this register is not simulated: " + name};
}

void Warp::require_every_lane(u64 lanes) const {
  if (lanes != every_lane_) throw Fault{kLaunchFailed, "a divergent barrier or warp instruction"};
}

const Instruction* Warp::run_to_barrier() {
  while (!paths_.empty() || waiting_.lanes) {
    if (paths_.empty()) {
      require_every_lane(waiting_.lanes);
      paths_ = {std::exchange(waiting_, {})};
    }
    Path& path = paths_.back();
    if (path.next == path.end || !path.lanes) {
      paths_.pop_back();
      continue;
    }
    if (launch.kernel->code[path.next].is_collective && path.lanes != every_lane_) {
      wait_for_other_lanes();
      continue;
    }
    const Instruction& instruction = launch.kernel->code[path.next++];
    u64 lanes = path.lanes;
    if (!instruction.guard.registers.empty()) {
      const u64* guard = values(instruction.guard);
      FOR_EACH_LANE(lane, path.lanes) lanes ^= u64((guard[lane] & 1) == instruction.guard.is_negated) << lane;
    }
    counts.instructions++;
    if (!lanes) continue;
    try {
      if (instruction.execute) {
        instruction.execute(*this, instruction, lanes);
      } else if (instruction.target >= 0) {
        branch(instruction, lanes);
      } else {
        require_every_lane(lanes);
        return &instruction;
      }
    } catch (Fault& fault) {
      fault.message += ", at `" + instruction.text + "` in " + launch.kernel->name;
      throw;
    }
  }
  return nullptr;
}

// Lanes may take different paths to one such instruction, since each has its own program counter.
void Warp::wait_for_other_lanes() {
  auto [next, end, lanes] = paths_.back();
  if (waiting_.lanes && waiting_.next != next) require_every_lane(lanes);
  waiting_ = {next, int(launch.kernel->code.size()), waiting_.lanes | lanes};
  for (Path& path : paths_) path.lanes &= ~lanes;
}

void Warp::branch(const Instruction& instruction, u64 taken) {
  Path path = paths_.back();
  if (taken == path.lanes) {
    paths_.back().next = instruction.target;
    return;
  }
  int end = instruction.reconvergence;
  if (end == path.end) paths_.pop_back();  // or a loop that lanes leave in turn would pile these up
  else paths_.back().next = end;
  paths_.push_back({instruction.target, end, taken});
  paths_.push_back({path.next, end, path.lanes & ~taken});
}
