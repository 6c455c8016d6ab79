#include "streams.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace {

// It is never destroyed, since a stream's thread may outlive `main`.
struct Device {
  std::mutex lock, running;
  std::condition_variable changed;
  std::vector<Stream*> streams;
  std::atomic<Status> status{kSuccess};
  std::map<Status, std::string> explanations;
  Counts counts{};
  bool is_held = false;
}& state = *new Device;

}  // namespace

Stream::Stream(int device) : device(device) {
  std::lock_guard guard(state.lock);
  state.streams.push_back(this);
  std::thread(&Stream::serve, this).detach();
}

Status Stream::enqueue(std::function<void()> work) {
  std::lock_guard guard(state.lock);
  if (state.status) return state.status;
  queue_.push_back(std::move(work));
  submitted_++;
  state.changed.notify_all();
  return kSuccess;
}

Status Stream::wait_for(u64 count) {
  std::unique_lock guard(state.lock);
  state.changed.wait(guard, [&] { return finished_ >= count; });
  return state.status;
}

Status Stream::query(u64 count) {
  std::lock_guard guard(state.lock);
  return state.status ? state.status.load() : finished_ >= count ? kSuccess : kNotReady;
}

u64 Stream::submitted() {
  std::lock_guard guard(state.lock);
  return submitted_;
}

void Stream::serve() {
  std::unique_lock guard(state.lock);
  while (true) {
    state.changed.wait(guard, [&] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    guard.unlock();
    if (!state.status) work();
    guard.lock();
    finished_++;
    state.changed.notify_all();
  }
}

Stream& stream_of(void* handle) {
  static Stream& default_stream = *new Stream(-1);
  return u64(handle) <= 2 ? default_stream : *static_cast<Stream*>(handle);
}

Status wait_for_every_stream() {
  std::unique_lock guard(state.lock);
  std::vector<Stream*> streams = state.streams;
  guard.unlock();
  for (Stream* stream : streams) stream->wait_for(stream->submitted());
  return state.status;
}

void execute(const Launch& launch) {
  std::unique_lock guard(state.lock);
  state.changed.wait(guard, [] { return !state.is_held; });
  guard.unlock();
  std::lock_guard running(state.running);
  try {
    run(launch, state.counts);
  } catch (Fault& fault) {
    explain(fault);
    state.status = fault.status;
  }
}

void hold_device(bool is_held) {
  std::lock_guard guard(state.lock);
  state.is_held = is_held;
  state.changed.notify_all();
}

Counts take_counts() {
  std::lock_guard running(state.running);
  return std::exchange(state.counts, {});
}

Status sticky_status() { return state.status; }
void clear_sticky_status() { state.status = kSuccess; }

void explain(const Fault& fault) {
  std::lock_guard guard(state.lock);
  state.explanations[fault.status] = fault.message;
}

std::string explanation(Status status) {
  std::lock_guard guard(state.lock);
  return state.explanations[status];
}
