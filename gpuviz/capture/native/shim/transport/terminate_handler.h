// gloo and NCCL's watchdog end a failed job through std::terminate. What led to that must reach the file first.
#pragma once
#include <cstdlib>
#include <exception>

namespace gpuviz {

template <void (*write_out)()>
class TerminateHandler {
 public:
  static void install() {
    if (is_installed_) return;
    previous_ = std::set_terminate(handle);
    is_installed_ = true;
  }

  // Returns whether it was removed. A handler that was set later may call ours, which must then stay.
  static bool remove() {
    if (std::get_terminate() != handle) return false;
    std::set_terminate(previous_);
    is_installed_ = false;
    return true;
  }

 private:
  static inline std::terminate_handler previous_ = nullptr;
  static inline bool is_installed_ = false;

  static void handle() {
    write_out();
    if (previous_) previous_();
    abort();
  }
};

}  // namespace gpuviz
