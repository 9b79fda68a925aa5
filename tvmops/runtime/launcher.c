// Runs a kernel's tasks on several threads: on the process's OpenMP team if it was given one, else on its own pool.
// TVM's pool is not used, because it pins threads, spins for 300 ms after a call and hangs in a forked child.
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

enum { OUT_OF_MEMORY = -1, CACHE_LINE = 64, SPIN_NANOSECONDS = 100000 };

typedef int32_t (*Kernel)(int64_t *frame, int64_t task, void *scratch);
typedef void (*OpenMPParallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

// Each thread starts on its own run of tasks, which keeps its memory accesses sequential, then helps the others.
typedef struct {
  _Alignas(CACHE_LINE) atomic_llong next;
  int64_t end;
} Share;

typedef struct {
  Kernel kernel;
  int64_t *frame;
  size_t scratch_bytes;
  int flush_subnormals;
  int threads;
  Share *shares;
  atomic_int arrivals;
  atomic_int status;
} Job;

// The floating-point mode is set for every job, so that results depend on neither the caller's mode nor the thread.
#if defined(__x86_64__)
static uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }
static uint64_t float_mode(int flush_subnormals) { return flush_subnormals ? 0x9f80 : 0x1f80; }
static void relax(void) { __builtin_ia32_pause(); }
static void finish_streaming_stores(void) { __builtin_ia32_sfence(); }
#else
static uint64_t get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
// Arm cores handle subnormal numbers at full speed.
static uint64_t float_mode(int flush_subnormals) { return (void)flush_subnormals, 0; }
static void relax(void) { __asm__ volatile("yield"); }
static void finish_streaming_stores(void) { atomic_thread_fence(memory_order_release); }
#endif

static void serve(unsigned seen);
static void after_fork(void);

// What the pool needs of the system: a lock, a condition, threads, a clock, and a block of memory for each thread.
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;
#define IDLE_POOL {.lock = SRWLOCK_INIT, .wake = CONDITION_VARIABLE_INIT}
static void lock(Lock *held) { AcquireSRWLockExclusive(held); }
static void unlock(Lock *held) { ReleaseSRWLockExclusive(held); }
static void wait_for(Condition *condition, Lock *held) { SleepConditionVariableSRW(condition, held, INFINITE, 0); }
static void wake_all(Condition *condition) { WakeAllConditionVariable(condition); }
static void give_way(void) { SwitchToThread(); }

static int64_t now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)(ticks.QuadPart * (1e9 / rate.QuadPart));
}

static DWORD WINAPI helper(void *generation) { return serve((uintptr_t)generation), 0; }

static int start_helper(unsigned generation) {
  HANDLE thread = CreateThread(NULL, 0, helper, (void *)(uintptr_t)generation, 0, NULL);
  return thread && CloseHandle(thread);
}

static DWORD block_key;
static void WINAPI free_block(void *block) { _aligned_free(block); }
static void *new_block(size_t bytes) { return _aligned_malloc(bytes, CACHE_LINE); }
static void set_block(void *block) { FlsSetValue(block_key, block); }

// The library has no C runtime to call a constructor. It is pinned, because its threads outlive a call.
static BOOL WINAPI initialise(INIT_ONCE *once, void *unused, void **context) {
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, (void *)once, &self);
  block_key = FlsAlloc(free_block);
  return TRUE;
}

static void *own_block(void) {
  static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
  InitOnceExecuteOnce(&once, initialise, NULL, NULL);
  return FlsGetValue(block_key);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
#define IDLE_POOL {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER}
static void lock(Lock *held) { pthread_mutex_lock(held); }
static void unlock(Lock *held) { pthread_mutex_unlock(held); }
static void wait_for(Condition *condition, Lock *held) { pthread_cond_wait(condition, held); }
static void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }
static void give_way(void) { sched_yield(); }

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *helper(void *generation) { return serve((uintptr_t)generation), NULL; }

// A helper takes no signals.
static int start_helper(unsigned generation) {
  sigset_t all, callers;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  int failure = pthread_create(&thread, NULL, helper, (void *)(uintptr_t)generation);
  pthread_sigmask(SIG_SETMASK, &callers, NULL);
  return !failure && !pthread_detach(thread);
}

