// Makes each kind of change so that the trial sees it, and no earlier file does.
#include "diversion.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static bool fail(int error) {
  errno = error;
  return false;
}

// The kind of file at a path, such as S_IFDIR, or 0 if there is none.
static mode_t kind_at(const char* path) {
  struct stat status;
  return lstat(path, &status) == 0 ? status.st_mode & S_IFMT : 0;
}

// A copy may take half of what is free, so that a trial never fills a disk that others use.
static bool has_space(int file, const char* source, off_t size) {
  struct statvfs disk;
  if (fstatvfs(file, &disk) != 0 || (fsblkcnt_t)size / disk.f_frsize <= disk.f_bavail / 2) return true;
  dprintf(STDERR_FILENO,
          "gpuviz: a trial changes only a copy of %s, and there is no space for one; "
          "open it read-only, or set TMPDIR to a larger disk\n",
          source);
  return fail(ENOSPC);
}

static bool copy_contents(const char* from, int target, off_t size) {
  int source = open(from, O_RDONLY | O_CLOEXEC);
  if (source < 0) return false;
  ssize_t sent = has_space(target, from, size) ? 1 : -1;
  while (sent > 0) sent = sendfile(target, source, NULL, 1 << 30);
  close(source);
  return sent == 0;
}

static bool copy_file(const char* from, const char* to, bool with_contents) {
  struct stat status;
  if (lstat(from, &status) != 0) return false;
  unlink(to);
  if (S_ISLNK(status.st_mode)) {
    char text[PATH_MAX] = {0};
    return readlink(from, text, sizeof text - 1) >= 0 && symlink(text, to) == 0;
  }
  if (!S_ISREG(status.st_mode)) return fail(EXDEV);
  int target = open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, (status.st_mode & 0777) | S_IRUSR | S_IWUSR);
  if (target < 0) return false;
  bool copied = !with_contents || copy_contents(from, target, status.st_size);
  int error = errno;
  close(target);
  if (!copied) unlink(to);
  return copied || fail(error);
}

// `flags` are those of open().
bool prepare_to_write(Name* name, int flags) {
  if (name->standing == ABSENT && (flags & O_CREAT)) return note_made(name);
  if (name->standing != EARLIER || kind_at(name->real) != S_IFREG) return true;
  if ((flags & O_CREAT) && (flags & O_EXCL)) return fail(EEXIST);
  if ((flags & O_ACCMODE) == O_RDONLY && !(flags & O_TRUNC)) return true;
  return access(name->real, W_OK) == 0 && copy_file(name->real, name->copy, !(flags & O_TRUNC)) && hide(name);
}

static __thread bool is_temporary_allowed;

void allow_next_temporary(void) { is_temporary_allowed = true; }

// safetensors renames its temporary file into place with a system call of its own, which cannot be diverted.
// So it may make one only when gpuviz's Python code has chosen where it goes.
bool may_make_temporary(const void* caller) {
  Dl_info library;
  if (!dladdr(caller, &library) || !strstr(library.dli_fname, "/_safetensors_rust")) return true;
  bool is_allowed = is_temporary_allowed;
  is_temporary_allowed = false;
  if (!is_allowed)
    dprintf(STDERR_FILENO, "gpuviz: in a trial, only the job's own Python may use safetensors to save\n");
  return is_allowed || fail(EPERM);
}

// This is for calls that fail by themselves if the path exists.
bool prepare_to_create(Name* name) { return name->standing != ABSENT || note_made(name); }

bool make_folder(Name* name, mode_t mode) {
  // The trial deleted this folder. What was in it stays hidden, so it comes back empty.
  if (name->standing == HIDDEN && kind_at(name->real) == S_IFDIR && !kind_at(name->copy)) return reveal(name);
  return prepare_to_create(name) && mkdir(seen_path(name), mode) == 0;
}

static const char* next_entry(DIR* folder) {
  for (struct dirent* entry = readdir(folder); entry; entry = readdir(folder)) {
    const char* name = entry->d_name;
    if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && !is_deleted(dirfd(folder), name)) return name;
  }
  return NULL;
}

static bool looks_empty(const char* path) {
  DIR* folder = opendir(path);
  if (!folder) return false;
  bool is_empty = !next_entry(folder);
  closedir(folder);
  return is_empty || fail(ENOTEMPTY);
}

// `flags` are those of unlinkat().
bool delete_name(Name* name, int flags) {
  if (name->standing != EARLIER) {
    bool deleted = unlinkat(AT_FDCWD, seen_path(name), flags) == 0;
    forget_made(name);
    return deleted;
  }
  bool is_folder = kind_at(name->real) == S_IFDIR;
  if (is_folder != !!(flags & AT_REMOVEDIR)) return fail(is_folder ? EISDIR : ENOTDIR);
  return (!is_folder || looks_empty(name->real)) && hide(name);
}

// A hard link to an earlier file would let the trial write to it under a name of its own, so it gets a copy.
bool link_name(Name* from, Name* to) {
  if (kind_at(seen_path(to))) return fail(EEXIST);
  if (!prepare_to_create(to)) return false;
  if (from->standing != EARLIER) {
    if (linkat(AT_FDCWD, seen_path(from), AT_FDCWD, seen_path(to), 0) == 0) return true;
    if (errno != EXDEV) return false;
  }
  return copy_file(seen_path(from), seen_path(to), true);
}

static bool move_file(Name* from, Name* to) {
  if (kind_at(seen_path(to)) == S_IFDIR) return fail(EISDIR);
  if (to->standing == EARLIER ? !hide(to) : !prepare_to_create(to)) return false;
  if (from->standing != EARLIER) {
    bool moved = rename(seen_path(from), seen_path(to)) == 0;
    forget_made(from);
    if (moved || errno != EXDEV) return moved;
  }
  return copy_file(seen_path(from), seen_path(to), true) && delete_name(from, 0);
}

static bool move_entry(int from_folder, const char* entry, const char* to_folder) {
  Name from, to;
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", to_folder, entry) >= PATH_MAX) return fail(ENAMETOOLONG);
  return locate(from_folder, entry, false, &from) && locate(AT_FDCWD, path, false, &to) && rename_name(&from, &to, 0);
}

// The lists hold paths, so a folder is moved one entry at a time.
static bool move_folder(Name* from, Name* to) {
  size_t length = strlen(from->real);
  if (strncmp(from->real, to->real, length) == 0 && to->real[length] == '/') return fail(EINVAL);
  if (kind_at(seen_path(to)) ? !looks_empty(seen_path(to)) : !make_folder(to, 0777)) return false;
  DIR* folder = opendir(seen_path(from));
  if (!folder) return false;
  const char* entry = next_entry(folder);
  while (entry && move_entry(dirfd(folder), entry, seen_path(to))) entry = next_entry(folder);
  bool moved = !entry;
  closedir(folder);
  return moved && delete_name(from, AT_REMOVEDIR);
}

// `flags` are those of renameat2(). Callers expect that a file system may refuse all but RENAME_NOREPLACE.
bool rename_name(Name* from, Name* to, unsigned flags) {
  mode_t kind = kind_at(seen_path(from));
  if (!kind) return fail(ENOENT);
  if (flags & ~RENAME_NOREPLACE) return fail(EINVAL);
  if (flags && kind_at(seen_path(to))) return fail(EEXIST);
  if (strcmp(from->real, to->real) == 0) return true;
  if (from->standing == UNWATCHED && to->standing == UNWATCHED) return rename(from->real, to->real) == 0;
  return kind == S_IFDIR ? move_folder(from, to) : move_file(from, to);
}
