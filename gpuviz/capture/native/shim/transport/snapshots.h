// Holds each snapshot until the controller reaches its cut: the event that marks where in the ring it was taken.
#pragma once
#include <map>
#include <mutex>
#include <vector>

#include "../tracker.h"

namespace gpuviz {

struct Snapshots {
  std::mutex lock;  // held from a cut until its rows are stored
  uint64_t last = 0;
  std::map<std::pair<uint64_t, int>, std::vector<Event>> rows;  // by number and device

  void cut(int8_t device) {
    Event event = new_event(kCut, device, ticks());
    event.address = last;
    tracker->ring.push_cut(event);
  }
};
inline Snapshots* snapshots = nullptr;

}  // namespace gpuviz
