// Calls the function that this library stands in front of: the C library's, or another preloaded library's.
#pragma once
#include <dlfcn.h>

#define NEXT(function)                             \
  ({                                               \
    static void* _Atomic next;                     \
    if (!next) next = dlsym(RTLD_NEXT, #function); \
    (__typeof__(&function))next;                   \
  })

// On 64-bit Linux a function and its large-file twin are the same.
#define ALSO_NAMED(other, function) \
  EXPORTED __typeof__(function) gpuviz_##other __asm__(#other) __attribute__((alias(#function)))
