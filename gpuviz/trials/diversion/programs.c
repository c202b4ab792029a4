// Stands in for the functions that start a program, so that it is in the trial whatever environment it is given.
// Scripts often set LD_PRELOAD or PYTHONPATH anew. These may run after vfork(), so they use only the stack.
#include "diversion.h"

#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "next.h"

enum { MOST_REQUIRED = 16 };

static size_t count_of(char* const variables[]) {
  size_t count = 0;
  while (variables && variables[count]) count++;
  return count;
}

static bool is_a_path_list(const char* variable) {
  return strncmp(variable, "LD_PRELOAD=", 11) == 0 || strncmp(variable, "PYTHONPATH=", 11) == 0;
}

static size_t text_needed(char* const given[]) {
  size_t size = 2 * strlen(required_variables()) + 2 * MOST_REQUIRED + sizeof REQUIRED_VARIABLE "=";
  for (size_t i = 0; given && given[i]; i++) size += is_a_path_list(given[i]) ? strlen(given[i]) : 0;
  return size;
}

// `wanted` is NAME=VALUE, in a buffer with space to spare. Returns the end of what it then holds.
static char* require(char* variables[], char* wanted) {
  size_t name_length = strcspn(wanted, "=") + 1;
  char** place = variables;
  while (*place && strncmp(*place, wanted, name_length) != 0) place++;
  char* end = wanted + strlen(wanted);
  if (!*place) {
    place[1] = NULL;
    *place = wanted;
  } else if (is_a_path_list(wanted) && !strstr(*place, wanted + name_length)) {
    const char* given = *place + name_length;
    if (*given) end = stpcpy(stpcpy(end, ":"), given);
    *place = wanted;
  }
  return end + 1;
}

static char* const* completed(char* const given[], char* variables[], char* text) {
  if (!is_in_the_trial()) return given;
  size_t count = count_of(given);
  for (size_t i = 0; i < count; i++) variables[i] = given[i];
  variables[count] = NULL;
  const char* line = required_variables();
  stpcpy(stpcpy(text, REQUIRED_VARIABLE "="), line);
  text = require(variables, text);
  for (int i = 1; i < MOST_REQUIRED && *line; i++) {
    size_t length = strcspn(line, "\n");
    *(char*)mempcpy(text, line, length) = 0;
    text = require(variables, text);
    line += length + (line[length] == '\n');
  }
  return variables;
}

#define COMPLETE(given)                                 \
  char* variables[count_of(given) + MOST_REQUIRED + 1]; \
  char text[text_needed(given)];                        \
  given = completed(given, variables, text)

EXPORTED int execve(const char* path, char* const arguments[], char* const environment[]) {
  COMPLETE(environment);
  return NEXT(execve)(path, arguments, environment);
}

EXPORTED int execvpe(const char* name, char* const arguments[], char* const environment[]) {
  COMPLETE(environment);
  return NEXT(execvpe)(name, arguments, environment);
}

EXPORTED int execv(const char* path, char* const arguments[]) { return execve(path, arguments, environ); }

EXPORTED int execvp(const char* name, char* const arguments[]) { return execvpe(name, arguments, environ); }

EXPORTED int posix_spawn(pid_t* child, const char* path, const posix_spawn_file_actions_t* actions,
                         const posix_spawnattr_t* attributes, char* const arguments[], char* const environment[]) {
  COMPLETE(environment);
  return NEXT(posix_spawn)(child, path, actions, attributes, arguments, environment);
}

EXPORTED int posix_spawnp(pid_t* child, const char* name, const posix_spawn_file_actions_t* actions,
                          const posix_spawnattr_t* attributes, char* const arguments[], char* const environment[]) {
  COMPLETE(environment);
  return NEXT(posix_spawnp)(child, name, actions, attributes, arguments, environment);
}
