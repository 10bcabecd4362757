// xxHash.

#ifndef EMA_COMMON_BASE_HASH_H_
#define EMA_COMMON_BASE_HASH_H_

#include <xxhash.h>

// Debian's library can choose the widest instructions when it runs, but only through these names.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#endif  // EMA_COMMON_BASE_HASH_H_
