// The device's allocations, and a block's shared memory. Both check every access.
#pragma once

#include <vector>

#include "ptx.h"

// It is aligned as a driver's allocations are. Returns null if the device is full.
u8* allocate(u64 bytes, u8 fill);
bool release(void* start);
u64 free_bytes();
constexpr u64 kDeviceBytes = u64(8) << 30;

// For memory that something else owns, such as a tensor that stands in for one on a card.
void lend(void* start, u64 bytes);
bool take_back(void* start);

// Throws unless one allocation holds all these bytes.
u8* global_memory(u64 address, u64 bytes);

// Who makes an access. Two are ordered if a barrier that covers both threads lies between them.
struct Accessor {
  u32 thread, warp;
  u32 block_barriers, warp_barriers;  // how many it has passed
};

class SharedMemory {
 public:
  explicit SharedMemory(u64 bytes) : bytes_(bytes, 0xff), history_(bytes) {}

  void read(const Accessor& who, u64 address, u64 count, void* to);
  void write(const Accessor& who, u64 address, u64 count, const void* from);
  // An asynchronous copy may land at any time between these two.
  void begin_copy(const Accessor& who, u64 address, u64 count);
  void end_copy(const Accessor& who, u64 address, u64 count, const void* from);

 private:
  struct History {
    Accessor writer{}, readers{};  // barriers count from 1, so these precede every access
    bool is_in_flight = false;
  };

  void check_bounds(u64 address, u64 count) const;

  std::vector<u8> bytes_;
  std::vector<History> history_;
};

// How many more passes than the least the banks need, for each lane's access of this many bytes.
u64 bank_conflicts(const u64* addresses, u64 lanes, int bytes);
// How many sectors of 32 bytes those accesses touch.
u64 sectors(const u64* addresses, u64 lanes);
