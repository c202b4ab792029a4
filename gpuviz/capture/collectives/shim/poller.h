// Notices when collectives start and end on the device.
#pragma once
#include <deque>
#include <set>
#include <span>

#include "../../native/shim/timing/polling_thread.h"
#include "calls.h"
#include "nccl/kernels.h"

namespace gpuviz {

struct Timing {
  std::vector<CallPtr> calls;  // several when they were coalesced
  int device = 0;
  Stamp start, end;
  bool estimated = false;
  bool after_previous = false;  // `start` is only when its inputs were ready: it also waits for its lane
  bool announced = false;       // Whether its row has stopped saying that it started when it was issued.
  bool is_replay = false;       // The events bracket a whole graph.
  int64_t started_at = 0;
};

class Poller : public PollingThread {
 public:
  nccl::Launches launches;
  nccl::Kernels kernels{launches};

  // NCCL's threads never wake this one. So while they may report, an item that never finishes keeps it polling.
  void follow_kernels(bool on) {
    std::lock_guard<std::mutex> guard(inbox_lock_);
    if (follows_kernels_.exchange(on) != on) on ? count_new_item() : void(--waiting_);
  }

  // A lane is a stream or a communicator. Its calls complete in order, so only the first in each is polled.
  void watch(Timing timing, uint64_t lane) {
    std::lock_guard<std::mutex> guard(inbox_lock_);
    if (waiting_ >= kMaxWaiting) {
      for (auto& call : timing.calls) call->end_now(kEstimated);
      return;
    }
    inbox_.emplace_back(lane, std::move(timing));
    count_new_item();
  }

  // A graph capture begins (+1) or ends (-1). Returns once no query is under way.
  void count_capture(int change) {
    captures += change;
    if (change > 0 && polling_.try_lock_for(std::chrono::milliseconds(200))) polling_.unlock();
  }
  std::atomic<int> captures{0};

  void fail_group(int64_t group) {
    {
      std::lock_guard<std::mutex> guard(inbox_lock_);
      if (waiting_) aborted_.insert(group);
    }
    catch_up();
  }

 private:
  static constexpr int64_t kQuickReplayNs = 200'000'000;

  struct Lane {
    std::deque<Timing> timings;
    int64_t last_end = 0;
  };

  std::vector<std::pair<uint64_t, Timing>> inbox_;
  std::set<int64_t> aborted_, aborted_in_this_pass_;
  std::atomic<bool> follows_kernels_{false};
  std::timed_mutex polling_;
  std::map<std::pair<int, uint64_t>, Lane> lanes_;

  void take_inbox() override {
    for (auto& [lane, timing] : inbox_) lanes_[{timing.device, lane}].timings.push_back(std::move(timing));
    inbox_.clear();
    aborted_in_this_pass_ = std::exchange(aborted_, {});
  }

  size_t poll() override {
    std::lock_guard<std::timed_mutex> guard(polling_);
    size_t done = 0;
    kernels.collect();
    for (auto& [key, lane] : lanes_) {
      announce_queued(lane);
      if (lane.timings.empty() || captures > 0 || cudaSetDevice(key.first) != cudaSuccess) continue;
      while (!lane.timings.empty() && captures <= 0) {
        if (!settle(lane.timings.front(), lane, /*on_default_stream=*/!key.second)) break;
        lane.timings.pop_front();
        ++done;
      }
      for (auto& timing : lane.timings)
        for (auto& call : timing.calls)
          if (aborted_in_this_pass_.count(call->issued().group)) call->fail("aborted");
    }
    return done;
  }

  // A call counts as started while it is being launched, since that can block. Correcting its row is left to this
  // thread, which spares the caller the work.
  static void announce_queued(Lane& lane) {
    for (auto timing = lane.timings.rbegin(); timing != lane.timings.rend() && !timing->announced; ++timing) {
      timing->announced = true;
      for (auto& call : timing->calls)
        call->update([](Fields& f) {
          f.started_at = 0;
          f.flags &= ~kEstimated;
        });
    }
  }

  // Notes whatever has happened to a call since the last pass. Returns whether it is over.
  bool settle(Timing& timing, Lane& lane, bool on_default_stream) {
    DeviceClock& device = clock(timing.device);
    cudaError_t end = cudaEventQuery(timing.end.get());
    if (end != cudaSuccess && end != cudaErrorNotReady) {
      for (auto& call : timing.calls) call->fail(cudaGetErrorName(end));
      return true;
    }
    // Each row costs the job some of the GIL, and a graph may hold hundreds. A quick one's start is given with its end.
    bool is_young = services.now() < timing.calls.front()->issued().issued_at + kQuickReplayNs;
    if (timing.is_replay && end != cudaSuccess && is_young) return false;
    bool starts = !timing.started_at && (end == cudaSuccess || cudaEventQuery(timing.start.get()) == cudaSuccess);
    if (starts)
      timing.started_at =
          std::max(device.time_of(timing.start, timing.estimated), timing.after_previous ? lane.last_end : 0);
    int64_t ended_at = end == cudaSuccess ? device.time_of(timing.end, timing.estimated) : 0;
    if (ended_at) lane.last_end = ended_at;
    if (!starts && !ended_at) return false;
    nccl::Span events{timing.started_at, ended_at};
    std::span<CallPtr> calls = timing.calls;
    size_t together = timing.is_replay ? 1 : calls.size();  // Coalesced calls run as one, and so share their times.
    for (size_t first = 0; first < calls.size(); first += together) {
      auto measured = ended_at && !timing.estimated ? kernels_of(calls.subspan(first, together), events) : std::nullopt;
      auto [start, end] = measured.value_or(events);
      bool estimated = !measured && (timing.estimated || timing.after_previous || timing.is_replay);
      for (auto& call : calls.subspan(first, together))
        call->update([&](Fields& f) {
          f.started_at = std::max(start, f.issued_at);
          f.ended_at = end ? std::max(end, f.started_at) : 0;
          f.flags = estimated ? f.flags | kEstimated : f.flags & ~kEstimated;
        });
      // What a graph does beside a collective is not seen, so its exposed time is unknown.
      if (ended_at && (!timing.is_replay || !first))
        services.call_ended(
            {events.start, events.end, timing.estimated || timing.is_replay ? -1 : timing.device, on_default_stream});
    }
    return ended_at != 0;
  }

  std::optional<nccl::Span> kernels_of(std::span<CallPtr> calls, nccl::Span events) {
    nccl::Span whole{INT64_MAX, 0};
    size_t timed = 0;
    for (auto& call : calls)
      if (auto own = kernels.span_of(*call, events))
        whole = {std::min(whole.start, own->start), std::max(whole.end, own->end)}, ++timed;
    return timed == calls.size() ? std::optional(whole) : std::nullopt;
  }
};
inline Poller* poller = nullptr;

}  // namespace gpuviz
