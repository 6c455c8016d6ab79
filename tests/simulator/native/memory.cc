#include "memory.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

namespace {

constexpr u64 kAlignment = 256, kBanks = 32, kBankBytes = 4, kSectorBytes = 32;
constexpr u32 kSeveral = ~u32(0);  // in place of a thread or a warp

// These are never destroyed, since a stream's thread may outlive `main`.
std::mutex& lock = *new std::mutex;
std::map<u64, u64>& allocations = *new std::map<u64, u64>;  // the size at each start
std::atomic<u64> used, releases;

bool is_ordered(const Accessor& earlier, const Accessor& later) {
  if (earlier.block_barriers < later.block_barriers || earlier.thread == later.thread) return true;
  return earlier.warp == later.warp && earlier.warp_barriers < later.warp_barriers;
}

[[noreturn]] void race(const std::string& what, u64 address) {
  throw Fault{kLaunchFailed, "a race in shared memory at byte " + std::to_string(address) + ": " + what};
}

}  // namespace

u8* allocate(u64 bytes, u8 fill) {
  if (bytes > free_bytes()) return nullptr;
  // The gap after it keeps a small overrun from landing in the next one.
  auto start = static_cast<u8*>(aligned_alloc(kAlignment, (bytes / kAlignment + 2) * kAlignment));
  if (!start) return nullptr;
  memset(start, fill, bytes);
  lend(start, bytes);
  return start;
}

bool release(void* start) {
  if (!take_back(start)) return false;
  free(start);
  return true;
}

u64 free_bytes() { return kDeviceBytes - used; }

void lend(void* start, u64 bytes) {
  std::lock_guard guard(lock);
  used += bytes - allocations[u64(start)];
  allocations[u64(start)] = bytes;
}

bool take_back(void* start) {
  std::lock_guard guard(lock);
  auto found = allocations.find(u64(start));
  if (found == allocations.end()) return false;
  used -= found->second;
  releases++;
  allocations.erase(found);
  return true;
}

u8* global_memory(u64 address, u64 bytes) {
  thread_local u64 start, size, known_at;  // the last allocation that was found
  auto holds = [&] { return address - start < size && bytes <= size - (address - start); };
  if (known_at != releases || !holds()) {
    std::lock_guard guard(lock);
    auto after = allocations.upper_bound(address);
    size = 0, known_at = releases;
    if (after != allocations.begin()) std::tie(start, size) = *std::prev(after);
    if (!holds()) throw Fault{kIllegalAddress, "a stray access to global memory"};
  }
  return reinterpret_cast<u8*>(address);
}

void SharedMemory::check_bounds(u64 address, u64 count) const {
  if (address > bytes_.size() || count > bytes_.size() - address) {
    throw Fault{kIllegalAddress, "a stray access to shared memory, at byte " + std::to_string(address)};
  }
}

void SharedMemory::read(const Accessor& who, u64 address, u64 count, void* to) {
  check_bounds(address, count);
  for (u64 at = address; at < address + count; at++) {
    auto& [writer, readers, is_in_flight] = history_[at];
    if (is_in_flight) race("it is read during an asynchronous copy", at);
    if (!is_ordered(writer, who)) race("it is read after another thread's write", at);
    Accessor joined = who;
    if (!is_ordered(readers, who)) {
      joined.thread = kSeveral;
      joined.warp = readers.warp == who.warp ? who.warp : kSeveral;
    }
    readers = joined;
  }
  memcpy(to, &bytes_[address], count);
}

// Threads that write the same value do not race.
void SharedMemory::write(const Accessor& who, u64 address, u64 count, const void* from) {
  check_bounds(address, count);
  for (u64 at = address; at < address + count; at++) {
    auto& [writer, readers, is_in_flight] = history_[at];
    u8 byte = static_cast<const u8*>(from)[at - address];
    if (is_in_flight) race("it is written during an asynchronous copy", at);
    if (!is_ordered(readers, who)) race("it is written after another thread's read", at);
    if (!is_ordered(writer, who) && byte != bytes_[at]) race("two threads write it", at);
    writer = who, bytes_[at] = byte;
  }
}

void SharedMemory::begin_copy(const Accessor& who, u64 address, u64 count) {
  check_bounds(address, count);
  for (u64 at = address; at < address + count; at++) {
    auto& [writer, readers, is_in_flight] = history_[at];
    if (is_in_flight || !is_ordered(readers, who) || !is_ordered(writer, who)) {
      race("an asynchronous copy starts while it is in use", at);
    }
    is_in_flight = true;
  }
}

void SharedMemory::end_copy(const Accessor& who, u64 address, u64 count, const void* from) {
  for (u64 at = address; at < address + count; at++) history_[at].is_in_flight = false;
  write(who, address, count, from);
}

// A pass serves 128 bytes, so wide accesses go half or a quarter of a warp at a time.
u64 bank_conflicts(const u64* addresses, u64 lanes, int bytes) {
  u64 words = std::max<u64>(bytes / kBankBytes, 1), group = kBanks / words, conflicts = 0;
  for (u64 first = 0; first < 64 && lanes >> first; first += group) {
    u64 starts[kBanks], *end = starts, passes[kBanks] = {}, most = 1;
    for (u64 lane = first; lane < first + group; lane++) {
      u64 word = addresses[lane] / kBankBytes;
      if (!(lanes >> lane & 1) || std::find(starts, end, word) != end) continue;
      *end++ = word;
      most = std::max(most, ++passes[word % kBanks]);
    }
    conflicts += most - 1;
  }
  return conflicts;
}

// No access straddles two sectors, as each is aligned to its size.
u64 sectors(const u64* addresses, u64 lanes) {
  u64 seen[64], *end = seen;
  for (int lane = 0; lane < 64; lane++) {
    u64 sector = addresses[lane] / kSectorBytes;
    if (lanes >> lane & 1 && std::find(seen, end, sector) == end) *end++ = sector;
  }
  return end - seen;
}
