// Which changes to the process the tracker may make. Each is a row of capture/process_changes.py.
#pragma once

namespace gpuviz {

// tracker.py mirrors this layout, and sets it as a recording starts.
struct Switches {
  bool operator_callbacks, import_tables, cuda_waits, code_dealloc, module_references, heartbeat;
};
inline Switches allowed{};

}  // namespace gpuviz
