// What follows a layer's convolutions, in one pass over memory: their sum with the bias, then an activation or the
// softmax loss. mod.rs fills `Job` and documents it. bf16 is converted by hand, so that no header is needed.

constexpr int WARP = 32;

enum Task { ACTIVATE, ACTIVATION_BACKWARD, NATS, NATS_BACKWARD };
enum Activation { IDENTITY, RELU, GATE };

struct Job {
  const void* parts[4];
  const float* bias;
  const long long* targets;
  const void* grad_output;
  void *output, *saved, *gradient;
  int task, activation, is_bf16, vector;
  int part_count, rows, width, groups, pixels_an_image, bias_stride;
};

typedef unsigned short Bf16;

__device__ inline float widened(float x) { return x; }
__device__ inline float widened(Bf16 x) { return __uint_as_float((unsigned)x << 16); }
__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, Bf16& to) {
  const unsigned bits = __float_as_uint(x);
  to = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and ties to even
}

// V neighbouring values, which move in one access.
template <typename T, int V>
struct alignas(sizeof(T) * V) Stored {
  T values[V];
};

template <int V>
struct Floats {
  float values[V];
  __device__ float& operator[](int k) { return values[k]; }
};

template <typename T, int V>
__device__ inline Floats<V> load(const void* all, long long at) {
  const Stored<T, V> stored = *(const Stored<T, V>*)((const T*)all + at);
  Floats<V> floats;
  for (int k = 0; k < V; ++k) floats[k] = widened(stored.values[k]);
  return floats;
}

template <typename T, int V>
__device__ inline void store(void* all, long long at, Floats<V> floats) {
  Stored<T, V> stored;
  for (int k = 0; k < V; ++k) narrow(floats[k], stored.values[k]);
  *(Stored<T, V>*)((T*)all + at) = stored;
}

// The bias plus the parts, from `column` of a pixel's `columns` on.
template <typename T, int V>
__device__ inline Floats<V> total(const Job& job, int pixel, int columns, int column) {
  const float* bias = job.bias + (long long)(pixel / job.pixels_an_image) * job.bias_stride + column;
  Floats<V> sum;
  for (int k = 0; k < V; ++k) sum[k] = bias[k];
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    if (part >= job.part_count) break;
    Floats<V> term = load<T, V>(job.parts[part], (long long)pixel * columns + column);
    for (int k = 0; k < V; ++k) sum[k] += term[k];
  }
  return sum;
}

template <typename T, int V>
__device__ inline Floats<V> logits(const Job& job, int row, int level) {
  return total<T, V>(job, row / job.groups, job.groups * job.width, row % job.groups * job.width + level);
}

// The three tasks in which every V values stand alone.
template <typename T, int V>
__device__ inline void elementwise(const Job& job, int row, int column) {
  const int width = job.width;
  const long long at = (long long)row * width + column;
  if (job.task == ACTIVATE && job.activation == GATE) {
    Floats<V> value = total<T, V>(job, row, 2 * width, column);
    Floats<V> gate = total<T, V>(job, row, 2 * width, width + column);
    for (int k = 0; k < V; ++k) {
      // The bound keeps a gate above zero, since the backward pass divides by it.
      gate[k] = 1.0f / (1.0f + expf(gate[k] < -40.0f ? 40.0f : -gate[k]));
      value[k] = tanhf(value[k]) * gate[k];
    }
    store<T, V>(job.output, at, value);
    if (job.saved) store<T, V>(job.saved, at, gate);
  } else if (job.task == ACTIVATE) {
    Floats<V> value = total<T, V>(job, row, width, column);
    for (int k = 0; k < V; ++k) value[k] = job.activation == RELU && value[k] < 0.0f ? 0.0f : value[k];
    store<T, V>(job.output, at, value);
  } else if (job.task == NATS_BACKWARD) {
    Floats<V> value = logits<T, V>(job, row, column);
    const float log_total = ((const float*)job.saved)[row];
    const float grad_output = ((const float*)job.grad_output)[row];
    const int target = job.targets[row];
    for (int k = 0; k < V; ++k) value[k] = (expf(value[k] - log_total) - (column + k == target)) * grad_output;
    store<T, V>(job.gradient, at, value);
  } else {
    Floats<V> grad_output = load<T, V>(job.grad_output, at);
    Floats<V> output = load<T, V>(job.output, at);
    if (job.activation == RELU) {
      for (int k = 0; k < V; ++k) grad_output[k] = output[k] > 0.0f ? grad_output[k] : 0.0f;
      return store<T, V>(job.gradient, at, grad_output);
    }
    Floats<V> gate = load<T, V>(job.saved, at);
    Floats<V> grad_value, grad_gate;
    for (int k = 0; k < V; ++k) {
      grad_value[k] = grad_output[k] * (gate[k] - output[k] * (output[k] / gate[k]));
      grad_gate[k] = grad_output[k] * (output[k] - output[k] * gate[k]);
    }
    store<T, V>(job.gradient, 2 * at - column, grad_value);
    store<T, V>(job.gradient, 2 * at - column + width, grad_gate);
  }
}

// A warp shares each row. Past the last row it repeats that one, so that every thread reaches every shuffle.
template <typename T, int V>
__device__ inline void nats(const Job& job, long long thread) {
  const int lane = thread % WARP;
  const int row = thread / WARP < job.rows ? thread / WARP : job.rows - 1;
  float peak = -1e30f, sum = 0.0f;
  for (int level = lane * V; level < job.width; level += WARP * V) {
    Floats<V> value = logits<T, V>(job, row, level);
    float higher = peak;
    for (int k = 0; k < V; ++k) higher = fmaxf(higher, value[k]);
    sum *= expf(peak - higher);
    peak = higher;
    for (int k = 0; k < V; ++k) sum += expf(value[k] - peak);
  }
  float highest = peak;
  for (int apart = 1; apart < WARP; apart *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, apart));
  sum *= expf(peak - highest);
  for (int apart = 1; apart < WARP; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
  if (lane == 0 && thread / WARP < job.rows) {
    ((float*)job.saved)[row] = highest + logf(sum);
    ((float*)job.output)[row] = logf(sum) + (highest - logits<T, 1>(job, row, job.targets[row])[0]);
  }
}

template <typename T, int V>
__device__ inline void run(const Job& job) {
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (job.task == NATS) return nats<T, V>(job, thread);
  const int across = job.width / V;
  if (thread < (long long)job.rows * across) elementwise<T, V>(job, thread / across, thread % across * V);
}

extern "C" __global__ void entry(const Job job) {
  if (job.is_bf16) return job.vector > 1 ? run<Bf16, 8>(job) : run<Bf16, 1>(job);
  return job.vector > 1 ? run<float, 4>(job) : run<float, 1>(job);
}
