// Redirects the calls that torch's libraries make to a function of another library.
//
// A library makes such calls through an entry in its global offset table, which the loader fills in at the first call.
// Only filled entries are replaced, so the replacement can always forward to exactly what torch would have called.
#pragma once
#include <atomic>

#include "../import_tables.h"

namespace gpuviz {

class Import {
 public:
  Import(const char* name, void* replacement) : name_(name), replacement_(replacement) {}
  void* original() const { return original_; }

  // This takes the loader's lock, so it is kept apart from `redirect`, which runs on the job's threads.
  void find() {
    entries_ = ImportSearch::find(name_, {"libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so"});
    is_read_only_ = std::ranges::any_of(entries_, &ImportEntry::is_read_only);
  }

  // Returns true only if no call can have missed the replacement since the last time.
  bool redirect() {
    if (entries_.empty() || is_read_only_) return false;
    bool missed = false;
    for (const ImportEntry& entry : entries_) {
      std::atomic_ref<void*> target(*entry.address);
      void* now = target;
      if (now == replacement_ || entry.library.contains(uintptr_t(now))) continue;  // An unfilled entry points inwards.
      missed = true;
      // Another recording may find another function there, since transfers/calls.h has a switch of its own.
      if (!has_original_.exchange(true)) original_ = now;
      if (original_ == now) target.compare_exchange_strong(now, replacement_);
    }
    return !missed;
  }

  // A call that is still inside the replacement comes to no harm, since the original is still remembered.
  void restore() {
    if (is_read_only_) return;
    for (const ImportEntry& entry : entries_) {
      void* expected = replacement_;
      std::atomic_ref<void*>(*entry.address).compare_exchange_strong(expected, original_);
    }
    has_original_ = false;
  }

 private:
  const char* const name_;
  void* const replacement_;
  std::atomic<void*> original_{nullptr};
  std::atomic<bool> has_original_{false};
  std::vector<ImportEntry> entries_;
  bool is_read_only_ = false;
};

}  // namespace gpuviz
