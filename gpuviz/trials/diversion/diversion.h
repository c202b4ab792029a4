// Keeps a trial from changing any file that was there before it, by standing in for the C library's file functions.
//
// A new file is really made, and is listed so that it can be removed afterwards. An earlier file is never touched:
// to write, replace or delete it, the trial hides its name and works on a copy. All of the trial's processes share
// that state through one folder, whose entries are named by the hash of a path:
//
//   made/HASH     a link to a path that the trial made
//   hidden/HASH   marks an earlier path that the trial no longer sees
//   copies/HASH   what the trial sees there instead, if anything
//
// This is C, because a preloaded libstdc++ would displace the one that the job's own libraries need.
#pragma once
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE   // Fortified headers define some of the functions that this library does.
#define __NO_INLINE__ 1  // So do the headers of glibc before 2.33, for stat().
#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#define EXPORTED __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define REQUIRED_VARIABLE "GPUVIZ_REQUIRED"  // It holds the variables that every process of the trial must have.

typedef enum {
  UNWATCHED,  // It is in a folder that is left alone, such as /proc.
  ABSENT,
  MADE,
  EARLIER,
  HIDDEN,
  ORPHANED,  // The trial deleted its folder.
} Standing;

typedef struct {
  char real[PATH_MAX];  // The absolute path, with no link among its folders.
  char copy[PATH_MAX];
  Standing standing;
} Name;

// names.c: the shared state.
const char* required_variables(void);
bool enter(const char* path);
void leave(void);
bool is_in_the_trial(void);
void lock_names(void);
bool anything_is_hidden(void);
bool locate(int folder, const char* path, bool follow, Name* name);
const char* seen_path(const Name* name);
bool note_made(Name* name);
void forget_made(Name* name);
bool hide(Name* name);
bool reveal(Name* name);
bool is_deleted(int folder, const char* entry);

// changes.c: what each kind of change does. Each returns false, with errno set, if the change must fail.
bool prepare_to_write(Name* name, int flags);
bool may_make_temporary(const void* caller);
void allow_next_temporary(void);
bool prepare_to_create(Name* name);
bool make_folder(Name* name, mode_t mode);
bool delete_name(Name* name, int flags);
bool link_name(Name* from, Name* to);
bool rename_name(Name* from, Name* to, unsigned flags);
