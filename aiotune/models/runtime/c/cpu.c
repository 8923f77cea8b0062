/* This CPU's instruction sets, and its floating-point mode.
 *
 * Features have LLVM's names. Only those that a compiler may use for arithmetic are listed, since
 * virtual machines often hide the others.
 */
#include "internal.h"

#if defined(__x86_64__) || defined(__i386__)
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum { EAX, EBX, ECX, EDX };
/* The bits of XCR0 that show that the system saves these registers. */
enum { YMM = 0x6, ZMM = 0xe6, TILES = 0x60000, APX = 0x80000 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
#define EXTENDED 0x80000001
#define OSXSAVE_BIT 27
#define AVX10_LEAF 0x24

static const struct {
    char name[16];
    unsigned leaf, subleaf, word, bit, state;
} features[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"fma", 1, 0, ECX, 12, YMM},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"bmi", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, 0},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},
    {"amx-int8", 7, 0, EDX, 25, TILES},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avxifma", 7, 1, EAX, 23, YMM},
    {"avxvnniint8", 7, 1, EDX, 4, YMM},
    {"avxvnniint16", 7, 1, EDX, 10, YMM},
    {"avx10.1", 7, 1, EDX, 19, ZMM},
    {"avx10.2", 7, 1, EDX, 19, ZMM},
    {"egpr", 7, 1, EDX, 21, APX},
    {"ndd", 7, 1, EDX, 21, APX},
    {"nf", 7, 1, EDX, 21, APX},
    {"ccmp", 7, 1, EDX, 21, APX},
    {"ppx", 7, 1, EDX, 21, APX},
    {"push2pop2", 7, 1, EDX, 21, APX},
    {"zu", 7, 1, EDX, 21, APX},
    {"lzcnt", EXTENDED, 0, ECX, 5, 0},
    {"sse4a", EXTENDED, 0, ECX, 6, 0},
    {"xop", EXTENDED, 0, ECX, 11, YMM},
    {"fma4", EXTENDED, 0, ECX, 16, YMM},
    {"tbm", EXTENDED, 0, ECX, 21, 0},
};

/* <cpuid.h> clashes with some versions of <windows.h>. */
static unsigned cpuid_unchecked(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned words[4];
    __asm__("cpuid"
            : "=a"(words[EAX]), "=b"(words[EBX]), "=c"(words[ECX]), "=d"(words[EDX])
            : "a"(leaf), "c"(subleaf));
    return words[word];
}

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned last_leaf = cpuid_unchecked(leaf & 0x80000000, 0, EAX);
    return leaf <= last_leaf ? cpuid_unchecked(leaf, subleaf, word) : 0;
}

/* The kernels that use AMX make Linux's system call for it, so they run nowhere else. */
static bool may_use_tiles(void) {
#ifdef __linux__
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

static bool has_feature(size_t i) {
    unsigned saved = 0, high;
    if (strcmp(features[i].name, "avx10.2") == 0 && (cpuid(AVX10_LEAF, 0, EBX) & 0xff) < 2)
        return false;
    if (features[i].state == TILES && !may_use_tiles()) return false;
    if (features[i].state && cpuid(1, 0, ECX) >> OSXSAVE_BIT & 1)
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved & features[i].state) == features[i].state &&
           cpuid(features[i].leaf, features[i].subleaf, features[i].word) >> features[i].bit & 1;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static const struct {
    char name[16];
    unsigned word, bit;
} features[] = {
    {"sha3", AT_HWCAP, 17},    {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},
    {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},      {"fp16fml", AT_HWCAP, 23},
    {"sve2", AT_HWCAP2, 1},    {"i8mm", AT_HWCAP2, 13},
};

static bool has_feature(size_t i) { return getauxval(features[i].word) >> features[i].bit & 1; }

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static const struct {
    char name[16], key[32];
} features[] = {
    {"sha3", "hw.optional.arm.FEAT_SHA3"},   {"fullfp16", "hw.optional.arm.FEAT_FP16"},
    {"rdm", "hw.optional.arm.FEAT_RDM"},     {"dotprod", "hw.optional.arm.FEAT_DotProd"},
    {"fp16fml", "hw.optional.arm.FEAT_FHM"}, {"i8mm", "hw.optional.arm.FEAT_I8MM"},
};

/* macOS 11 lacks these keys, and then nothing is refused. */
static bool has_feature(size_t i) {
    int is_present = 1;
    size_t bytes = sizeof is_present;
    return sysctlbyname(features[i].key, &is_present, &bytes, NULL, 0) != 0 || is_present;
}

#else
#define AIO_UNKNOWN_FEATURES
#endif

bool aio_cpu_lacks(const char *feature) {
#ifndef AIO_UNKNOWN_FEATURES
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (strcmp(features[i].name, feature) == 0) return !has_feature(i);
#endif
    (void)feature;
    return false;
}

#ifdef __x86_64__
#define DEFAULT_MXCSR 0x1f80

void aio_restore_float_mode(aio_float_mode mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

aio_float_mode aio_reset_float_mode(void) {
    aio_float_mode mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    aio_restore_float_mode(DEFAULT_MXCSR);
    return mode;
}
#else
void aio_restore_float_mode(aio_float_mode mode) { fesetenv(&mode); }

aio_float_mode aio_reset_float_mode(void) {
    aio_float_mode mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    return mode;
}
#endif
