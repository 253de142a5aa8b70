// Runs kernel.cu on the CPU, for tests. Each thread is a coroutine that yields at a barrier.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace {
struct Index {
  int x;
} threadIdx, blockIdx, blockDim;
ucontext_t scheduler;
std::vector<ucontext_t> contexts;
int finished;
}  // namespace

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
#define __syncthreads() swapcontext(&contexts[threadIdx.x], &scheduler)

// Right only where every thread of the block calls it.
static float __shfl_xor_sync(unsigned, float value, int apart) {
  static float values[1024];
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ apart];
  __syncthreads();
  return value;
}

static float __uint_as_float(unsigned bits) { return *(float*)&bits; }
static unsigned __float_as_uint(float value) { return *(unsigned*)&value; }

#include "kernel.cu"

static const Job* current;

static void thread_main() {
  entry(*current);
  ++finished;
}

// Returns false if the threads part at a barrier.
extern "C" bool launch(const Job* job, int blocks, int threads, bool backwards) {
  constexpr size_t STACK = 1 << 15;
  std::vector<char> stacks(threads * STACK);
  current = job;
  blockDim.x = threads;
  contexts.resize(threads);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (int thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack.ss_sp = &stacks[thread * STACK];
      contexts[thread].uc_stack.ss_size = STACK;
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], thread_main, 0);
    }
    for (finished = 0; finished == 0;) {
      for (int turn = 0; turn < threads; ++turn) {
        threadIdx.x = backwards ? threads - 1 - turn : turn;
        swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
    }
    if (finished != threads) return false;
  }
  return true;
}
