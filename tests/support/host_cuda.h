// Enough of CUDA to run Treadle's kernels as host C++. See host_cuda.py.
//
// The threads of a block take turns. Each runs until it ends, or waits at a barrier or a shuffle.
// A warp's call is a shuffle of each operand, and its last lane keeps the whole fragments.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() ::host::wait_at(::host::BARRIER, __LINE__)
#define __syncwarp() ::host::shuffle(0xffffffffu, 0, 0, __LINE__)
#define __shfl_sync(mask, value, lane) ::host::shuffle(mask, value, lane, __LINE__)

#define VECTOR(name, type, count) struct __align__(sizeof(type) * count) name { type lanes[count]; };
VECTOR(float2, float, 2) VECTOR(float4, float, 4) VECTOR(double2, double, 2)
VECTOR(int2, int, 2) VECTOR(int4, int, 4) VECTOR(uint2, unsigned, 2) VECTOR(uint4, unsigned, 4)

#define EXTREMES(type)                                       \
  inline type min(type a, type b) { return a < b ? a : b; } \
  inline type max(type a, type b) { return a > b ? a : b; }
EXTREMES(int) EXTREMES(unsigned) EXTREMES(long long) EXTREMES(unsigned long long)

#define BITS(name, to, from) inline to name(from x) { to y; memcpy(&y, &x, sizeof y); return y; }
BITS(__float_as_uint, unsigned, float) BITS(__uint_as_float, float, unsigned)
BITS(__double_as_longlong, long long, double) BITS(__longlong_as_double, double, long long)
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }

// A 16-bit float, with no operators, so that arithmetic which skips a rounding does not compile.
template <int FRACTION> struct Half {
  enum { ONE = 1 << FRACTION, INF = 0x8000 - ONE, LEAST = 2 - (1 << (14 - FRACTION)) };
  unsigned short bits;

  double value() const {
    const int magnitude = bits & 0x7fff, binade = max(magnitude / ONE - 1, 0);
    const double finite = ldexp(magnitude - binade * ONE, LEAST + binade - FRACTION);
    return copysign(magnitude < INF ? finite : magnitude == INF ? INFINITY : NAN, 0x7fff - bits);
  }
  static Half nearest(double x) {
    int magnitude = isnan(x) ? 0x7fff : INF;
    if (isfinite(x)) {
      const int exponent = max(x == 0 ? (int)LEAST : ilogb(x), (int)LEAST);
      const int steps = (int)rint(ldexp(fabs(x), FRACTION - exponent));
      magnitude = min((exponent - LEAST) * ONE + steps, (int)INF);
    }
    return {(unsigned short)(magnitude | (signbit(x) ? 0x8000 : 0))};
  }
};

