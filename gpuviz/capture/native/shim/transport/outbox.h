// The reading side of the ring. The controller normally takes everything; if it cannot get the GIL, a native
// thread copies what waits straight into the files. That thread also writes the heartbeats.
#pragma once
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <map>
#include <thread>

#include "../tracker.h"

namespace gpuviz {

inline uint32_t crc32(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> made{};
    for (uint32_t i = 0; i < 256; ++i) {
      made[i] = i;
      for (int bit = 0; bit < 8; ++bit) made[i] = made[i] >> 1 ^ (made[i] & 1 ? 0xEDB88320 : 0);
    }
    return made;
  }();
  uint32_t crc = ~0u;
  for (uint8_t byte : bytes) crc = table[(crc ^ byte) & 255] ^ crc >> 8;
  return ~crc;
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// As session/file/records.py frames it.
inline std::string record(const char* kind, const std::string& payload) {
  return kind + bytes_of<uint32_t>(payload.size()) + bytes_of(crc32(kind + payload)) + payload;
}

class Outbox {
 public:
  void start(int64_t boot_to_unix) {
    std::lock_guard<std::mutex> guard(lock_);
    clock_.start(boot_to_unix);
    tracker->ring.allocate();
    tracker->ring.clear();
    tracker->journal.release(SIZE_MAX);
    released_at_ = boot_ns();
    forget_spills();
    spill_until_ = 0;
  }

  // Copies up to `room` events and the journal that names them. Both stay queued until release().
  size_t take(Event* out, size_t room, uint64_t* position, const char** journal) {
    std::lock_guard<std::mutex> guard(lock_);
    Ring::Cursor from = tracker->ring.tail();
    taken_to_ = tracker->ring.copy(from, std::min(tracker->ring.head(), from.events + room), out);
    taken_journal_ = tracker->journal.unread();
    *position = taken_to_.events;
    *journal = taken_journal_.c_str();
    size_t count = taken_to_.events - from.events;
    clock_.convert(out, count);
    return count;
  }

  void release() {
    std::lock_guard<std::mutex> guard(lock_);
    tracker->ring.release(taken_to_);
    tracker->journal.release(taken_journal_.size());
    spilled_journal_ -= std::min(spilled_journal_, taken_journal_.size());
    released_at_ = boot_ns();
  }

  void add_file(int descriptor) {
    std::lock_guard<std::mutex> guard(files_lock_);
    files_[descriptor].identity = identity(descriptor);
    if (allowed.heartbeat && !thread_.joinable()) thread_ = std::thread([this] { run(); });
  }

  void remove_file(int descriptor) {
    std::lock_guard<std::mutex> guard(files_lock_);
    files_.erase(descriptor);
  }

  int64_t now() const { return clock_.now(); }

  // From a thread that may be about to end the process, so it waits for nobody.
  void write_out() {
    for (int tries = 0; tries < 100; ++tries) {
      std::unique_lock<std::mutex> files(files_lock_, std::defer_lock), state(lock_, std::defer_lock);
      if (std::try_lock(files, state) < 0) return append(pending(tracker->ring.head()));
      usleep(1000);
    }
  }

  void stop() {
    {
      std::lock_guard<std::mutex> guard(files_lock_);
      stopping_ = true;
      files_.clear();
    }
    wake_.notify_all();
    if (thread_.joinable()) thread_.join();
    stopping_ = false;
  }

 private:
  static constexpr int64_t kStalledAfterNs = 700'000'000, kHeartbeatNs = 1'000'000'000;
  static constexpr uint64_t kEventsPerSpill = 1 << 18;
  static constexpr off_t kIndexOffset = 16;  // As in session/file/records.py.

  std::mutex lock_;
  Clock clock_;
  Ring::Cursor taken_to_, spilled_to_;
  uint64_t spill_until_ = 0;
  std::string taken_journal_;
  size_t spilled_journal_ = 0;
  int64_t released_at_ = 0, heartbeat_at_ = 0;

  std::mutex files_lock_;
  std::condition_variable wake_;
  using Identity = std::pair<dev_t, ino_t>;
  struct File {
    Identity identity;
    uint64_t latest_summary = UINT64_MAX;
  };
  std::map<int, File> files_;  // By descriptor.
  std::thread thread_;
  bool stopping_ = false;

  void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals belong to the job.
    pthread_setname_np(pthread_self(), "gpuviz-beat");
    std::unique_lock<std::mutex> guard(files_lock_);
    while (!wake_.wait_for(guard, std::chrono::milliseconds(200), [&] { return stopping_; }))
      guarded([&] { append(due_records()); });
  }

  std::string due_records() {
    std::lock_guard<std::mutex> guard(lock_);
    int64_t now = boot_ns();
    bool stalled = now - released_at_ > kStalledAfterNs;
    if (stalled) spill_until_ = tracker->ring.head();
    std::string records = stalled || spill_until_ > tracker->ring.released() ? pending(spill_until_) : "";
    if (now - heartbeat_at_ < kHeartbeatNs) return records;
    heartbeat_at_ = now;
    return records + record("BEAT", bytes_of(clock_.now()) + bytes_of(now - released_at_));
  }

  bool has_new_chunk() {
    bool found = false;
    for (auto& [descriptor, file] : files_) {
      uint64_t latest = 0;
      if (identity(descriptor) != file.identity || pread(descriptor, &latest, sizeof latest, kIndexOffset) <= 0)
        continue;
      found |= latest != file.latest_summary;
      file.latest_summary = latest;
    }
    return found;
  }

  void forget_spills() {
    spilled_to_ = {};
    spilled_journal_ = 0;
  }

  std::string pending(uint64_t until) {
    // A reader looks for spills only in a file's last chunk, so what Python has yet to write is spilled again there.
    if (has_new_chunk()) forget_spills();
    Ring::Cursor from = spilled_to_.events > tracker->ring.released() ? spilled_to_ : tracker->ring.tail();
    until = std::clamp(until, from.events, from.events + kEventsPerSpill);
    std::string journal = tracker->journal.unread(spilled_journal_);
    if (from.events == until && journal.empty()) return "";
    std::vector<Event> events(until - from.events);
    spilled_to_ = tracker->ring.copy(from, until, events.data());
    events.resize(spilled_to_.events - from.events);
    clock_.convert(events.data(), events.size());
    spilled_journal_ += journal.size();
    std::string rows(reinterpret_cast<const char*>(events.data()), events.size() * sizeof(Event));
    return record("PEND", bytes_of(spilled_to_.events) + bytes_of<uint64_t>(events.size()) + rows + journal);
  }

  // One write to a file opened for appending never interleaves with the controller's. On Linux, pwrite appends too,
  // but leaves the descriptor's offset alone. The controller needs that offset to learn where its own record landed.
  void append(const std::string& records) {
    if (records.empty()) return;
    for (auto file = files_.begin(); file != files_.end();) {
      int descriptor = file->first;
      // The job may have closed our descriptor, and its number may now belong to one of the job's own files.
      bool ours = identity(descriptor) == file->second.identity;
      bool written = ours && pwrite(descriptor, records.data(), records.size(), 0) == ssize_t(records.size());
      file = written ? std::next(file) : files_.erase(file);
    }
  }

  static Identity identity(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) ? Identity() : Identity(status.st_dev, status.st_ino);
  }
};

}  // namespace gpuviz
