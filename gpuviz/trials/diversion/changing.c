// Stands in for the functions that make, rename or delete a path, or change its attributes.
#include "diversion.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "next.h"

static bool begin(const char* path) {
  if (!enter(path)) return false;
  lock_names();
  return true;
}

static int finish(bool succeeded) {
  leave();
  return succeeded ? 0 : -1;
}

EXPORTED int unlinkat(int folder, const char* path, int flags) {
  if (!begin(path)) return NEXT(unlinkat)(folder, path, flags);
  Name name;
  return finish(locate(folder, path, false, &name) && delete_name(&name, flags));
}

EXPORTED int unlink(const char* path) { return unlinkat(AT_FDCWD, path, 0); }

EXPORTED int rmdir(const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

EXPORTED int remove(const char* path) {
  if (unlink(path) == 0) return 0;
  return errno == EISDIR ? rmdir(path) : -1;
}

EXPORTED int renameat2(int from_folder, const char* from_path, int to_folder, const char* to_path, unsigned flags) {
  if (!begin(from_path)) return NEXT(renameat2)(from_folder, from_path, to_folder, to_path, flags);
  Name from, to;
  bool found = locate(from_folder, from_path, false, &from) && locate(to_folder, to_path, false, &to);
  return finish(found && rename_name(&from, &to, flags));
}

EXPORTED int renameat(int from_folder, const char* from, int to_folder, const char* to) {
  return renameat2(from_folder, from, to_folder, to, 0);
}

EXPORTED int rename(const char* from, const char* to) { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

EXPORTED int mkdirat(int folder, const char* path, mode_t mode) {
  if (!begin(path)) return NEXT(mkdirat)(folder, path, mode);
  Name name;
  return finish(locate(folder, path, false, &name) && make_folder(&name, mode));
}

EXPORTED int mkdir(const char* path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }

EXPORTED int linkat(int from_folder, const char* from_path, int to_folder, const char* to_path, int flags) {
  if (!begin(from_path)) return NEXT(linkat)(from_folder, from_path, to_folder, to_path, flags);
  Name from, to;
  if (!locate(to_folder, to_path, false, &to)) return finish(false);
  // A file that is named by its descriptor was opened by the trial, and may have no path.
  if (!*from_path || strncmp(from_path, "/proc/", 6) == 0) {
    return finish(prepare_to_create(&to) && linkat(from_folder, from_path, AT_FDCWD, seen_path(&to), flags) == 0);
  }
  return finish(locate(from_folder, from_path, flags & AT_SYMLINK_FOLLOW, &from) && link_name(&from, &to));
}

EXPORTED int link(const char* from, const char* to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

EXPORTED int symlinkat(const char* text, int folder, const char* path) {
  if (!begin(path)) return NEXT(symlinkat)(text, folder, path);
  Name name;
  return finish(locate(folder, path, false, &name) && prepare_to_create(&name) && symlink(text, seen_path(&name)) == 0);
}

EXPORTED int symlink(const char* text, const char* path) { return symlinkat(text, AT_FDCWD, path); }

// Lists a path that the caller is about to make by other means.
static void expect(const char* path) {
  if (!begin(path)) return;
  Name name;
  finish(locate(AT_FDCWD, path, false, &name) && prepare_to_create(&name));
}

EXPORTED int mkfifo(const char* path, mode_t mode) {
  expect(path);
  return NEXT(mkfifo)(path, mode);
}

EXPORTED int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  const struct sockaddr_un* local = address.__sockaddr_un__;
  int length = (int)size - (int)offsetof(struct sockaddr_un, sun_path);
  if (length > 0 && local->sun_family == AF_UNIX && local->sun_path[0]) {
    char path[sizeof local->sun_path + 1];
    snprintf(path, sizeof path, "%.*s", length, local->sun_path);
    expect(path);
  }
  return NEXT(bind)(socket, address, size);
}

// glibc makes temporary files without calling open() or mkdir(), so they are listed once they have a name.
static void note_temporary(const char* path) {
  if (!begin(path)) return;
  Name name;
  finish(locate(AT_FDCWD, path, false, &name) && name.standing == EARLIER && note_made(&name));
}

EXPORTED int mkostemps(char* pattern, int suffix_length, int flags) {
  int file = NEXT(mkostemps)(pattern, suffix_length, flags);
  if (file >= 0) note_temporary(pattern);
  return file;
}
ALSO_NAMED(mkostemps64, mkostemps);

EXPORTED int mkostemp(char* pattern, int flags) { return mkostemps(pattern, 0, flags); }
ALSO_NAMED(mkostemp64, mkostemp);

EXPORTED int mkstemps(char* pattern, int suffix_length) { return mkostemps(pattern, suffix_length, 0); }
ALSO_NAMED(mkstemps64, mkstemps);

EXPORTED int mkstemp(char* pattern) { return mkostemps(pattern, 0, 0); }
ALSO_NAMED(mkstemp64, mkstemp);

EXPORTED char* mkdtemp(char* pattern) {
  char* folder = NEXT(mkdtemp)(pattern);
  note_temporary(folder);
  return folder;
}

// An earlier file keeps its mode, owner and times. The call succeeds, since a job seldom reads them back.
EXPORTED int fchmodat(int folder, const char* path, mode_t mode, int flags) {
  if (!begin(path)) return NEXT(fchmodat)(folder, path, mode, flags);
  Name name;
  if (!locate(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name)) return finish(false);
  return finish(name.standing == EARLIER || fchmodat(AT_FDCWD, seen_path(&name), mode, flags) == 0);
}

EXPORTED int chmod(const char* path, mode_t mode) { return fchmodat(AT_FDCWD, path, mode, 0); }

EXPORTED int fchownat(int folder, const char* path, uid_t user, gid_t group, int flags) {
  if (!*path || !begin(path)) return NEXT(fchownat)(folder, path, user, group, flags);
  Name name;
  if (!locate(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name)) return finish(false);
  return finish(name.standing == EARLIER || fchownat(AT_FDCWD, seen_path(&name), user, group, flags) == 0);
}

EXPORTED int chown(const char* path, uid_t user, gid_t group) { return fchownat(AT_FDCWD, path, user, group, 0); }

EXPORTED int utimensat(int folder, const char* path, const struct timespec times[2], int flags) {
  if (!begin(path)) return NEXT(utimensat)(folder, path, times, flags);
  Name name;
  if (!locate(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), &name)) return finish(false);
  return finish(name.standing == EARLIER || utimensat(AT_FDCWD, seen_path(&name), times, flags) == 0);
}

// Gives the path that safetensors should save to, in place of this one.
EXPORTED bool gpuviz_path_to_replace(const char* path, char* chosen) {
  snprintf(chosen, PATH_MAX, "%s", path);
  if (!begin(path)) return true;
  Name name;
  bool ready = locate(AT_FDCWD, path, true, &name) && prepare_to_write(&name, O_WRONLY | O_CREAT | O_TRUNC);
  allow_next_temporary();
  if (ready) snprintf(chosen, PATH_MAX, "%s", seen_path(&name));
  return finish(ready) == 0;
}
