// Runs a grid: a block at a time, and in it a warp at a time, from one barrier to the next.
#pragma once

#include <array>
#include <bit>
#include <deque>

#include "memory.h"
#include "ptx.h"

// tests/simulator/__init__.py repeats this layout.
struct Counts {
  u64 launches, instructions, matrix_instructions;  // an instruction counts once for a warp
  u64 sectors, async_copies, bank_conflicts, bank_conflicts_in_loops;
};

struct Launch {
  const Kernel* kernel;
  std::array<u32, 3> grid, block;
  u64 shared_bytes;
  std::vector<u8> parameters;
};

// Throws a Fault.
void run(const Launch& launch, Counts& counts);

#define FOR_EACH_LANE(lane, lanes) \
  for (u64 rest_ = lanes, lane; lane = std::countr_zero(rest_), rest_; rest_ &= rest_ - 1)

struct AsyncCopy {
  u32 lane, address, bytes;
  std::array<u8, 16> content;
};

class Warp {
 public:
  Warp(const Launch& launch, u32 number, Counts& counts);

  void start(std::array<u32, 3> block, SharedMemory& memory);
  // Returns the barrier at which it now waits, or null if it has ended.
  const Instruction* run_to_barrier();

  u64* values(int index) { return &registers_[index * size]; }
  u64* values(const Operand& operand, int part = 0) { return values(operand.registers.at(part)); }
  Accessor accessor(u32 lane) const { return {number * size + lane, number, block_barriers, warp_barriers}; }
  void require_every_lane(u64 lanes) const;

  const Launch& launch;
  const u32 number, size;
  Counts& counts;
  SharedMemory* shared = nullptr;
  std::vector<u8> local;  // each lane's, in turn
  u32 block_barriers = 1, warp_barriers = 1;
  std::deque<std::vector<AsyncCopy>> copies;  // the committed groups, and then the open one

 private:
  // Some lanes run from `next` until they meet the others at `end`.
  struct Path {
    int next, end;
    u64 lanes;
  };

  u64 special(const std::string& name, u32 lane, std::array<u32, 3> block) const;
  void wait_for_other_lanes();
  void branch(const Instruction& instruction, u64 taken);

  std::vector<u64> registers_;
  std::vector<Path> paths_;
  Path waiting_{};  // the lanes that have come to a collective instruction ahead of the others
  u64 every_lane_;
};
