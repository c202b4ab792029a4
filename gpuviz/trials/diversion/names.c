// Finds where a path stands in the trial, and keeps the lists of made and hidden paths.
#include "diversion.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_LINKS = 40, MOST_SPARED_THREADS = 4096 };

static _Atomic bool active;
static char state[PATH_MAX / 2];
static char left_alone[4 * PATH_MAX];  // Folders, each ended by a tab.
static char required[8 * PATH_MAX];    // Lines of the form NAME=VALUE.
static pid_t spared_threads[MOST_SPARED_THREADS];
static int spared_count;

static __thread bool is_inside;  // Our own calls of the C library come back to us, and must go straight through.
static __thread bool works_for_the_trial;
static __thread int lock = -1;

// `spared` are the threads that a process already had, and whose work is not the trial's.
EXPORTED void gpuviz_divert(const pid_t* spared, int count) {
  const char* folder = getenv("GPUVIZ_DIVERSION");
  const char* untouched = getenv("GPUVIZ_LEFT_ALONE");
  const char* variables = getenv(REQUIRED_VARIABLE);
  if (!folder || !untouched || !variables) return;
  snprintf(state, sizeof state, "%s", folder);
  snprintf(left_alone, sizeof left_alone, "%s", untouched);
  snprintf(required, sizeof required, "%s", variables);
  spared_count = count < MOST_SPARED_THREADS ? count : MOST_SPARED_THREADS;
  for (int i = 0; i < spared_count; i++) spared_threads[i] = spared[i];
  active = true;
}

EXPORTED void gpuviz_stop_diverting(void) { active = false; }

EXPORTED void gpuviz_divert_this_thread(bool wanted) { works_for_the_trial = wanted; }

__attribute__((constructor)) static void start_if_preloaded(void) { gpuviz_divert(NULL, 0); }

const char* required_variables(void) { return required; }

static bool is_spared(void) {
  if (!spared_count || works_for_the_trial) return false;
  pid_t thread = syscall(SYS_gettid);
  for (int i = 0; i < spared_count; i++) {
    if (spared_threads[i] == thread) return true;
  }
  return false;
}

static bool exists(const char* path) {
  struct stat status;
  return lstat(path, &status) == 0;
}

// Whether this call is the trial's. If so, the caller must call `leave`.
bool enter(const char* path) {
  if (!active || is_inside || !path || is_spared()) return false;
  int error = errno;
  is_inside = true;
  // A library's pool of workers can outlive a trial that ran inside a notebook.
  if (!exists(state) && errno == ENOENT) is_inside = false;
  errno = error;
  return is_inside;
}

void leave(void) {
  int error = errno;
  if (lock >= 0) {
    flock(lock, LOCK_UN);  // Closing is not enough if another thread has forked meanwhile.
    close(lock);
    lock = -1;
  }
  is_inside = false;
  errno = error;
}

bool is_in_the_trial(void) {
  if (!enter("")) return false;
  leave();
  return true;
}

// Changes are made one at a time, so that two ranks agree on who made a file. `leave` unlocks.
void lock_names(void) {
  lock = open(state, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  while (lock >= 0 && flock(lock, LOCK_EX) != 0 && errno == EINTR) continue;
}

static void entry_for(const char* list, const char* real, char* entry) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const char* at = real; *at; at++) hash = (hash ^ (unsigned char)*at) * 0x100000001b3;
  snprintf(entry, PATH_MAX, "%s/%s/%016llx", state, list, (unsigned long long)hash);
}

static bool is_listed(const char* list, const char* real) {
  char entry[PATH_MAX];
  entry_for(list, real, entry);
  return exists(entry);
}

static bool add_to(const char* list, const char* real) {
  char entry[PATH_MAX];
  snprintf(entry, sizeof entry, "%s/%s", state, list);
  mkdir(entry, 0700);
  entry_for(list, real, entry);
  return symlink(real, entry) == 0 || errno == EEXIST;
}

static bool take_from(const char* list, const char* real) {
  char entry[PATH_MAX];
  entry_for(list, real, entry);
  return unlink(entry) == 0;
}

// Until something is hidden, every path reads as it is.
bool anything_is_hidden(void) {
  char list[PATH_MAX];
  snprintf(list, sizeof list, "%s/hidden", state);
  return exists(list);
}

