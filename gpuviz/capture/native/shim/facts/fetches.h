// Notes each wait for a DataLoader, through the profiler range that it opens for each batch.
#pragma once
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <string_view>

#include "../thread.h"
#include "objects.h"

namespace gpuviz::fetches {

using objects::attribute;
using objects::Name;

// torch's own `BatchSampler.__iter__`, `default_collate` and `default_convert`.
inline PyObject *iterate_batches = nullptr, *default_collate = nullptr, *default_convert = nullptr;

inline bool is_fetch(const char* range) { return std::string_view(range).starts_with("enumerate(DataLoader)#"); }

// The sampler inside one of accelerate's or Lightning's wrappers.
inline PyObject* wrapped_sampler(PyObject* sampler) {
  static Name module("__module__"), of_accelerate("batch_sampler"), of_lightning("_batch_sampler");
  PyObject* name = objects::class_attribute(sampler, module);
  std::string path = name && PyUnicode_Check(name) ? escaped(name) : "";
  if (path.starts_with("accelerate.")) return attribute(sampler, of_accelerate);
  bool is_lightning = path.starts_with("lightning.") || path.starts_with("pytorch_lightning.");
  return is_lightning ? attribute(sampler, of_lightning) : nullptr;
}

// It is -1 for a sampler of the job's own, whose batches may have any size.
inline int64_t batch_of(PyObject* sampler) {
  static Name iterate("__iter__"), size("batch_size"), splits("split_batches"), processes("num_processes");
  constexpr int kMostWrappers = 8;
  int64_t parts = 1;
  for (int depth = 0; sampler && depth < kMostWrappers; ++depth) {
    if (objects::class_attribute(sampler, iterate) == iterate_batches) {
      int64_t batch = objects::count(attribute(sampler, size));
      return batch > 0 ? batch / parts : -1;
    }
    if (attribute(sampler, splits) == Py_True)
      parts *= std::max<int64_t>(objects::count(attribute(sampler, processes)), 1);
    sampler = wrapped_sampler(sampler);
  }
  return -1;
}

inline LoaderForm form_of(PyObject* iterator) {
  static Name collates("_auto_collation"), sampler("_index_sampler"), workers("_num_workers"), collate("_collate_fn"),
      pins("_pin_memory"), keeps("_persistent_workers");
  PyObject* function = attribute(iterator, collate);
  return {attribute(iterator, collates) == Py_True ? batch_of(attribute(iterator, sampler)) : -1,
          std::max<int64_t>(objects::count(attribute(iterator, workers)), 0),
          function != default_collate && function != default_convert, attribute(iterator, pins) == Py_True,
          attribute(iterator, keeps) == Py_True};
}

// An iterator starts its workers outside any range. But just before, it makes a scalar tensor for their seed.
[[gnu::cold, gnu::noinline]] inline void may_be_a_seed() {
  Thread& thread = Thread::current();
  Callers::Walk walk(thread.callers);
  void* top = walk && !thread.fetch.depth ? gpuviz_top_frame() : nullptr;
  python::Frame frame{};
  if (top) gpuviz_read_frame(top, &frame);
  if (frame.code && escaped(frame.code->co_name) == "__init__" &&
      escaped(frame.code->co_filename).ends_with("/torch/utils/data/dataloader.py"))
    thread.fetch.iterator_made_at = boot_ns();
}

inline void starts(Thread& thread) {
  if (thread.fetch.depth++) return;
  int64_t made_at = std::exchange(thread.fetch.iterator_made_at, 0);
  thread.fetch.began = made_at ? made_at : boot_ns();
}

// The operator that closes a range has let go of the GIL, and holds no lock. It takes the GIL back next in any case.
// Returns the length of the wait, or 0 if an outer loader's wait goes on.
inline int64_t ends(Thread& thread) {
  static Name data_set("_dataset"), yielded("_num_yielded");
  if (!thread.fetch.depth || --thread.fetch.depth) return 0;
  Event event = new_event(kFetch, kNoDevice, ticks());
  event.requested = boot_ns() - thread.fetch.began;
  auto release = c10::make_scope_exit([state = PyGILState_Ensure()] { PyGILState_Release(state); });
  PyObject* iterator = gpuviz_iterator_that_yields();
  if (!iterator) return event.requested;
  event.owner = tracker->forms.number(form_of(iterator), attribute(iterator, data_set));
  if (Callers::Walk walk(thread.callers); walk)
    event.origin = thread.callers.owner(thread.callers.of_operator(), kNoPhase);
  event.size = objects::count(attribute(iterator, yielded)) == 1;
  event.flags = !thread.is_main && !thread.steps.has_stepped;
  tracker->ring.push(event);
  return event.requested;
}

}  // namespace gpuviz::fetches
