// Asynchronous streams, and the state of the device that they share.
#pragma once

#include <deque>
#include <functional>
#include <string>

#include "warp.h"

// Each has a thread, which runs its work in order. None is ever destroyed.
struct Stream {
  explicit Stream(int device);

  Status enqueue(std::function<void()> work);
  Status wait_for(u64 count);
  Status query(u64 count);
  u64 submitted();

  const int device;  // -1 for the default stream

 private:
  void serve();

  std::deque<std::function<void()>> queue_;
  u64 submitted_ = 0, finished_ = 0;
};

// The small handles are the default stream's names.
Stream& stream_of(void* handle);
Status wait_for_every_stream();

// Runs a launch on the calling thread, when no other is running and the device is not held.
void execute(const Launch& launch);
// While it is held, launches wait. That shows which calls return before their work is done.
void hold_device(bool is_held);
Counts take_counts();

// After a kernel's fault nothing more runs, and every call that waits or queues reports it.
Status sticky_status();
void clear_sticky_status();  // which no real driver can do
void explain(const Fault& fault);
std::string explanation(Status status);
