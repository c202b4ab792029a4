// One collective call, and the numbering of calls and of the words that describe them.
#pragma once
#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <unordered_map>

#include "../../native/shim/services.h"

namespace gpuviz {

// As in session/file/collectives.py.
enum CallFlag : uint8_t {
  kEstimated = 1,
  kAsync = 2,
  kCaptured = 4,    // into a CUDA graph: it does not run now, and takes no sequence number
  kUnawaited = 8,   // gloo says nothing of a send or receive until the program waits for it
  kLateGroup = 16,  // its group is older than the recording, so the sequence number is the backend's
  kUnsized = 64,
  kReplay = 128,  // it was launched as a part of a CUDA graph
};

inline void note(const std::string& row) { services.note(row.data(), row.size()); }

inline std::string json_safe(std::string text) {
  for (char& c : text) {
    if (c == '"') c = '\'';
    if (c < ' ' || c > '~' || c == '\\') c = '?';
  }
  return text;
}

struct Fields {
  int64_t id = 0, sequence = 0, bytes = 0, output_bytes = 0, stream = 0, issued_at = 0, started_at = 0, ended_at = 0;
  int64_t input = 0, output = 0, group = 0, owner = 0, peer = -1, operation = 0, dtype = 0, error = 0, device = -1;
  int64_t flags = 0;
};

struct Group {
  bool is_torchs = true;  // Otherwise it is a communicator that is called directly, whose peers are learnt late.
  bool seen_created = false;
  bool timing_enabled = false;                // Whether we have turned on NCCL's timing.
  std::atomic<bool> timed_by_backend{false};  // Whether NCCL's own CUDA events timed the last asynchronous call.
  int64_t label = 0, collectives = -1;
  std::map<std::pair<int64_t, int64_t>, int64_t> messages;  // by operation and peer
};

// Which changes to the process GPUVIZ_OFF allows. See process_changes.py.
struct Allowed {
  bool cuda_events, nccl_internals, nccl_timing, work_wrapper;
};

class Registry {
 public:
  explicit Registry(Allowed changes) : allowed(changes) {}

  const Allowed allowed;
  std::mutex lock;
  std::unordered_map<std::string, Group> groups;
  int64_t last_id = 0;
  // Labels by operator number and by dtype, or 0 until first used. They save a lookup by text in each call.
  std::array<std::atomic<uint16_t>, 256> operation_labels{}, dtype_labels{};

  template <class Text>
  int64_t label(std::atomic<uint16_t>& known, Text text) {
    if (!known) known = label(text());
    return known;
  }

  int64_t label(const std::string& text) {
    std::lock_guard<std::mutex> guard(labels_lock_);
    if (labels_.size() >= UINT16_MAX && !labels_.count(text)) return 0;
    auto [entry, added] = labels_.try_emplace(text, labels_.size() + 1);
    if (added) note("[\"labels\"," + std::to_string(entry->second) + ",\"" + json_safe(text) + "\"]");
    return entry->second;
  }

  // Gives a call its id and its place in the group. `lock` must be held.
  //
  // Only a call that runs has a place, since one rank may capture a graph again while the others replay theirs.
  void number(Group& group, bool is_message, Fields& fields) {
    fields.id = ++last_id;
    fields.group = group.label;
    if (fields.flags & kCaptured) return;
    if (!is_message)
      fields.sequence = ++group.collectives;
    else if (fields.peer >= 0 || group.is_torchs)
      fields.sequence = ++group.messages[{fields.operation, fields.peer}];
  }

 private:
  std::mutex labels_lock_;
  std::unordered_map<std::string, int64_t> labels_;
};

// One for each recording. Never freed, since a call may complete at any later time.
inline std::atomic<Registry*> registry{nullptr};

class Call {
 public:
  Call(Registry* owner, const Fields& fields) : registry_(owner), fields_(fields) {}
  const Allowed& allowed() const { return registry_->allowed; }
  const Fields& issued() const { return fields_; }  // Read only the fields that never change.
  bool is_recorded() const { return registry_ == registry; }

  // NCCL's plugin counts the tasks that NCCL makes of this call, on the caller's thread. They all carry one token.
  uint64_t token = 0;
  int tasks = 0;
  uint64_t add_task() {
    static std::atomic<uint64_t> last{0};
    if (!tasks++) token = 2 * ++last + bool(fields_.flags & kCaptured);
    return token;
  }
  static bool is_captured(uint64_t token) { return token % 2; }

  // Each change sends the whole row again; the latest one counts.
  template <class Change>
  void update(Change change) noexcept {
    try {
      if (!is_recorded()) return;  // This comes first, since a forked child may have inherited the lock.
      std::lock_guard<std::mutex> guard(lock_);
      if (fields_.error) return;
      change(fields_);
      const Fields& f = fields_;
      char row[32 + sizeof(Fields) / sizeof(int64_t) * (1 + kLongestNumber)] = "[\"collectives\"";
      char* end = row + sizeof "[\"collectives\"" - 1;
      for (int64_t value :
           {f.id, f.sequence, f.bytes, f.output_bytes, f.stream, f.issued_at, f.started_at, f.ended_at, f.input,
            f.output, f.group, f.owner, f.peer, f.operation, f.dtype, f.error, f.device, f.flags}) {
        *end++ = ',';
        end = std::to_chars(end, end + kLongestNumber, value).ptr;
      }
      *end++ = ']';
      services.note(row, end - row);
    } catch (...) {
    }
  }

  void end_now(uint8_t flags = 0) {
    update([&](Fields& f) {
      if (!f.ended_at) {
        f.ended_at = services.now();
        f.flags = (f.flags | flags) & ~kUnawaited;
      }
      if (!f.started_at) f.started_at = f.issued_at;
      services.call_ended({f.started_at, f.ended_at});
    });
  }

  void fail(const std::string& message) {
    update([&](Fields& f) {
      f.error = registry_->label(error_name(message));
      if (!f.ended_at) f.ended_at = services.now();
    });
    services.write_out();  // The launcher is about to kill every rank.
  }

 private:
  static constexpr size_t kLongestNumber = 20;

  Registry* registry_;
  std::mutex lock_;
  Fields fields_;

  // NCCL's own name for it, which RCCL shares; otherwise the message's first line, less its source location.
  static std::string error_name(const std::string& message) {
    for (const char* name : {"ncclUnhandledCudaError", "ncclSystemError", "ncclInternalError", "ncclInvalidArgument",
                             "ncclInvalidUsage", "ncclRemoteError", "ncclInProgress"})
      if (message.find(name) != std::string::npos) return name;
    size_t location_end = message.starts_with('[') ? message.find("] ") : std::string::npos;
    size_t begin = location_end == std::string::npos ? 0 : location_end + 2;
    std::string line = message.substr(begin, std::min<size_t>(message.find('\n', begin) - begin, 160));
    return line.empty() ? "error" : line;
  }
};
using CallPtr = std::shared_ptr<Call>;

}  // namespace gpuviz
