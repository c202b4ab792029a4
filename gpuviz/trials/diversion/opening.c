// Stands in for the functions that open or read a path.
#include "diversion.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "next.h"

// The path to read in place of this one. It is absolute if it differs.
static const char* to_read(int folder, const char* path, bool follow, Name* name) {
  if (!enter(path)) return path;
  int error = errno;
  if (*path && anything_is_hidden() && locate(folder, path, follow, name) && name->standing != UNWATCHED) {
    path = seen_path(name);
  }
  errno = error;
  leave();
  return path;
}

// The path to open in place of this one, or NULL if the call must fail. A new file is made here, under the lock.
static const char* to_open(int folder, const char* path, int* flags, mode_t mode, Name* name) {
  bool is_exclusive = (*flags & O_CREAT) && (*flags & O_EXCL);
  bool follow = !(*flags & O_NOFOLLOW) && !is_exclusive;
  bool changes = (*flags & O_ACCMODE) != O_RDONLY || (*flags & (O_CREAT | O_TRUNC));
  if (!changes) return to_read(folder, path, follow, name);
  if (!enter(path)) return path;
  lock_names();
  if (!locate(folder, path, follow, name) || !prepare_to_write(name, *flags)) {
    path = NULL;
  } else if (name->standing != UNWATCHED) {
    path = seen_path(name);
  }
  if (path && (*flags & O_CREAT) && name->standing == MADE && (mode & S_IWUSR) && (mode & S_IRUSR)) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (file >= 0) {
      close(file);
      *flags &= ~O_EXCL;
    }
  }
  leave();
  return path;
}

static int open_with_mode(int folder, const char* path, int flags, mode_t mode) {
  Name name;
  const char* chosen = to_open(folder, path, &flags, mode, &name);
  return path && !chosen ? -1 : NEXT(openat)(folder, chosen, flags, mode);
}

static mode_t mode_argument(int flags, va_list others) {
  return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(others, mode_t) : 0;
}

EXPORTED int openat(int folder, const char* path, int flags, ...) {
  va_list others;
  va_start(others, flags);
  mode_t mode = mode_argument(flags, others);
  va_end(others);
  return open_with_mode(folder, path, flags, mode);
}
ALSO_NAMED(openat64, openat);

EXPORTED int open(const char* path, int flags, ...) {
  va_list others;
  va_start(others, flags);
  mode_t mode = mode_argument(flags, others);
  va_end(others);
  if ((flags & O_EXCL) && is_in_the_trial() && !may_make_temporary(__builtin_return_address(0))) return -1;
  return open_with_mode(AT_FDCWD, path, flags, mode);
}
ALSO_NAMED(open64, open);

// Fortified programs call these two.
EXPORTED int __open_2(const char* path, int flags) { return open_with_mode(AT_FDCWD, path, flags, 0); }
ALSO_NAMED(__open64_2, __open_2);

EXPORTED int __openat_2(int folder, const char* path, int flags) { return open_with_mode(folder, path, flags, 0); }
ALSO_NAMED(__openat64_2, __openat_2);

EXPORTED int creat(const char* path, mode_t mode) { return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALSO_NAMED(creat64, creat);

static const char* stream_to_open(const char* path, const char* mode, Name* name) {
  int flags = strchr(mode, '+') ? O_RDWR : mode[0] == 'r' ? O_RDONLY : O_WRONLY;
  if (mode[0] != 'r') flags |= mode[0] == 'w' ? O_CREAT | O_TRUNC : O_CREAT;
  if (!strchr(mode, 'x')) return to_open(AT_FDCWD, path, &flags, 0666, name);
  flags |= O_EXCL;
  return to_open(AT_FDCWD, path, &flags, 0, name);  // With no mode, the caller is left to make the file.
}

EXPORTED FILE* fopen(const char* path, const char* mode) {
  Name name;
  const char* chosen = stream_to_open(path, mode, &name);
  return path && !chosen ? NULL : NEXT(fopen)(chosen, mode);
}
ALSO_NAMED(fopen64, fopen);

EXPORTED FILE* freopen(const char* path, const char* mode, FILE* stream) {
  Name name;
  const char* chosen = stream_to_open(path, mode, &name);
  return path && !chosen ? NULL : NEXT(freopen)(chosen, mode, stream);
}
ALSO_NAMED(freopen64, freopen);

EXPORTED int truncate(const char* path, off_t length) {
  Name name;
  int flags = length ? O_WRONLY : O_WRONLY | O_TRUNC;
  const char* chosen = to_open(AT_FDCWD, path, &flags, 0, &name);
  return chosen ? NEXT(truncate)(chosen, length) : -1;
}
ALSO_NAMED(truncate64, truncate);

// glibc 2.33 renamed these, and programs use either set. Neither can be looked up in every glibc, so ask the kernel.
EXPORTED int fstatat(int folder, const char* path, struct stat* status, int flags) {
  Name name;
  return syscall(SYS_newfstatat, folder, to_read(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name), status, flags);
}
ALSO_NAMED(fstatat64, fstatat);

EXPORTED int stat(const char* path, struct stat* status) { return fstatat(AT_FDCWD, path, status, 0); }
ALSO_NAMED(stat64, stat);

EXPORTED int lstat(const char* path, struct stat* status) {
  return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALSO_NAMED(lstat64, lstat);

EXPORTED int __fxstatat(UNUSED int version, int folder, const char* path, struct stat* status, int flags) {
  return fstatat(folder, path, status, flags);
}
ALSO_NAMED(__fxstatat64, __fxstatat);

EXPORTED int __xstat(UNUSED int version, const char* path, struct stat* status) { return stat(path, status); }
ALSO_NAMED(__xstat64, __xstat);

EXPORTED int __lxstat(UNUSED int version, const char* path, struct stat* status) { return lstat(path, status); }
ALSO_NAMED(__lxstat64, __lxstat);

EXPORTED int statx(int folder, const char* path, int flags, unsigned wanted, struct statx* status) {
  Name name;
  return NEXT(statx)(folder, to_read(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name), flags, wanted, status);
}

EXPORTED int faccessat(int folder, const char* path, int mode, int flags) {
  Name name;
  return NEXT(faccessat)(folder, to_read(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name), mode, flags);
}

EXPORTED int access(const char* path, int mode) {
  Name name;
  return NEXT(access)(to_read(AT_FDCWD, path, true, &name), mode);
}

EXPORTED ssize_t readlinkat(int folder, const char* path, char* text, size_t size) {
  Name name;
  return NEXT(readlinkat)(folder, to_read(folder, path, false, &name), text, size);
}

EXPORTED ssize_t readlink(const char* path, char* text, size_t size) { return readlinkat(AT_FDCWD, path, text, size); }

EXPORTED DIR* opendir(const char* path) {
  Name name;
  return NEXT(opendir)(to_read(AT_FDCWD, path, true, &name));
}

static bool is_left_out(DIR* folder, const char* entry) {
  if (!enter(entry)) return false;
  int error = errno;  // Callers tell the end of a listing from a failure by errno alone.
  bool deleted = anything_is_hidden() && is_deleted(dirfd(folder), entry);
  errno = error;
  leave();
  return deleted;
}

EXPORTED struct dirent* readdir(DIR* folder) {
  struct dirent* entry = NEXT(readdir)(folder);
  while (entry && is_left_out(folder, entry->d_name)) entry = NEXT(readdir)(folder);
  return entry;
}
ALSO_NAMED(readdir64, readdir);
