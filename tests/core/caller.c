// A library with one import, for parts_stress.cpp to redirect.
#include <unistd.h>

int ask_for_parent(void) { return getppid(); }