static pthread_key_t block_key;
static void free_block(void *block) { free(block); }
static void *own_block(void) { return pthread_getspecific(block_key); }
static void set_block(void *block) { pthread_setspecific(block_key, block); }

static void *new_block(size_t bytes) {
  void *block;
  return posix_memalign(&block, CACHE_LINE, bytes) ? NULL : block;
}

__attribute__((constructor)) static void initialise(void) {
  pthread_key_create(&block_key, free);
  pthread_atfork(NULL, NULL, after_fork);
}
#endif

// This thread's scratch memory. Its first cache line holds its size.
static void *arena(size_t bytes) {
  size_t *block = own_block();
  if (!block || *block < bytes) {
    void *larger = new_block(CACHE_LINE + bytes);
    if (!larger) return NULL;
    free_block(block);
    block = larger;
    *block = bytes;
    set_block(block);
  }
  return (char *)block + CACHE_LINE;
}

static void work(void *data) {
  Job *job = data;
  void *scratch = arena(job->scratch_bytes);
  if (!scratch) {
    job->status = OUT_OF_MEMORY;
    return;
  }
  uint64_t callers_mode = get_float_mode();
  set_float_mode(float_mode(job->flush_subnormals));
  int seat = job->arrivals++;
  for (int i = 0; i < job->threads; i++) {
    Share *share = &job->shares[(seat + i) % job->threads];
    for (int64_t task; share->next < share->end && (task = share->next++) < share->end;)
      job->kernel(job->frame, task, scratch);
  }
  finish_streaming_stores();
  set_float_mode(callers_mode);
}

static struct Pool {
  Lock lock;
  Condition wake;
  Job *job;
  int helpers, free_seats;
  atomic_uint generation;
  atomic_int working;
} pool = IDLE_POOL;

// The life of a helper, which has `seen` the jobs up to that generation.
static void serve(unsigned seen) {
  for (;;) {
    // A short spin catches the next launch of the same call without a trip through the scheduler.
    for (int64_t limit = now() + SPIN_NANOSECONDS; pool.generation == seen && now() < limit;) relax();
    lock(&pool.lock);
    while (pool.generation == seen) wait_for(&pool.wake, &pool.lock);
    seen = pool.generation;
    Job *job = pool.free_seats > 0 ? pool.job : NULL;
    if (job) pool.free_seats--, pool.working++;
    unlock(&pool.lock);
    if (job) work(job), pool.working--;
  }
}

// The pool serves one job at a time. A second caller does its work alone.
static void work_with_pool(Job *job) {
  lock(&pool.lock);
  int taken = pool.job != NULL;
  if (!taken) {
    while (pool.helpers < job->threads - 1 && start_helper(pool.generation)) pool.helpers++;
    pool.job = job;
    pool.free_seats = job->threads - 1;
    pool.generation++;
  }
  unlock(&pool.lock);
  if (!taken) wake_all(&pool.wake);
  work(job);
  if (taken) return;
  lock(&pool.lock);
  pool.free_seats = 0;
  unlock(&pool.lock);
  while (pool.working) give_way();
  lock(&pool.lock);
  pool.job = NULL;
  unlock(&pool.lock);
}

static _Atomic(OpenMPParallel) openmp;

// A child inherits no threads, and GNU OpenMP would wait for them for ever.
static void after_fork(void) {
  openmp = NULL;
  pool = (struct Pool)IDLE_POOL;
}

void tvmops_use_openmp(OpenMPParallel parallel) { openmp = parallel; }

int32_t tvmops_launch(Kernel kernel, int64_t *frame, int64_t tasks, int64_t threads, int64_t scratch_bytes,
                      int32_t flush_subnormals) {
  int count = (int)(tasks < threads ? tasks : threads);
  if (count < 1) return 0;
  Share shares[count];
  for (int i = 0; i < count; i++) {
    atomic_init(&shares[i].next, tasks * i / count);
    shares[i].end = tasks * (i + 1) / count;
  }
  Job job = {kernel, frame, (size_t)scratch_bytes, flush_subnormals, count, shares, 0, 0};
  OpenMPParallel parallel = openmp;
  if (count == 1)
    work(&job);
  else if (parallel)
    parallel(work, &job, (unsigned)threads, 0);  // The whole team: asking for fewer makes OpenMP end the rest.
  else
    work_with_pool(&job);
  return job.status;
}
