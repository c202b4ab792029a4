// Finds the entries of a library's global offset table, through which it calls functions that any library may define.
#pragma once
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

namespace gpuviz {

struct Addresses {
  uintptr_t start = 0, end = 0;
  bool contains(uintptr_t address) const { return start <= address && address < end; }
};

struct ImportEntry {
  void** address;
  const char* library_path;
  Addresses library;  // An entry that the loader has yet to fill points in here.
  bool is_read_only;  // A library that was linked with `-z now` has its table protected.
};

inline uintptr_t page_of(uintptr_t address) { return address & ~uintptr_t(getpagesize() - 1); }

class ImportSearch {
 public:
  using Files = std::initializer_list<std::string_view>;

  // This takes the loader's lock, so it must not run inside the allocator.
  static std::vector<ImportEntry> find(const char* symbol, Files files) {
    ImportSearch search(symbol, files);
    auto visit = [](dl_phdr_info* library, size_t, void* self) {
      static_cast<ImportSearch*>(self)->search(*library);
      return 0;
    };
    dl_iterate_phdr(visit, &search);
    return search.found_;
  }

 private:
  ImportSearch(const char* symbol, Files files) : symbol_(symbol), files_(files) {}

  const char* const symbol_;
  const Files files_;
  std::vector<ImportEntry> found_;

  void search(const dl_phdr_info& library) {
    std::string_view path = library.dlpi_name;
    if (std::ranges::find(files_, path.substr(path.rfind('/') + 1)) == files_.end()) return;
    Addresses whole{library.dlpi_addr}, read_only;
    const ElfW(Dyn)* dynamic = nullptr;
    for (const auto& header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
      Addresses part{whole.start + header.p_vaddr, whole.start + header.p_vaddr + header.p_memsz};
      if (header.p_type == PT_LOAD)
        whole.end = std::max(whole.end, part.end);
      else if (header.p_type == PT_GNU_RELRO)
        read_only = {page_of(part.start), page_of(part.end)};
      else if (header.p_type == PT_DYNAMIC)
        dynamic = reinterpret_cast<const ElfW(Dyn)*>(part.start);
    }
    uintptr_t tags[DT_NUM] = {};
    for (; dynamic && dynamic->d_tag != DT_NULL; ++dynamic)
      if (dynamic->d_tag < DT_NUM) tags[dynamic->d_tag] = dynamic->d_un.d_val;
    auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tags[DT_SYMTAB]);
    auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
    auto search_table = [&](uintptr_t table, size_t bytes) {
      if (!whole.contains(table)) return;
      for (const auto& row : std::span(reinterpret_cast<const ElfW(Rela)*>(table), bytes / sizeof(ElfW(Rela)))) {
        if (strcmp(symbol_, names + symbols[ELF64_R_SYM(row.r_info)].st_name)) continue;
        uintptr_t address = whole.start + row.r_offset;
        found_.push_back({reinterpret_cast<void**>(address), library.dlpi_name, whole, read_only.contains(address)});
      }
    };
    size_t found_before = found_.size();
    if (tags[DT_PLTREL] == DT_RELA) search_table(tags[DT_JMPREL], tags[DT_PLTRELSZ]);
    // A library that was compiled with `-fno-plt` lists its calls among its other relocations.
    if (found_.size() == found_before) search_table(tags[DT_RELA], tags[DT_RELASZ]);
  }
};

}  // namespace gpuviz
