// What the tracker offers the collectives' library, which is built apart and only for jobs that need it.
#pragma once
#include <cstddef>
#include <cstdint>

namespace gpuviz {

struct EndedCall {
  int64_t start, end;
  int device = -1;  // It is -1 unless a device timed the call.
  bool on_default_stream = false;
};
using CatchUp = bool (*)();  // Reports every call that has ended by now. Returns false if that takes too long.

struct Services {
  bool (*recording)();
  int64_t (*now)();
  uint32_t (*owner)();                           // The calling thread's, found as it is for an allocation.
  void (*note)(const char* row, size_t length);  // Adds one JSON row to the journal.
  void (*write_out)();                // Writes what is queued at once, for when the process may be about to die.
  void (*call_may_overlap)(CatchUp);  // Comes before each collective that runs beside the default stream.
  void (*call_ended)(const EndedCall&);
};
inline Services services;  // Each library has its own copy.

}  // namespace gpuviz