#define HALF(type, word, fraction)                                                       \
  typedef Half<fraction> type;                                                           \
  BITS(__##word##_as_ushort, unsigned short, type) BITS(__ushort_as_##word, type, unsigned short) \
  inline float __##word##2float(type x) { return (float)x.value(); }                     \
  inline type __float2##word(float x) { return type::nearest(x); }                       \
  inline type __double2##word(double x) { return type::nearest(x); }                     \
  inline type __hadd_rn(type a, type b) { return type::nearest(a.value() + b.value()); } \
  inline type __hsub_rn(type a, type b) { return type::nearest(a.value() - b.value()); } \
  inline type __hmul_rn(type a, type b) { return type::nearest(a.value() * b.value()); }
HALF(__half, half, 10)
HALF(__nv_bfloat16, bfloat16, 7)

// Threads take turns, so every update is atomic.
#define ATOMIC_ADD(type, sum) \
  inline type atomicAdd(type* at, type b) { const type a = *at; *at = sum; return a; }
ATOMIC_ADD(int, (unsigned)a + b) ATOMIC_ADD(unsigned, a + b) ATOMIC_ADD(unsigned long long, a + b)
ATOMIC_ADD(float, a + b) ATOMIC_ADD(double, a + b)
ATOMIC_ADD(__half, __hadd_rn(a, b)) ATOMIC_ADD(__nv_bfloat16, __hadd_rn(a, b))
template <class T> T atomicMin(T* at, T b) { const T a = *at; *at = b < a ? b : a; return a; }
template <class T> T atomicMax(T* at, T b) { const T a = *at; *at = b > a ? b : a; return a; }
template <class T> T atomicCAS(T* at, T old, T b) {
  T a;
  __builtin_memcpy(&a, at, sizeof a);
  if (a == old) __builtin_memcpy(at, &b, sizeof b);
  return a;
}

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum State { READY, BARRIER, SHUFFLE, ENDED };
enum { STACK_BYTES = 2 << 20, WARP = 32 };

struct Thread {
  ucontext_t context;
  State state;
  int line, lane;
  unsigned mask;
  unsigned long long sent, received;
};

struct Argument {
  long long size;
  void* data;
  template <class T> operator T*() const { return (T*)data; }
  template <class T> operator T() const { return *(T*)data; }
};

static Thread *threads, *running;
static int thread_count;
static ucontext_t scheduler;
static Argument* arguments;
static unsigned char* dynamic_shared;
static void (*kernel)(Argument*);

inline void require(bool holds, const char* complaint) {
  if (holds) return;
  fprintf(stderr, "%s, in block (%u, %u, %u)\n", complaint, blockIdx.x, blockIdx.y, blockIdx.z);
  _Exit(1);
}

inline void wait_at(State state, int line) {
  running->state = state;
  running->line = line;
  swapcontext(&running->context, &scheduler);
}

template <class T> T shuffle(unsigned mask, T value, int lane, int line) {
  running->mask = mask;
  running->lane = lane;
  memcpy(&running->sent, &value, sizeof value);
  wait_at(SHUFFLE, line);
  memcpy(&value, &running->received, sizeof value);
  return value;
}

inline bool all_at(State state, Thread* first, int count) {
  for (int at = 0; at < count; ++at) {
    if (first[at].state != state || first[at].line != first->line) return false;
  }
  return true;
}

// Lets the threads go on whose wait is over, and tells whether there were any.
inline bool release() {
  bool shuffled = false;
  for (int start = 0; start < thread_count; start += WARP) {
    Thread* warp = threads + start;
    const int lanes = min(thread_count - start, (int)WARP);
    if (!all_at(SHUFFLE, warp, lanes)) continue;
    for (Thread* each = warp; each < warp + lanes; ++each) {
      require(each->mask == (1ULL << lanes) - 1, "a shuffle's mask is not the lanes of its warp");
      require(each->lane >= 0 && each->lane < lanes, "a shuffle reads a lane that does not exist");
      each->received = warp[each->lane].sent;
      each->state = READY;
    }
    shuffled = true;
  }
  if (shuffled || all_at(ENDED, threads, thread_count)) return shuffled;
  require(all_at(BARRIER, threads, thread_count), "only some threads reach a barrier or a shuffle");
  for (int at = 0; at < thread_count; ++at) threads[at].state = READY;
  return true;
}

inline void run_thread() {
  kernel(arguments);
  running->state = ENDED;
  running->line = 0;
}

inline void run_block(char* stacks) {
  for (int at = 0; at < thread_count; ++at) {
    ucontext_t* context = &threads[at].context;
    getcontext(context);
    context->uc_stack = {stacks + (size_t)at * STACK_BYTES, 0, STACK_BYTES};
    context->uc_link = &scheduler;
    makecontext(context, run_thread, 0);
    // Or else AddressSanitizer would forget the bounds of private arrays at every switch.
    context->uc_stack = {};
    threads[at].state = READY;
  }
  do {
    for (int at = 0; at < thread_count; ++at) {
      running = threads + at;
      threadIdx = {at % blockDim.x, at / blockDim.x % blockDim.y, at / blockDim.x / blockDim.y};
      if (running->state == READY) swapcontext(&scheduler, &running->context);
    }
  } while (release());
}

inline void take(void* into, size_t size) {
  require(fread(into, 1, size, stdin) == size, "the input is cut short");
}

inline long long number() {
  long long value;
  take(&value, sizeof value);
  return value;
}

// Exactly this many bytes, and aligned to 16 only.
inline void* allocate(size_t size) {
  void* data = malloc(size);
  require(data != nullptr && (size_t)data % 16 == 0, "cannot allocate");
  return data;
}

// Reads one launch, and writes back its arguments.
inline int serve(void (*const kernels[])(Argument*)) {
  kernel = kernels[number()];
  gridDim = {(unsigned)number(), (unsigned)number(), (unsigned)number()};
  blockDim = {(unsigned)number(), (unsigned)number(), (unsigned)number()};
  require(posix_memalign((void**)&dynamic_shared, 32, number()) == 0, "cannot allocate");
  const long long count = number();
  arguments = (Argument*)allocate(count * sizeof(Argument));
  for (Argument* each = arguments; each < arguments + count; ++each) {
    each->size = number();
    each->data = allocate(each->size);
    take(each->data, each->size);
  }
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  threads = (Thread*)calloc(thread_count, sizeof(Thread));
  void* stacks = mmap(nullptr, (size_t)thread_count * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(stacks != MAP_FAILED, "cannot map the stacks");
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block((char*)stacks);
  for (Argument* each = arguments; each < arguments + count; ++each)
    fwrite(each->data, 1, each->size, stdout);
  return 0;
}

}  // namespace host

namespace nvcuda::wmma {

struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  typedef T Element;
  enum { ROWS = __is_same(Use, matrix_b) ? K : M, COLUMNS = __is_same(Use, matrix_a) ? K : N };
  static constexpr layout_t LAYOUT = __is_same(Layout, col_major) ? mem_col_major : mem_row_major;
  T x[ROWS][COLUMNS];
};

template <class T> double number(T x) { return x; }
template <int F> double number(Half<F> x) { return x.value(); }
template <class T> void assign(T& to, double x) { to = (T)x; }
template <int F> void assign(Half<F>& to, double x) { to = Half<F>::nearest(x); }

template <class T> void require_uniform(T value) {
  const T first = host::shuffle(0xffffffffu, value, 0, __LINE__);
  host::require(memcmp(&first, &value, sizeof value) == 0, "the lanes of a wmma call disagree");
}

// Calls `visit` with each element of a fragment, and its place in memory.
template <class F, class T, class Visit>
void pair_up(F& f, T* tile, unsigned stride, layout_t layout, Visit visit) {
  require_uniform(tile);
  require_uniform(stride);
  const bool by_rows = layout == mem_row_major;
  host::require((size_t)tile % 32 == 0 && stride * sizeof(T) % 16 == 0, "a tile is misaligned");
  host::require(stride >= (by_rows ? F::COLUMNS : F::ROWS), "the rows of a tile overlap");
  for (size_t i = 0; i < F::ROWS; ++i)
    for (size_t j = 0; j < F::COLUMNS; ++j)
      visit(f.x[i][j], tile[by_rows ? i * stride + j : j * stride + i]);
}

template <class F> void fill_fragment(F& f, typename F::Element value) {
  require_uniform(value);
  for (auto& row : f.x)
    for (auto& element : row) element = value;
}

template <class F> void load_matrix_sync(
    F& f, const typename F::Element* tile, unsigned stride, layout_t layout = F::LAYOUT) {
  pair_up(f, tile, stride, layout, [](auto& held, auto& stored) { held = stored; });
}

template <class F>
void store_matrix_sync(typename F::Element* tile, const F& f, unsigned stride, layout_t layout) {
  // Only the last lane stores, so that a lane which reads without waiting sees stale data.
  const bool is_last = (host::running - host::threads) % host::WARP == host::WARP - 1;
  pair_up(f, tile, stride, layout, [=](auto& held, auto& stored) { if (is_last) stored = held; });
}

template <class D, class A, class B> void mma_sync(D& d, const A& a, const B& b, const D& c) {
  require_uniform(0);
  // Only the last lane's totals are ever stored.
  if ((host::running - host::threads) % host::WARP != host::WARP - 1) return;
  for (int i = 0; i < D::ROWS; ++i)
    for (int j = 0; j < D::COLUMNS; ++j) {
      double total = number(c.x[i][j]);
      for (int k = 0; k < A::COLUMNS; ++k) total += number(a.x[i][k]) * number(b.x[k][j]);
      assign(d.x[i][j], total);
    }
}

}  // namespace nvcuda::wmma
