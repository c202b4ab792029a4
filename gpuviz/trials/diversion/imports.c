// Puts this library in front of the C library in a process that did not preload it, such as a notebook's kernel.
// It does so by rewriting the import tables of every loaded library, and can put them back.
#include "diversion.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define HOLDS_AN_ADDRESS(type) (type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_X86_64_64)
#elif defined(__aarch64__)
#define HOLDS_AN_ADDRESS(type) (type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT || type == R_AARCH64_ABS64)
#else
#error "Trials need x86-64 or 64-bit Arm."
#endif

typedef struct {
  uintptr_t base;
  const Elf64_Sym* symbols;
  const char* names;
  const Elf64_Rela* tables[2];
  size_t table_bytes[2];
  uintptr_t read_only_start, read_only_end;
} Library;

typedef struct {
  void** slot;
  void* original;
} Rewrite;

static Library own;
static size_t own_symbols;
static Rewrite* rewrites;
static size_t rewrite_count;

// Most loaders have added the library's base to the addresses in its dynamic section, but not all.
static void* address_in(const Library* library, Elf64_Addr address) {
  return (void*)(address < library->base ? library->base + address : address);
}

static void read_dynamic_section(Library* library, const Elf64_Dyn* entry) {
  for (; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_SYMTAB) library->symbols = address_in(library, entry->d_un.d_ptr);
    if (entry->d_tag == DT_STRTAB) library->names = address_in(library, entry->d_un.d_ptr);
    if (entry->d_tag == DT_JMPREL) library->tables[0] = address_in(library, entry->d_un.d_ptr);
    if (entry->d_tag == DT_PLTRELSZ) library->table_bytes[0] = entry->d_un.d_val;
    if (entry->d_tag == DT_RELA) library->tables[1] = address_in(library, entry->d_un.d_ptr);
    if (entry->d_tag == DT_RELASZ) library->table_bytes[1] = entry->d_un.d_val;
    // The second word of this table is the number of symbols. Our own library is linked to have one.
    if (entry->d_tag == DT_HASH && library == &own) {
      own_symbols = ((Elf64_Word*)address_in(library, entry->d_un.d_ptr))[1];
    }
  }
}

static Library describe(const struct dl_phdr_info* loaded) {
  Library library = {.base = loaded->dlpi_addr};
  uintptr_t page_mask = ~((uintptr_t)getpagesize() - 1);
  for (int i = 0; i < loaded->dlpi_phnum; i++) {
    const Elf64_Phdr* header = &loaded->dlpi_phdr[i];
    uintptr_t start = library.base + header->p_vaddr;
    if (header->p_type == PT_DYNAMIC) read_dynamic_section(&library, (const Elf64_Dyn*)start);
    if (header->p_type == PT_GNU_RELRO) {
      library.read_only_start = start & page_mask;
      library.read_only_end = (start + header->p_memsz) & page_mask;
    }
  }
  return library;
}

static void* our_version_of(const char* name) {
  for (size_t i = 0; i < own_symbols; i++) {
    const Elf64_Sym* symbol = &own.symbols[i];
    bool is_ours = symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
    if (is_ours && strcmp(own.names + symbol->st_name, name) == 0) return (void*)(own.base + symbol->st_value);
  }
  return NULL;
}

static bool write_slot(const Library* library, void** slot, void* value) {
  size_t page_size = getpagesize();
  uintptr_t page = (uintptr_t)slot & ~(page_size - 1);
  bool is_read_only = page >= library->read_only_start && page < library->read_only_end;
  if (is_read_only && mprotect((void*)page, page_size, PROT_READ | PROT_WRITE) != 0) return false;
  *slot = value;
  return !is_read_only || mprotect((void*)page, page_size, PROT_READ) == 0;
}

static bool redirect(const Library* library, void** slot, void* ours) {
  if (*slot == ours) return true;
  Rewrite* longer = realloc(rewrites, (rewrite_count + 1) * sizeof *rewrites);
  if (!longer) return false;
  rewrites = longer;
  rewrites[rewrite_count++] = (Rewrite){slot, *slot};
  return write_slot(library, slot, ours);
}

static bool restore(const Library* library, void** slot, void* ours) {
  for (size_t i = rewrite_count; i > 0 && *slot == ours; i--) {
    if (rewrites[i - 1].slot == slot) write_slot(library, slot, rewrites[i - 1].original);
  }
  return true;
}

typedef bool Visit(const Library*, void** slot, void* ours);

static int visit_library(struct dl_phdr_info* loaded, UNUSED size_t size, void* visit) {
  Library library = describe(loaded);
  if (library.base == own.base) return 0;
  for (int table = 0; table < 2; table++) {
    for (size_t i = 0; i < library.table_bytes[table] / sizeof(Elf64_Rela); i++) {
      const Elf64_Rela* entry = &library.tables[table][i];
      if (!HOLDS_AN_ADDRESS(ELF64_R_TYPE(entry->r_info)) || entry->r_addend) continue;
      const Elf64_Sym* symbol = &library.symbols[ELF64_R_SYM(entry->r_info)];
      const char* name = library.names + symbol->st_name;
      bool is_cpp = name[0] == '_' && name[1] == 'Z';
      void* ours = symbol->st_shndx == SHN_UNDEF && !is_cpp ? our_version_of(name) : NULL;
      if (ours && !((Visit*)visit)(&library, (void**)(library.base + entry->r_offset), ours)) return 1;
    }
  }
  return 0;
}

// Call this again after more libraries have been loaded.
EXPORTED bool gpuviz_redirect_imports(void) {
  Dl_info found;
  if (!own.base && dladdr(&own, &found)) {
    own.base = (uintptr_t)found.dli_fbase;
    read_dynamic_section(&own, _DYNAMIC);
  }
  return own_symbols && dl_iterate_phdr(visit_library, redirect) == 0;
}

EXPORTED void gpuviz_restore_imports(void) {
  dl_iterate_phdr(visit_library, restore);
  rewrite_count = 0;
}
