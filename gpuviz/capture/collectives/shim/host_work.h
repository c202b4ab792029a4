// When a collective that runs on the host ends. Its Work is never kept: that would keep its tensors.
#pragma once
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "calls.h"

namespace gpuviz {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline bool end_with_future(const WorkPtr& work, const CallPtr& call) {
  try {
    // Without uses_future the callback would record the tensors on a stream, and so delay their frees.
    work->getFuture()->addCallback(
        [call](c10::ivalue::Future& future) {
          if (future.hasError())
            call->fail(future.tryRetrieveErrorMessage());
          else
            call->end_now();
        },
        /*uses_future=*/false);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

#ifdef GPUVIZ_WORK
// Wraps work that has no future, such as gloo's sends, in order to see when the program waits for it.
// The build defines GPUVIZ_WORK only if it knows every virtual method, and GPUVIZ_HAS_* for those that vary.
class AwaitedWork final : public c10d::Work {
 public:
  AwaitedWork(WorkPtr inner, CallPtr call)
      : Work(-1, inner->retrieveOpType()), inner_(std::move(inner)), call_(std::move(call)) {
    call_->update([](Fields& f) { f.flags |= kUnawaited | kEstimated; });
  }
  ~AwaitedWork() override {
    if (!awaited_) call_->end_now();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (awaited_.exchange(true)) return inner_->wait(timeout);
    call_->update([](Fields& f) {
      f.flags &= ~kUnawaited;
      f.started_at = services.now();
    });
    try {
      bool completed = inner_->wait(timeout);
      call_->end_now();
      return completed;
    } catch (const std::exception& error) {
      call_->fail(error.what());
      throw;
    }
  }
  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void synchronize() override { inner_->synchronize(); }
  void abort() override { inner_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return inner_->getFuture(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return inner_->getFutureResult(); }
  float getDuration() const override { return inner_->getDuration(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
#ifdef GPUVIZ_HAS_blockCurrentStream
  void blockCurrentStream() override { inner_->blockCurrentStream(); }
#endif
#ifdef GPUVIZ_HAS_getTimeout
  std::chrono::milliseconds getTimeout() const override { return inner_->getTimeout(); }
#endif
#ifdef GPUVIZ_HAS_getCompletionKey
  uint64_t getCompletionKey() const override { return inner_->getCompletionKey(); }
#endif
#ifdef GPUVIZ_HAS_hasFutureResult
  bool hasFutureResult() const override { return inner_->hasFutureResult(); }
#endif

 private:
  WorkPtr inner_;
  CallPtr call_;
  std::atomic<bool> awaited_{false};
};
#endif

// Returns the work to give to the caller.
inline WorkPtr end_when_awaited(WorkPtr work, const CallPtr& call) {
#ifdef GPUVIZ_WORK
  if (call->allowed().work_wrapper) return c10::make_intrusive<AwaitedWork>(std::move(work), call);
#endif
  call->end_now(kEstimated);
  return work;
}

}  // namespace gpuviz
