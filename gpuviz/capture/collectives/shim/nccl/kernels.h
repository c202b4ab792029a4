// Reads NCCL's launches on the poller's thread, and puts the times of their kernels on the host's clock.
#pragma once
#include <unistd.h>

#include <deque>
#include <optional>

#include "communicators.h"

namespace gpuviz::nccl {

struct Span {
  int64_t start, end;
};

class Kernels {
 public:
  explicit Kernels(Launches& launches) : launches_(launches) {}

  // NCCL names the peer of a send or receive only at its launch, so its row is numbered then. Any thread may call this.
  void await_peer(const CallPtr& call) {
    std::lock_guard<std::mutex> guard(awaiting_lock_);
    if (awaiting_.size() > kMostKept) std::erase_if(awaiting_, [](auto& entry) { return entry.second.expired(); });
    awaiting_.emplace(call->token, call);
  }

  void collect() {
    for (Launch* launch : launches_.take()) open_.push_back({launch, greet(*launch)});
    std::erase_if(open_, [&](Open& open) {
      bool is_over = follow(open);
      if (is_over) Launches::release(*open.launch);
      return is_over;
    });
    if (uint64_t count = launches_.dropped.exchange(0))
      note("[\"dropped\"," + std::to_string(services.now()) + "," + std::to_string(count) + "]");
  }

  // When a call's kernels ran, if NCCL has timed them all. CUDA events have shown that they lie within `bounds`.
  std::optional<Span> span_of(const Call& call, Span bounds) {
    if (!call.tasks) return std::nullopt;
    auto is_open = [&] { return std::ranges::count(open_, call.token, [](Open& open) { return open.launch->token; }); };
    // The event can be seen a moment before NCCL's thread has reported the kernel's end.
    while (!has_finished(call, bounds) && services.now() < bounds.end + kReportedWithinNs) {
      collect();
      if (!is_open()) break;
      usleep(50);
    }
    if (!has_finished(call, bounds)) return std::nullopt;
    auto& spans = finished_[call.token];
    Span whole = spans.front();
    for (int task = 0; task < call.tasks; ++task, spans.pop_front())
      whole = {std::min(whole.start, spans.front().start), std::max(whole.end, spans.front().end)};
    kept_ -= call.tasks;
    if (spans.empty()) finished_.erase(call.token);
    return whole;
  }

 private:
  static constexpr int64_t kSlackNs = 300'000;  // Both kinds of time are on the host's clock to within this.
  static constexpr int64_t kTimerErrorNs = 50'000;
  static constexpr int64_t kReportedWithinNs = 3'000'000, kGivenUpAfterNs = 60'000'000'000;
  static constexpr int64_t kNsForEachNsOfDrift = 10'000;  // Two crystals drift apart by less than that.
  static constexpr size_t kMostKept = 1 << 16;

  struct Open {
    Launch* launch;
    CallPtr row;  // Only where the launch is all that is seen of a call.
    int stopped = 0;
    int64_t changed_at = 0;
    bool has_started = false;
  };

  Launches& launches_;
  std::vector<Open> open_;
  std::unordered_map<uint64_t, std::deque<Span>> finished_;  // By token. A captured call's token recurs at each replay.
  size_t kept_ = 0;
  std::mutex awaiting_lock_;
  std::multimap<uint64_t, std::weak_ptr<Call>> awaiting_;

  bool has_finished(const Call& call, Span bounds) {
    auto found = finished_.find(call.token);
    if (found == finished_.end()) return false;
    auto& spans = found->second;
    for (; !spans.empty() && spans.front().start < bounds.start - kSlackNs; --kept_) spans.pop_front();
    return spans.size() >= size_t(call.tasks) && spans[call.tasks - 1].end <= bounds.end + kSlackNs;
  }

