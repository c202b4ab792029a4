// Like assert, but no build leaves it out.
#pragma once
#include <cstdio>
#include <cstdlib>

inline void expect(bool holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d expected %s\n", line, condition);
  abort();
}
#define EXPECT(condition) expect(bool(condition), #condition, __LINE__)
