// Sends torch's calls to one of its own functions through a replacement, for as long as a recording needs that.
#pragma once
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>

#include "import_tables.h"

namespace gpuviz {

// The function that `replacement` stands in for.
template <auto replacement>
inline decltype(replacement) original = nullptr;

class Redirect {
 public:
  // A mangled name spells out the parameters' types, so a torch in which they differ is left alone.
  template <auto replacement>
  static Redirect to(const char* mangled_name,
                     ImportSearch::Files callers = {"libtorch_cpu.so", "libtorch_cuda.so", "libtorch_hip.so",
                                                    "libtorch_python.so"}) {
    Redirect made;
    made.entries_ = ImportSearch::find(mangled_name, callers);
    made.replacement_ = reinterpret_cast<void*>(replacement);
    if (!made.entries_.empty()) made.original_ = look_up(mangled_name, made.entries_.front().library_path);
    original<replacement> = reinterpret_cast<decltype(replacement)>(made.original_);
    return made;
  }

  // The same for a function of the CUDA or HIP runtime, which a preloaded library may stand in front of.
  template <auto replacement>
  static Redirect to_runtime(const char* name) {
    Redirect made = to<replacement>(
        name, {"libc10_cuda.so", "libc10_hip.so", "libtorch_cuda.so", "libtorch_hip.so", "libtorch_python.so"});
    made.find_beside(name, original<replacement>);
    made.original_ = reinterpret_cast<void*>(original<replacement>);
    return made;
  }

  // Finds the function of the runtime that this one's callers would reach by that name, or null.
  template <class Function>
  void find_beside(const char* name, Function& function) const {
    void* found = is_called() ? look_up(name, entries_.front().library_path) : nullptr;
    // The loader prefers a global definition, unless that belongs to another version of the runtime.
    if (Dl_info global; found && dladdr(dlsym(RTLD_DEFAULT, name), &global))
      if (!strstr(global.dli_fname, "libcudart") && !strstr(global.dli_fname, "libamdhip64"))
        found = dlsym(RTLD_DEFAULT, name);
    function = reinterpret_cast<Function>(found);
  }

  bool is_called() const { return !entries_.empty(); }

  // Returns whether every entry now leads where it should. This library is never unloaded, so a call that is still
  // inside the replacement comes to no harm when the original is put back.
  bool set(bool on) const {
    if (!original_) return false;
    bool all_set = true;
    for (const ImportEntry& entry : entries_) all_set &= point(entry, on ? replacement_ : original_);
    return all_set;
  }

 private:
  std::vector<ImportEntry> entries_;
  void* replacement_ = nullptr;
  void* original_ = nullptr;

  static void* look_up(const char* symbol, const char* library_path) {
    void* library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return nullptr;
    void* function = dlsym(library, symbol);
    dlclose(library);
    return function;
  }

  bool point(const ImportEntry& entry, void* wanted) const {
    std::atomic_ref<void*> target(*entry.address);
    void* now = target;
    if (now == wanted) return true;
    bool belongs_to_another_tool = now != original_ && now != replacement_ && !entry.library.contains(uintptr_t(now));
    if (belongs_to_another_tool) return false;
    if (wanted == original_ && now != replacement_)
      return true;  // The loader has yet to fill it, so it was never changed.
    void* page = reinterpret_cast<void*>(page_of(uintptr_t(entry.address)));
    if (entry.is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
    target = wanted;
    if (entry.is_read_only) mprotect(page, getpagesize(), PROT_READ);
    return true;
  }
};

}  // namespace gpuviz
