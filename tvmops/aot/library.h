// What the generated functions of a bundle's C library share. `levels` and `names` are defined before this.
#include <math.h>
#include <stdatomic.h>
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

enum { MOST_THREADS = 1024 };

Launch tvmops_launch;

typedef struct {
  int32_t (*run)(const void *frame);
  int64_t (*workspace_size)(const void *frame);
} Code;

// The slots that every frame begins with.
typedef struct {
  Launch *launcher;
  int64_t threads;
  void *workspace;
} Header;

#if defined(__x86_64__)
#include <cpuid.h>

static int has_bits(unsigned word, unsigned bits) { return (word & bits) == bits; }

// The level of the x86-64 psABI, from 1 to 4, or 5 with AVX512-BF16. The system must also save the registers of that level.
static int cpu_level(void) {
  unsigned a, b, d, basic = 0, extended = 0, later = 0, unused, saved = 0;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  __get_cpuid_count(7, 0, &a, &later, &unused, &d);
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_bits(basic, bit_SSE3 | bit_SSSE3 | bit_CMPXCHG16B | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT) ||
      !has_bits(extended, bit_LAHF_LM))
    return 1;
  if (!has_bits(basic, bit_FMA | bit_MOVBE | bit_XSAVE | bit_AVX | bit_F16C) || !has_bits(extended, 1 << 5 /* LZCNT */) ||
      !has_bits(later, bit_BMI | bit_AVX2 | bit_BMI2) || !has_bits(saved, 0x06))
    return 2;
  unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
  if (!has_bits(later, avx512) || !has_bits(saved, 0xe6)) return 3;
  __get_cpuid_count(7, 1, &a, &b, &unused, &d);
  return has_bits(a, 1 << 5 /* AVX512-BF16 */) ? 5 : 4;
}
#elif defined(__linux__)
#include <sys/auxv.h>

// 2 with Arm's instructions for bfloat16.
static int cpu_level(void) { return getauxval(AT_HWCAP2) & (1 << 14) /* HWCAP2_BF16 */ ? 2 : 1; }
#else
#include <sys/sysctl.h>

static int cpu_level(void) {
  int has_bfloat16 = 0;
  size_t size = sizeof has_bfloat16;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bfloat16, &size, NULL, 0);
  return has_bfloat16 ? 2 : 1;
}
#endif

// The position in `levels` of the best architecture that this CPU runs, or -1.
static int best_architecture(void) {
  static atomic_int known = -2;
  if (known == -2) {
    int level = cpu_level(), best = -1;
    for (int i = 0; i < (int)(sizeof levels / sizeof *levels); i++)
      if (levels[i] <= level && (best < 0 || levels[i] > levels[best])) best = i;
    known = best;
  }
  return known;
}

const char *tvmops_version(void) { return TVMOPS_VERSION; }

const char *tvmops_architecture(void) { return best_architecture() < 0 ? NULL : names[best_architecture()]; }

static atomic_int thread_count;

static long usable_cpus(void) {
#ifdef _WIN32
  // The mask is 0 for a process that spans several groups of 64 CPUs.
  DWORD_PTR allowed = 0, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return allowed ? __builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
#else
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

static int default_threads(void) {
  const char *chosen = getenv("TVMOPS_NUM_THREADS");
  long count = chosen ? strtol(chosen, NULL, 10) : 0;
  return (int)least(greatest(count < 1 ? usable_cpus() : count, 1), MOST_THREADS);
}

int32_t tvmops_set_num_threads(int32_t count) {
  if (count < 0 || count > MOST_THREADS) return TVMOPS_BAD_ARGUMENT;
  thread_count = count ? count : default_threads();
  return TVMOPS_OK;
}

static Header header(void *workspace) {
  if (!thread_count) {
    int unset = 0;
    atomic_compare_exchange_strong(&thread_count, &unset, default_threads());
  }
  return (Header){tvmops_launch, thread_count, workspace};
}

// The product of some sizes, or -1 if one is negative or the product is too large.
static int64_t product_of(int count, const int64_t *sizes) {
  int64_t product = 1, bound = 1;
  for (int i = 0; i < count; i++) {
    if (sizes[i] < 0 || __builtin_mul_overflow(bound, greatest(sizes[i], 1), &bound) || bound >> 56) return -1;
    product *= sizes[i];
  }
  return product;
}
#define PRODUCT(...) product_of(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

// Whether an operand can be broadcast to `size` positions. One of none becomes a constant, which is never read.
static int fits(tvmops_operand *operand, int64_t size, int is_integer) {
  if (size == 0) *operand = tvmops_constant(0);
  if (operand->type == TVMOPS_CONSTANT) return *operand = tvmops_constant(operand->constant), 1;
  int64_t period = PRODUCT(operand->outer, operand->outer_repeat, operand->inner, operand->inner_repeat);
  int first = is_integer ? TVMOPS_INT8 : TVMOPS_FLOAT32, last = is_integer ? TVMOPS_UINT64 : TVMOPS_BOOL;
  return operand->address && operand->type >= first && operand->type <= last && period > 0 && size % period == 0;
}

const char *tvmops_status_text(int32_t status) {
  switch (status) {
    case TVMOPS_OK:
      return "success";
    case TVMOPS_BAD_LABEL:
      return "a class label is out of range";
    case TVMOPS_OUT_OF_MEMORY:
      return "scratch memory could not be allocated";
    case TVMOPS_BAD_ARGUMENT:
      return "a size is negative, an input is NULL, an operand does not broadcast, or no kernel takes these scalars";
    case TVMOPS_NOT_BUILT:
      return "the bundle was built without the kernel for these arguments";
    case TVMOPS_WRONG_CPU:
      return "the bundle holds no code that this CPU can run";
    default:
      return "not a status of tvmops";
  }
}
