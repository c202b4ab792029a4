// Notes which of its own lines the main thread is at between passes, since a wait for data allocates nothing.
//
// The controller asks for a sample with the GIL held, so the main thread's frames stand still meanwhile.
#pragma once
#include "../services.h"
#include "../tracker.h"

namespace gpuviz::line_samples {

constexpr int kMostInAStep = 600;  // A job that has stopped stepping must not fill its file.

inline bool is_in(const python::Frame& frame, std::initializer_list<const char*> folders) {
  std::string file = escaped(frame.code->co_filename);
  return std::ranges::any_of(folders, [&](const char* folder) { return file.find(folder) != file.npos; });
}

// The main thread calls this as each step ends.
inline void allow_more() {
  tracker->main_state = PyGILState_GetThisThreadState();
  tracker->line_samples_left = kMostInAStep;
}

inline void take() {
#ifndef Py_GIL_DISABLED
  if (tracker->line_samples_left <= 0 || !tracker->main_state || !allowed.code_dealloc) return;
  --tracker->line_samples_left;
  std::vector<python::Frame> frames;
  python::for_each_frame([&](const python::Frame& frame) { frames.push_back(frame); },
                         gpuviz_top_frame_of(tracker->main_state));
  auto is_in_a_pass = [](const python::Frame& frame) {
    return frame.code == Modules::call_impl || is_in(frame, {"/torch/autograd/graph.py"});
  };
  if (std::ranges::any_of(frames, is_in_a_pass)) return;
  // A library's inner frames would make a new stack of nearly every sample.
  auto own = std::ranges::find_if_not(frames, [](const python::Frame& frame) {
    return is_in(frame, {"-packages/", "/lib/python3", "<frozen "});
  });
  frames.erase(frames.begin(), own);
  if (uint32_t stack = tracker->stacks.intern_frames(std::move(frames)))
    tracker->journal.add("line_samples", services.now(), tracker->stacks.owner(stack, 0, kNoPhase));
#endif
}

}  // namespace gpuviz::line_samples