  CallPtr greet(const Launch& launch) {
    Registry* names = registry;
    const Task& task = launch.task;
    if (!names) return nullptr;
    if (launch.token && is_message(task.function)) give_peer(*names, launch);
    if (!launch.needs_row) return nullptr;
    Fields fields = describe(*names, task);
    fields.issued_at = launch.time;
    fields.owner = launch.owner;
    {
      std::lock_guard<std::mutex> guard(names->lock);
      names->number(group_of(*names, *task.communicator), is_message(task.function), fields);
    }
    auto row = std::make_shared<Call>(names, fields);
    row->update([](Fields&) {});
    return row;
  }

  void give_peer(Registry& names, const Launch& launch) {
    CallPtr call;
    {
      std::lock_guard<std::mutex> guard(awaiting_lock_);
      auto oldest = awaiting_.lower_bound(launch.token);
      if (oldest == awaiting_.end() || oldest->first != launch.token) return;
      call = awaiting_.extract(oldest).mapped().lock();
    }
    if (!call) return;
    std::unique_lock<std::mutex> guard(names.lock);
    int64_t sequence =
        ++group_of(names, *launch.task.communicator).messages[{call->issued().operation, launch.task.peer}];
    guard.unlock();
    call->update([&](Fields& f) { f.peer = launch.task.peer, f.sequence = sequence; });
  }

  // Returns whether nothing more will be heard of it.
  bool follow(Open& open) {
    const Launch& launch = *open.launch;
    const Communicator& communicator = *launch.task.communicator;
    int64_t now = services.now();
    bool was_closed = communicator.is_closed;
    int stopped = launch.stopped, started = launch.started;
    if (stopped != open.stopped) open.stopped = stopped, open.changed_at = now;
    // A short message leaves some of its channels unused, and those report nothing.
    if (stopped && stopped == started && (stopped >= launch.channels || now > open.changed_at + kReportedWithinNs)) {
      finish(open);
      return true;
    }
    bool is_to_itself = is_message(launch.task.function) && launch.task.peer == communicator.position;
    bool has_no_kernel = !started && (!launch.channels || !launch.task.count || is_to_itself);
    if (!open.row) return has_no_kernel || was_closed || now > launch.time + kGivenUpAfterNs;
    if (has_no_kernel) open.row->end_now(kEstimated);
    if (!has_no_kernel && was_closed) open.row->fail("aborted");
    if (started && !std::exchange(open.has_started, true))
      open.row->update([&](Fields& f) { f.started_at = std::max(f.issued_at, launch.first + launch.host_ahead); });
    return has_no_kernel || was_closed || !open.row->is_recorded();
  }

  void finish(const Open& open) {
    std::optional<Span> span = on_host_clock(*open.launch);
    if (open.row && span) {
      open.row->update([&](Fields& f) {
        f.started_at = std::max(span->start, f.issued_at);
        f.ended_at = std::max(span->end, f.started_at);
      });
      services.call_ended({span->start, span->end});
    } else if (open.row) {
      open.row->end_now(kEstimated);
    } else if (span && open.launch->token) {
      if (++kept_ > kMostKept) finished_.clear(), kept_ = 1;  // These are of calls that no CUDA event times.
      finished_[open.launch->token].push_back(*span);
    }
  }

  // NCCL's thread hears of a kernel only after the fact, so the least difference between the clocks is the true one.
  static std::optional<Span> on_host_clock(const Launch& launch) {
    Communicator& c = *launch.task.communicator;
    int64_t drift = std::abs(launch.time - c.compared_at) / kNsForEachNsOfDrift;
    c.host_ahead =
        c.compared_at ? std::min<int64_t>(c.host_ahead + drift, launch.host_ahead) : launch.host_ahead.load();
    c.compared_at = launch.time;
    Span span{launch.first + c.host_ahead, launch.last + c.host_ahead};
    // Some releases of NCCL lose count of a communicator's kernels if a graph is replayed after an eager call. From
    // then on they give the times of earlier kernels.
    bool is_too_early = launch.precedes_kernel && span.start < launch.time - kTimerErrorNs;
    c.has_stale_times |= is_too_early || span.end < span.start || launch.first <= 0;
    return c.has_stale_times ? std::nullopt : std::optional(span);
  }
};

}  // namespace gpuviz::nccl