static bool is_left_alone(const char* real) {
  const char* folder = left_alone;
  for (const char* end = strchr(folder, '\t'); end; folder = end + 1, end = strchr(folder, '\t')) {
    size_t length = end - folder;
    if (strncmp(real, folder, length) == 0 && (real[length] == '/' || !real[length])) return true;
  }
  return false;
}

static bool fits(int length) {
  if (length >= PATH_MAX) errno = ENAMETOOLONG;
  return length < PATH_MAX;
}

static bool path_of_entry(int folder, const char* entry, char* real) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
  ssize_t length = readlink(link, real, PATH_MAX - 1);
  if (length < 0) return false;
  real[length] = 0;
  if (!*entry) return true;
  if (length == 1) length = 0;  // The root's name already ends in a slash.
  return fits(length + snprintf(real + length, PATH_MAX - length, "/%s", entry));
}

// The kernel resolves the folders. The last part is kept as it is, since it may be a link, or not exist.
static bool resolve_folders(int start, char* path, char* real) {
  for (size_t length = strlen(path); length > 1 && path[length - 1] == '/'; length--) path[length - 1] = 0;
  char* slash = strrchr(path, '/');
  const char* entry = slash ? slash + 1 : path;
  const char* parent = ".";
  if (!*entry || strcmp(entry, ".") == 0 || strcmp(entry, "..") == 0) {
    parent = path;
    entry = "";
  } else if (slash) {
    parent = slash == path ? "/" : path;
    *slash = 0;
  }
  int folder = openat(start, parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return false;
  bool found = path_of_entry(folder, entry, real);
  close(folder);
  return found;
}

static bool is_in_a_hidden_folder(char* real) {
  char* slash = strrchr(real, '/');
  if (!slash) return false;
  *slash = 0;
  bool is_hidden = is_listed("hidden", real);
  *slash = '/';
  return is_hidden;
}

// Returns false if it cannot be known whether the path exists. Such a path must not be changed.
static bool find_standing(Name* name) {
  struct stat status;
  entry_for("copies", name->real, name->copy);
  if (is_left_alone(name->real)) {
    name->standing = UNWATCHED;
  } else if (is_in_a_hidden_folder(name->real)) {
    name->standing = ORPHANED;
    entry_for("nowhere", name->real, name->copy);  // There is no such list, so any call on this path fails.
  } else if (is_listed("hidden", name->real)) {
    name->standing = HIDDEN;
  } else if (lstat(name->real, &status) != 0) {
    name->standing = ABSENT;
    return errno == ENOENT;
  } else {
    name->standing = is_listed("made", name->real) ? MADE : EARLIER;
  }
  return true;
}

const char* seen_path(const Name* name) {
  return name->standing == HIDDEN || name->standing == ORPHANED ? name->copy : name->real;
}

// `follow` goes on through links in the last part, as the trial sees them.
bool locate(int folder, const char* path, bool follow, Name* name) {
  char next[PATH_MAX], target[PATH_MAX];
  if (!fits(snprintf(next, sizeof next, "%s", path))) return false;
  for (int links = 0; links < MOST_LINKS; links++) {
    if (!resolve_folders(folder, next, name->real) || !find_standing(name)) return false;
    // A link in /proc stands for an open file, and its text may be no path at all.
    if (!follow || strncmp(name->real, "/proc/", 6) == 0) return true;
    ssize_t length = readlink(seen_path(name), target, sizeof target - 1);
    if (length < 0) return true;
    target[length] = 0;
    int kept = target[0] == '/' ? 0 : (int)(strrchr(name->real, '/') - name->real) + 1;
    if (!fits(snprintf(next, sizeof next, "%.*s%s", kept, name->real, target))) return false;
  }
  errno = ELOOP;
  return false;
}

// Call this before the path is made, so that a kill in between leaves nothing unlisted.
bool note_made(Name* name) {
  name->standing = MADE;
  return add_to("made", name->real);
}

void forget_made(Name* name) {
  int error = errno;
  if (name->standing == MADE && !exists(name->real)) take_from("made", name->real);
  errno = error;
}

bool hide(Name* name) {
  name->standing = HIDDEN;
  return add_to("hidden", name->real);
}

bool reveal(Name* name) {
  name->standing = EARLIER;
  return take_from("hidden", name->real);
}

// Whether a folder's listing must leave this entry out.
bool is_deleted(int folder, const char* entry) {
  char real[PATH_MAX];
  return path_of_entry(folder, entry, real) && is_listed("hidden", real) && !is_listed("copies", real);
}
