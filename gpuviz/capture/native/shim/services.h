// What the tracker offers the collectives' library, which is built apart and only for jobs that need it.
#pragma once
#include <cstdint>

namespace gpuviz {

struct Services {
  bool (*recording)();
  int64_t (*now)();
  uint32_t (*owner)();              // of the calling thread, as for an allocation
  void (*note)(const char* row);    // one JSON row for the journal
  void (*write_out)();              // at once, for when the process may be about to die
};

}  // namespace gpuviz
