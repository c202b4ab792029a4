// Adds and removes RecordFunction callbacks on the calling thread alone.
//
// Global callbacks are never used. Every thread copies their list, and so calls malloc, while it holds one of torch's
// mutexes. A fork blocks malloc, so the child would often inherit that mutex locked and hang at its first operator.
#pragma once
#include <ATen/record_function.h>
#include <sched.h>

#include <atomic>

namespace gpuviz::thread_callbacks {

using Start = at::RecordFunctionCallback::StartCallback;
using End = at::RecordFunctionCallback::EndCallback;

// Changing a thread's own callbacks takes that mutex too, so it is never done while a fork is under way.
inline std::atomic<int> changing{0}, forking{0};

inline void before_fork() {
  ++forking;
  for (int tries = 0; changing && tries < 100'000; ++tries) sched_yield();
}
inline void after_fork_in_parent() { --forking; }
inline void after_fork_in_child() {
  changing = 0;
  forking = 0;
}

template <class Change>
bool unless_forking(Change change) {
  struct Changing {
    Changing() { ++changing; }
    ~Changing() { --changing; }
  } guard;
  if (forking) return false;
  change();
  return true;
}

// No handle is kept, because autograd copies a thread's callbacks to other threads and later restores older ones.
inline at::CallbackHandle find(Start start) {
  for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_)
    if (entry.callback_.start() == start) return entry.handle_;
  return 0;
}

// Returns false if a fork is under way. The caller should then try again later.
inline bool add(at::RecordScope scope, Start start, End end = nullptr, bool with_tensors = false) {
  return find(start) || unless_forking([&] {
           at::RecordFunctionCallback callback(start, end);
           at::addThreadLocalCallback(callback.scopes({scope}).needsInputs(with_tensors).needsOutputs(with_tensors));
         });
}

// Returns whether it was there, and is now gone.
inline bool remove(Start start) {
  at::CallbackHandle handle = find(start);
  return handle && unless_forking([&] { at::removeCallback(handle); });
}

}  // namespace gpuviz::thread_callbacks
