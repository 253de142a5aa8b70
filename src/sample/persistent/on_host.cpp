// Runs kernel.cu on the CPU, for tests. Each thread is a coroutine that yields at a barrier.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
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

#include "kernel.cu"

static const Job* current;

static void thread_main() {
  sample(*current);
  ++finished;
}

// A missing barrier shows in one order of the threads or in the other. Returns false if they part at a barrier.
extern "C" bool launch(const Job* job, int blocks, int threads, bool backwards) {
  constexpr size_t STACK = 1 << 15;
  std::vector<char> stacks(threads * STACK);
  current = job, blockDim.x = threads;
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
