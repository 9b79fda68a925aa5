// Runs a kernel's tasks on several threads: on the process's OpenMP team if it was given one, else on its own pool.
// TVM's pool is not used, because it pins threads, spins for 300 ms after a call and hangs in a forked child.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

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

static pthread_key_t arena_key;

// This thread's scratch memory. Its first cache line holds its size.
static void *arena(size_t bytes) {
  size_t *block = pthread_getspecific(arena_key);
  if (!block || *block < bytes) {
    void *larger;
    if (posix_memalign(&larger, CACHE_LINE, CACHE_LINE + bytes)) return NULL;
    free(block);
    block = larger;
    *block = bytes;
    pthread_setspecific(arena_key, block);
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
  pthread_mutex_t lock;
  pthread_cond_t wake;
  Job *job;
  int helpers, free_seats;
  atomic_uint generation;
  atomic_int working;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *helper(void *first_generation) {
  for (unsigned seen = (uintptr_t)first_generation;;) {
    // A short spin catches the next launch of the same call without a trip through the scheduler.
    for (int64_t limit = now() + SPIN_NANOSECONDS; pool.generation == seen && now() < limit;) relax();
    pthread_mutex_lock(&pool.lock);
    while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    seen = pool.generation;
    Job *job = pool.free_seats > 0 ? pool.job : NULL;
    if (job) pool.free_seats--, pool.working++;
    pthread_mutex_unlock(&pool.lock);
    if (job) work(job), pool.working--;
  }
  return NULL;
}

static void start_helpers(int count) {
  sigset_t all, callers;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  for (pthread_t thread; pool.helpers < count; pool.helpers++) {
    if (pthread_create(&thread, NULL, helper, (void *)(uintptr_t)pool.generation)) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &callers, NULL);
}

// The pool serves one job at a time. A second caller does its work alone.
static void work_with_pool(Job *job) {
  pthread_mutex_lock(&pool.lock);
  int taken = pool.job != NULL;
  if (!taken) {
    if (pool.helpers < job->threads - 1) start_helpers(job->threads - 1);
    pool.job = job;
    pool.free_seats = job->threads - 1;
    pool.generation++;
  }
  pthread_mutex_unlock(&pool.lock);
  if (!taken) pthread_cond_broadcast(&pool.wake);
  work(job);
  if (taken) return;
  pthread_mutex_lock(&pool.lock);
  pool.free_seats = 0;
  pthread_mutex_unlock(&pool.lock);
  while (pool.working) sched_yield();
  pthread_mutex_lock(&pool.lock);
  pool.job = NULL;
  pthread_mutex_unlock(&pool.lock);
}

static _Atomic(OpenMPParallel) openmp;

// A child inherits no threads, and GNU OpenMP would wait for them for ever.
static void after_fork(void) {
  openmp = NULL;
  pool = (struct Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void initialise(void) {
  pthread_key_create(&arena_key, free);
  pthread_atfork(NULL, NULL, after_fork);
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
