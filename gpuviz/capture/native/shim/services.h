// What the tracker offers the collectives' library, which is built apart and only for jobs that need it.
#pragma once
#include <cstddef>
#include <cstdint>

namespace gpuviz {

struct Services {
  bool (*recording)();
  int64_t (*now)();
  uint32_t (*owner)();  // The calling thread's, found as it is for an allocation.
  void (*note)(const char* row, size_t length);  // Adds one JSON row to the journal.
  void (*write_out)();  // Writes what is queued at once, for when the process may be about to die.
};
inline Services services;  // Each library has its own copy.

}  // namespace gpuviz
