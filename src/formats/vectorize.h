#pragma once

// Compiles a function of plain loops for wider vectors too; the loader picks one. Such a function
// must not throw, because GCC cannot unwind through the choice.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define NYBBLE_VECTORIZE __attribute__((target_clones("avx2", "default"), flatten))
#else
#define NYBBLE_VECTORIZE
#endif
