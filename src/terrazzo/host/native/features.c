/* What this CPU can run. Features have LLVM's names. */
#include <string.h>
#include <unistd.h>

#include "internal.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system has to save, as bits of XCR0. */
enum { YMM = 0x6, ZMM = 0xE6, TILES = 0x60000 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"avx", 1, 0, ECX, 28, YMM},        {"f16c", 1, 0, ECX, 29, YMM},       {"fma", 1, 0, ECX, 12, YMM},
    {"movbe", 1, 0, ECX, 22, 0},        {"avx2", 7, 0, EBX, 5, YMM},        {"bmi", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},          {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},   {"avx512bw", 7, 0, EBX, 30, ZMM},   {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},  {"avx512vnni", 7, 0, ECX, 11, ZMM}, {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"amx-bf16", 7, 0, EDX, 22, TILES}, {"amx-tile", 7, 0, EDX, 24, TILES}, {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"amx-int8", 7, 0, EDX, 25, TILES}, {"avxvnni", 7, 1, EAX, 4, YMM},     {"sse4a", 0x80000001, 0, ECX, 6, 0},
};

/* Linux kills a process that touches the tile registers without asking first. No other system offers them. */
static bool may_use_tiles(void) {
#ifdef __linux__
  enum { ARCH_PRCTL = 158, REQ_XCOMP_PERM = 0x1023, XTILEDATA = 18 };
  return !syscall(ARCH_PRCTL, REQ_XCOMP_PERM, XTILEDATA);
#else
  return false;
#endif
}

static int has_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && words[word] >> bit & 1;
}

bool tzrt_has_feature(const char *name) {
  enum { OSXSAVE = 27 };
  unsigned saved = 0, high;
  if (has_bit(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  for (size_t n = 0; n < COUNT(FEATURES); n++) {
    if (strcmp(name, FEATURES[n].name)) continue;
    unsigned state = FEATURES[n].state;
    if (!has_bit(FEATURES[n].leaf, FEATURES[n].subleaf, FEATURES[n].word, FEATURES[n].bit)) return 0;
    return (saved & state) == state && (state != TILES || may_use_tiles());
  }
  return 0;
}

#else
/* Where Linux's auxiliary vector has each feature (AT_HWCAP is 16, AT_HWCAP2 26), and its sysctl on macOS. */
static const struct {
  const char *name;
  unsigned entry, bit;
  const char *sysctl;
} FEATURES[] = {
    {"dotprod", 16, 20, "hw.optional.arm.FEAT_DotProd"},
    {"i8mm", 26, 13, "hw.optional.arm.FEAT_I8MM"},
    {"bf16", 26, 14, "hw.optional.arm.FEAT_BF16"},
};

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool is_reported(size_t n) {
  int present = 0;
  size_t size = sizeof present;
  return !sysctlbyname(FEATURES[n].sysctl, &present, &size, NULL, 0) && present;
}
#else
#include <sys/auxv.h>

static bool is_reported(size_t n) { return getauxval(FEATURES[n].entry) >> FEATURES[n].bit & 1; }
#endif

bool tzrt_has_feature(const char *name) {
  for (size_t n = 0; n < COUNT(FEATURES); n++)
    if (!strcmp(name, FEATURES[n].name)) return is_reported(n);
  return !strcmp(name, "neon");
}
#endif
