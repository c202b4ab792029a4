// The collectives that were captured into a CUDA graph. Each replay gives them new rows; the graph is left as it is.
//
// CUDA events can only bracket the whole replay, so its calls share those times unless NCCL's plugin has their own.
#pragma once
#include "device_work.h"

#ifdef GPUVIZ_HIP
#define cudaStreamGetCaptureInfo hipStreamGetCaptureInfo
#endif

namespace gpuviz {

struct CapturedCall {
  CallPtr call;
  Group* group;
  bool is_message;
  bool awaits_peer = false;  // See nccl::Kernels::await_peer.
};

struct Graph {
  Registry* const names = registry;
  std::vector<CapturedCall> calls;
};

class Captures {
 public:
  std::atomic<bool> missed_a_graph{false};  // A collective went into a graph whose replays cannot be seen.

  // `graph` is the one that this stream has just begun to capture.
  void begin(Graph& graph, cudaStream_t stream) {
    std::lock_guard<std::mutex> guard(lock_);
    if (auto id = capture_id(stream)) open_[*id] = &graph;
  }

  void end(Graph& graph) {
    std::lock_guard<std::mutex> guard(lock_);
    std::erase_if(open_, [&](auto& entry) { return entry.second == &graph; });
  }

  // Any stream that has joined a capture has its id, whichever thread uses that stream.
  void add(cudaStream_t stream, CapturedCall call) {
    std::lock_guard<std::mutex> guard(lock_);
    auto id = capture_id(stream);
    if (auto found = id ? open_.find(*id) : open_.end(); found != open_.end())
      found->second->calls.push_back(std::move(call));
    else
      missed_a_graph = true;
  }

 private:
  std::mutex lock_;
  std::map<unsigned long long, Graph*> open_;

  static std::optional<unsigned long long> capture_id(cudaStream_t stream) {
    auto status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    bool is_captured =
        cudaStreamGetCaptureInfo(stream, &status, &id) == cudaSuccess && status != cudaStreamCaptureStatusNone;
    return is_captured ? std::optional(id) : std::nullopt;
  }
};
inline Captures* captures = nullptr;

// One launch of a graph. `begin` comes just before it, and `end` just after, on the same thread.
class Replay {
 public:
  void begin(const Graph& graph) {
    *this = {};
    if (graph.names != registry || !services.recording()) return;
    device_ = graph.calls.front().call->issued().device;
    stream_ = current_stream(device_);
    if (capturing(stream_)) {  // It becomes a part of another graph.
      captures->missed_a_graph = true;
      return;
    }
    graph_ = &graph;
    issued_at_ = services.now();
    for (const CapturedCall& captured : graph.calls)
      if (captured.awaits_peer) make_rows();  // NCCL may name the peer before the launch has returned.
    if (graph.names->allowed.cuda_events && poller->captures <= 0) start_ = stamp(device_, stream_);
  }

  // The rows are made only now, so that the GPU does not wait for that.
  void end(bool launched) {
    if (!graph_) return;
    Stamp end = launched && start_ ? stamp(device_, stream_) : nullptr;
    if (launched) make_rows();
    if (end) {
      Timing timing{std::move(calls_), device_, std::move(start_), std::move(end)};
      timing.announced = timing.is_replay = true;
      poller->watch(std::move(timing), uint64_t(stream_));
    } else {
      for (auto& call : calls_) launched ? call->end_now() : call->fail("the graph's launch failed");
    }
    *this = {};
  }

 private:
  const Graph* graph_ = nullptr;
  int device_ = 0;
  cudaStream_t stream_ = nullptr;
  int64_t issued_at_ = 0;
  Stamp start_;
  std::vector<CallPtr> calls_;

  void make_rows() {
    if (!calls_.empty()) return;
    Registry& names = *graph_->names;
    calls_.reserve(graph_->calls.size());
    std::lock_guard<std::mutex> guard(names.lock);
    for (const CapturedCall& captured : graph_->calls) {
      Fields fields = captured.call->issued();
      fields.flags = (fields.flags & ~(kCaptured | kAsync)) | kReplay | kEstimated;
      fields.issued_at = issued_at_;
      fields.stream = int64_t(stream_);
      names.number(*captured.group, captured.is_message, fields);
      fields.group = captured.call->issued().group;
      auto& call = calls_.emplace_back(std::make_shared<Call>(&names, fields));
      call->token = captured.call->token;
      call->tasks = captured.call->tasks;
      call->update([](Fields&) {});
      if (captured.awaits_peer) poller->kernels.await_peer(call);
    }
  }
};

}  // namespace gpuviz
