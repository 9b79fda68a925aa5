// Runs the blocks of a kernel one after another, with a fibre for each thread, and checks every access to memory.
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <map>
#include <vector>

// Results of a launch, from cuda.h.
enum { SUCCESS = 0, ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };
enum State { READY, AT_WARP, AT_BLOCK, DONE };
const int MOST_THREADS = 1024, WARP = 32, STACK = 1 << 17, MOST_SHARED = 227 << 10;

// An asynchronous copy of 16 bytes, of which those after `size` become 0.
struct Copy {
  char *to;
  const char *from;
  unsigned size;
};

static struct Fibre {
  jmp_buf resume;
  bool started;
  State state;
  uint64_t offered;
  // The copies that have not landed: the committed groups, the oldest first, and those since.
  std::deque<std::vector<Copy>> groups;
  std::vector<Copy> copies;
} fibres[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK];
alignas(128) static char dynamic_shared[MOST_SHARED];
static size_t dynamic_bytes;
static const void *offers[MOST_THREADS];
static jmp_buf scheduler, launch_end;
static void (*kernel)(const char *);
static const char *parameters;
static uintptr_t shared_start, shared_end;
static std::map<uintptr_t, uintptr_t> allocations;

extern "C" {
unsigned emulated_thread, emulated_block;

void emulated_fault(int status) { _longjmp(launch_end, status); }

static void pause_fibre(State state) {
  fibres[emulated_thread].state = state;
  if (!_setjmp(fibres[emulated_thread].resume)) _longjmp(scheduler, 1);
}

void emulated_block_barrier() { pause_fibre(AT_BLOCK); }
void emulated_warp_barrier() { pause_fibre(AT_WARP); }

uint64_t emulated_shuffle(uint64_t value, int distance) {
  fibres[emulated_thread].offered = value;
  pause_fibre(AT_WARP);
  value = fibres[emulated_thread ^ distance].offered;
  pause_fibre(AT_WARP);
  return value;
}

// What each lane of the warp has offered. They must meet at a barrier before any of that goes away.
const void *const *emulated_gather(const void *own) {
  offers[emulated_thread] = own;
  pause_fibre(AT_WARP);
  return offers + emulated_thread / WARP * WARP;
}

char *emulated_dynamic_shared() { return dynamic_shared; }

// A copy may land at any time until its wait. So its destination is NaN from the start, and it lands at the very end.
void emulated_copy_later(void *to, const void *from, unsigned size) {
  memset(to, 0xff, 16);
  fibres[emulated_thread].copies.push_back({(char *)to, (const char *)from, size});
}

void emulated_commit() {
  Fibre &fibre = fibres[emulated_thread];
  fibre.groups.emplace_back().swap(fibre.copies);
}

void emulated_wait(int pending) {
  for (auto &groups = fibres[emulated_thread].groups; groups.size() > pending; groups.pop_front())
    for (Copy &copy : groups.front()) memset(copy.to, 0, 16), memcpy(copy.to, copy.from, copy.size);
}

static void fibre_main() {
  for (;;) kernel(parameters), pause_fibre(DONE);
}

__attribute__((noinline)) static void run_fibre(unsigned thread) {
  Fibre &fibre = fibres[emulated_thread = thread];
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK;
  makecontext(&context, fibre_main, 0);
  fibre.started = true;
  setcontext(&context);
}

// The state that all of some threads have reached. They must agree: a barrier that only some reach is a fault.
static State common_state(int first, int end) {
  for (int thread = first; thread < end; thread++)
    if (fibres[thread].state != fibres[first].state) emulated_fault(ILLEGAL_INSTRUCTION);
  return fibres[first].state;
}

// Each warp runs as far ahead as it may, and odd blocks run backwards, so that a missing barrier shows.
static void run_block(int threads) {
  int warps = (threads + WARP - 1) / WARP, backwards = emulated_block & 1;
  memset((void *)shared_start, 0xff, shared_end - shared_start), memset(dynamic_shared, 0xff, dynamic_bytes);
  for (int thread = 0; thread < threads; thread++) fibres[thread].groups.clear(), fibres[thread].copies.clear();
  do {
    for (int turn = 0; turn < warps; turn++) {
      int first = (backwards ? warps - 1 - turn : turn) * WARP, end = first + WARP < threads ? first + WARP : threads;
      do
        for (int lane = 0; lane < end - first; lane++) run_fibre(backwards ? end - 1 - lane : first + lane);
      while (common_state(first, end) == AT_WARP);
    }
  } while (common_state(0, threads) == AT_BLOCK);
}

int emulated_launch(void (*function)(const char *), const char *given, unsigned blocks, int threads, uintptr_t *shared, int bytes) {
  dynamic_bytes = bytes;
  kernel = function, parameters = given, shared_start = shared[0], shared_end = shared[1];
  if (int status = _setjmp(launch_end)) {
    for (Fibre &fibre : fibres) fibre.started = false;
    return status;
  }
  for (emulated_block = 0; emulated_block < blocks; emulated_block++) run_block(threads);
  return SUCCESS;
}

void emulated_allow(uintptr_t start, size_t size) { allocations[start] = start + size; }
void emulated_forbid(uintptr_t start) { allocations.erase(start); }

int emulated_is_device_memory(uintptr_t start, size_t size) {
  auto next = allocations.upper_bound(start);
  return next != allocations.begin() && start + size <= (--next)->second;
}

// The compiler's address sanitizer calls these before each access.
void emulated_check(uintptr_t address, size_t size, size_t alignment) {
  if (address - (uintptr_t)stacks < sizeof stacks) return;
  if (address % alignment) emulated_fault(MISALIGNED_ADDRESS);
  bool shared = address >= shared_start && address + size <= shared_end;
  shared |= address >= (uintptr_t)dynamic_shared && address + size <= (uintptr_t)dynamic_shared + dynamic_bytes;
  if (!shared && !emulated_is_device_memory(address, size)) emulated_fault(ILLEGAL_ADDRESS);
}
#define CHECKS(size)                                                             \
  void __asan_load##size##_noabort(uintptr_t address) { emulated_check(address, size, size); } \
  void __asan_store##size##_noabort(uintptr_t address) { emulated_check(address, size, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { emulated_check(address, size, 1); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { emulated_check(address, size, 1); }
void __asan_handle_no_return() {}
}
