// Redirects the calls that torch's libraries make to a function of another library.
//
// A library makes such calls through an entry in its global offset table, which the loader fills in at the first call.
// Only filled entries are replaced, so the replacement can always forward to exactly what torch would have called.
#pragma once
#include <link.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <string_view>
#include <vector>

namespace gpuviz {

class Import {
 public:
  Import(std::string_view name, void* replacement) : name_(name), replacement_(replacement) {}
  void* original() const { return original_; }

  // This takes the loader's lock, so it is kept apart from `redirect`, which runs on the job's threads.
  void find() {
    dl_iterate_phdr([](dl_phdr_info* library, size_t, void* self) { return static_cast<Import*>(self)->search(*library), 0; }, this);
  }

  // Returns true only if no call can have missed the replacement since the last time. Nothing is ever put back, since
  // the replacement may be running on another thread.
  bool redirect() {
    if (entries_.empty() || is_read_only_) return false;
    bool missed = false;
    for (const Entry& entry : entries_) {
      std::atomic_ref<void*> target(*entry.address);
      void *now = target, *first = nullptr;
      if (now == replacement_ || entry.library.contains(uintptr_t(now))) continue;  // An unfilled entry points inwards.
      missed = true;
      if (original_.compare_exchange_strong(first, now) || first == now) target.compare_exchange_strong(now, replacement_);
    }
    return !missed;
  }

 private:
  struct Addresses {
    uintptr_t start = 0, end = 0;
    bool contains(uintptr_t address) const { return start <= address && address < end; }
  };
  struct Entry { void** address; Addresses library; };

  const std::string_view name_;
  void* const replacement_;
  std::atomic<void*> original_{nullptr};
  std::vector<Entry> entries_;
  bool is_read_only_ = false;  // A library that was linked with `-z now` has its table protected.

  void search(const dl_phdr_info& library) {
    std::string_view path = library.dlpi_name, file = path.substr(path.rfind('/') + 1);
    if (file != "libc10_cuda.so" && file != "libtorch_cuda.so" && file != "libtorch_python.so") return;
    Addresses whole{library.dlpi_addr}, read_only;
    const ElfW(Dyn)* dynamic = nullptr;
    for (const auto& header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
      Addresses part{whole.start + header.p_vaddr, whole.start + header.p_vaddr + header.p_memsz};
      if (header.p_type == PT_LOAD) whole.end = std::max(whole.end, part.end);
      else if (header.p_type == PT_GNU_RELRO) read_only = part;
      else if (header.p_type == PT_DYNAMIC) dynamic = reinterpret_cast<const ElfW(Dyn)*>(part.start);
    }
    uintptr_t tags[DT_NUM] = {};
    for (; dynamic && dynamic->d_tag != DT_NULL; ++dynamic)
      if (dynamic->d_tag < DT_NUM) tags[dynamic->d_tag] = dynamic->d_un.d_val;
    if (tags[DT_PLTREL] != DT_RELA || !whole.contains(tags[DT_JMPREL])) return;
    auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tags[DT_SYMTAB]);
    auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
    for (const auto& call : std::span(reinterpret_cast<const ElfW(Rela)*>(tags[DT_JMPREL]), tags[DT_PLTRELSZ] / sizeof(ElfW(Rela)))) {
      if (name_ != names + symbols[ELF64_R_SYM(call.r_info)].st_name) continue;
      entries_.push_back({reinterpret_cast<void**>(whole.start + call.r_offset), whole});
      is_read_only_ |= read_only.contains(whole.start + call.r_offset);
    }
  }
};

}  // namespace gpuviz
