// The persistent sampler. A block samples one whole image by interpreting the plan, with no launch per pixel.
// mod.rs fills these structures and documents their fields. It needs no header, and runs with any block size up to
// MOST_THREADS.

constexpr int MOST_THREADS = 512;
constexpr int ROWS = 8;     // sites in one product
constexpr int CHUNK = 256;  // features in one product
constexpr int PARTS = 32;   // threads that share the levels of one site
constexpr int SITES = 64;   // sites drawn at once
constexpr int NEIGHBOURS = 12, CONTEXT_FEATURES = 16;
constexpr int SHARED = ROWS * MOST_THREADS;
static_assert(2 * CHUNK <= MOST_THREADS && 2 * SITES * PARTS <= SHARED, "shared memory is too small");

enum Activation { IDENTITY, RELU, GATE };

struct Place {
  int start, width, row_mask, columns, dy, dx, length;
};

struct Op {
  int target, runs, addends, weight, bias, norm, activation;
};

struct Step {
  int y, x, count, starts_row;
};

struct Job {
  const Op* ops;
  const Place* places;
  const int* pass_ends;
  const Step* steps;
  const float* weights;
  const float* table;
  const float* biases;
  const float* noise;
  int* values;
  float* state;
  int first_step, last_step, row_ops, passes, skew;
  int height, width, colours, levels, features, components;
  int bias_stride, state_size, frames, scratch, top_k;
  float inverse_temperature, least_log_scale;
};

// Pixels along a row or along a wavefront.
struct Sites {
  int y, x, dy, dx, count;
};

__device__ inline int least(int a, int b) { return a < b ? a : b; }

__device__ inline int address(const Place& place, const Sites& sites, int site) {
  const int row = (sites.y + site * sites.dy + place.dy) & place.row_mask;
  return place.start + (row * place.columns + least(sites.x + site * sites.dx + place.dx, place.columns - 1)) * place.width;
}

// Every `slices`-th term of one column's sums, for `rows` sites from `first` on. They go to `sums`, `stride` apart.
template <int R>
__device__ inline void multiply(const Job& job, const Op& op, const float* state, const Sites& sites, int first, int rows,
                                int column, int columns, int slice, int slices, float* sums, int stride) {
  float sum[R] = {};
  const float* __restrict__ weight = job.weights + op.weight + column;
  for (int run = 0; run < op.runs; ++run) {
    const Place place = job.places[op.target + 1 + run];
    int start[R];
#pragma unroll
    for (int r = 0; r < R; ++r) start[r] = address(place, sites, first + least(r, rows - 1));
#pragma unroll 4
    for (int k = slice; k < place.length; k += slices) {
      const float factor = weight[k * columns];
#pragma unroll
      for (int r = 0; r < R; ++r) sum[r] += state[start[r] + k] * factor;
    }
    weight += place.length * columns;
  }
#pragma unroll
  for (int r = 0; r < R; ++r) sums[r * stride] = sum[r];
}

__device__ inline void run(const Job& job, const Op op, float* state, const Sites& sites, float* shared) {
  const Place target = job.places[op.target];
  const int thread = threadIdx.x, threads = blockDim.x;
  const int width = target.length;
  const int halves = op.activation == GATE ? 2 : 1;
  const float* bias = job.biases + (long long)blockIdx.x * job.bias_stride + op.bias;
  for (int first = 0; first < sites.count; first += ROWS) {
    for (int lowest = 0; lowest < width; lowest += CHUNK) {
      // `shared` is [slices, ROWS, halves, chunk].
      const int rows = least(ROWS, sites.count - first);
      const int chunk = least(CHUNK, width - lowest);
      const int across = halves * chunk;
      const int slices = op.runs == 0 ? 0 : threads < across ? 1 : least(threads / across, 16);
      for (int item = thread; item < slices * across; item += threads) {
        const int slice = item / across, own = item % across;
        const int column = own / chunk * width + lowest + own % chunk;
        float* sums = shared + slice * ROWS * across + own;
        if (rows == 1) {
          multiply<1>(job, op, state, sites, first, rows, column, halves * width, slice, slices, sums, across);
        } else {
          multiply<ROWS>(job, op, state, sites, first, rows, column, halves * width, slice, slices, sums, across);
        }
      }
      __syncthreads();
      for (int item = thread; item < rows * chunk; item += threads) {
        const int row = item / chunk, feature = lowest + item % chunk;
        const auto total = [&](int half) {
          float sum = bias[half * width + feature];
          for (int k = 0; k < op.addends; ++k) {
            sum += state[address(job.places[op.target + 1 + op.runs + k], sites, first + row) + half * width + feature];
          }
          for (int slice = 0; slice < slices; ++slice) {
            sum += shared[(slice * ROWS + row) * across + half * chunk + item % chunk];
          }
          return sum;
        };
        float value = total(0);
        if (op.activation == RELU) value = fmaxf(value, 0.0f);
        if (op.activation == GATE) value = tanhf(value) / (1.0f + expf(-total(1)));
        if (op.norm >= 0) value = value * job.weights[op.norm + feature] + job.weights[op.norm + width + feature];
        state[address(target, sites, first + row) + feature] = value;
      }
      __syncthreads();
    }
  }
}

__device__ inline float log_sigmoid(float x) { return fminf(x, 0.0f) - log1pf(expf(-fabsf(x))); }

__device__ inline bool is_residual(const Job& job) { return job.places[2].width > 0; }

__device__ inline float scaled(const Job& job, float level) { return level * 2.0f / (job.levels - 1) - 1.0f; }

// Writes the frame and any context of each site. See nn/neighbourhood.rs.
__device__ inline void describe(const Job& job, float* state, const Sites& sites) {
  const int colours = job.colours;
  for (int site = threadIdx.x; site < sites.count; site += blockDim.x) {
    float* frame = state + job.frames + site * (colours + 1);
    for (int k = 0; k <= colours; ++k) frame[k] = (job.levels - 1) / 2.0f;
    if (!is_residual(job)) continue;
    const int y = sites.y + site * sites.dy, x = sites.x + site * sites.dx;
    const int* own = job.values + (((long long)blockIdx.x * job.height + y) * job.width + x) * colours;
    float* context = state + address(job.places[2], sites, site);
    float contrast = 1.0f;
    for (int colour = 0; colour < colours; ++colour) {
      float* block = context + colour * CONTEXT_FEATURES;
      const auto read = [&](int dy, int dx) { return (float)own[(dy * job.width + dx) * colours + colour]; };
      if (y > 0 || x > 0) frame[colour] = ((x > 0 ? read(0, -1) : read(-1, 0)) + (y > 0 ? read(-1, 0) : read(0, -1))) / 2;
      float size = 0.0f;
      int count = 0;
      for (int k = 0; k < NEIGHBOURS; ++k) {
        const int dy = k / 5 - 2, dx = k % 5 - 2;
        const bool exists = y + dy >= 0 && x + dx >= 0 && x + dx < job.width;
        block[k] = exists ? read(dy, dx) - frame[colour] : 0.0f;
        size += fabsf(block[k]);
        count += exists;
      }
      size /= count > 0 ? count : 1;
      contrast += size / colours;
      block[NEIGHBOURS] = log1pf(size) - 2.0f;
      block[NEIGHBOURS + 1] = scaled(job, frame[colour]);
      block[NEIGHBOURS + 2] = y == 0;
      block[NEIGHBOURS + 3] = x == 0;
    }
    frame[colours] = contrast;
    for (int k = 0; k < colours * NEIGHBOURS; ++k) context[k / NEIGHBOURS * CONTEXT_FEATURES + k % NEIGHBOURS] /= contrast;
  }
  __syncthreads();
}

// A residual network's input features of one colour of a pixel.
__device__ inline void write_features(const Job& job, const int* values, const float* frame, int colour, float* features) {
  const auto compressed = [](float x) { return x < 0.0f ? -log1pf(-x) : log1pf(x); };
  const float residual = values[colour] - frame[colour];
  features[0] = scaled(job, values[colour]);
  features[1] = compressed(residual) * 0.5f;
  features[2] = fabsf(features[1]) - 0.7f;
  features[3] = compressed(colour == 0 ? residual / frame[job.colours] : residual - (values[colour - 1] - frame[colour - 1]));
}

// One site's outputs of the head, its values so far, and its frame.
struct Pixel {
  const float* outputs;
  const int* values;
  const float* frame;
};

// Component k's log-probability that `colour` is `level`. See kernels/mixture.rs for the rows of the outputs.
__device__ inline float log_mass(const Job& job, const Pixel& pixel, int k, int colour, int level) {
  const float inverse_unit = 1.0f / pixel.frame[job.colours];
  const auto row = [&](int index) { return pixel.outputs[index * job.components + k]; };
  float mean = row(1 + colour);
  for (int earlier = 0; earlier < colour; ++earlier) {
    const float coefficient = row(1 + 2 * job.colours + colour * (colour - 1) / 2 + earlier);
    const float value = (pixel.values[earlier] - pixel.frame[earlier]) * inverse_unit;
    mean += is_residual(job) ? coefficient * (value - row(1 + earlier)) : tanhf(coefficient) * value;
  }
  const float inverse_scale = expf(-fmaxf(row(1 + job.colours + colour), job.least_log_scale));
  const float middle = ((level - pixel.frame[colour]) * inverse_unit - mean) * inverse_scale;
  const float half = 0.5f * inverse_unit * inverse_scale;
  if (level == 0) return log_sigmoid(middle + half);
  if (level == job.levels - 1) return log_sigmoid(half - middle);
  return log_sigmoid(middle + half) + log_sigmoid(half - middle) + logf(fmaxf(-expm1f(-2.0f * half), 1e-30f));
}

__device__ inline float logit(const Job& job, const Pixel& pixel, int colour, int level) {
  if (job.components == 0) return pixel.outputs[colour * job.levels + level];
  float peak = -1e30f, sum = 0.0f;
  for (int k = 0; k < job.components; ++k) {
    float joint = pixel.outputs[k] + log_mass(job, pixel, k, colour, level);
    for (int earlier = 0; earlier < colour; ++earlier) joint += log_mass(job, pixel, k, earlier, pixel.values[earlier]);
    const float higher = fmaxf(peak, joint);
    sum = sum * expf(peak - higher) + expf(joint - higher);
    peak = higher;
  }
  return peak + logf(sum);
}

// The first of `weights` at which their running sum reaches `left`, which keeps the remainder before it.
// Rounding can leave a little over, which goes to the last one that is possible.
__device__ inline int pick(const float* weights, int count, float& left) {
  int chosen = 0;
  float before = left, rest = left;
  for (int k = 0; k < count; ++k) {
    if (weights[k] <= 0.0f) continue;
    chosen = k;
    before = rest;
    rest -= weights[k];
    if (rest <= 0.0f) break;
  }
  left = before;
  return chosen;
}

// Draws one colour at up to SITES sites, and writes its input features.
__device__ inline void draw(const Job& job, float* state, const Sites& sites, const float* frames, int colour, float* shared) {
  const int thread = threadIdx.x, threads = blockDim.x;
  const int levels = job.levels;
  const int each = (levels + PARTS - 1) / PARTS;
  const Place pixels = job.places[0], outputs = job.places[1];
  const auto pixel = [&](int site) {
    const long long row = (long long)blockIdx.x * job.height + sites.y + site * sites.dy;
    return (row * job.width + sites.x + site * sites.dx) * job.colours;
  };
  float *logits = state + job.scratch, *weights = logits + sites.count * levels;  // each [sites, levels]
  float *peaks = shared, *sums = shared + SITES * PARTS;                          // each [sites, PARTS]

  for (int item = thread; item < sites.count * levels; item += threads) {
    const int site = item / levels;
    const Pixel own = {state + address(outputs, sites, site), job.values + pixel(site), frames + site * (job.colours + 1)};
    logits[item] = logit(job, own, colour, item % levels);
  }
  __syncthreads();
  for (int item = thread; item < sites.count * PARTS; item += threads) {
    float peak = -1e30f;
    for (int level = item % PARTS; level < levels; level += PARTS) peak = fmaxf(peak, logits[item / PARTS * levels + level]);
    peaks[item] = peak;
  }
  __syncthreads();
  for (int item = thread; item < sites.count * PARTS; item += threads) {
    const int site = item / PARTS, first = item % PARTS * each;
    const float* own = logits + site * levels;
    float peak = -1e30f, sum = 0.0f;
    for (int part = 0; part < PARTS; ++part) peak = fmaxf(peak, peaks[site * PARTS + part]);
    for (int level = first; level < least(first + each, levels); ++level) {
      int likelier = 0;
      for (int other = 0; job.top_k < levels && other < levels; ++other) likelier += own[other] > own[level];
      const float weight = likelier < job.top_k ? expf((own[level] - peak) * job.inverse_temperature) : 0.0f;
      weights[site * levels + level] = weight;
      sum += weight;
    }
    sums[item] = sum;
  }
  __syncthreads();
  for (int site = thread; site < sites.count; site += threads) {
    int& value = job.values[pixel(site) + colour];
    if (value < 0) {
      float left = 0.0f;
      for (int part = 0; part < PARTS; ++part) left += sums[site * PARTS + part];
      left *= job.noise[pixel(site) + colour];
      const int first = pick(sums + site * PARTS, PARTS, left) * each;
      value = first + pick(weights + site * levels + first, least(each, levels - first), left);
    }
    float* features = state + address(pixels, sites, site) + colour * job.features;
    if (is_residual(job)) {
      write_features(job, job.values + pixel(site), frames + site * (job.colours + 1), colour, features);
    } else {
      for (int k = 0; k < job.features; ++k) features[k] = job.table[(colour * levels + value) * job.features + k];
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) entry(const Job job) {
  __shared__ float shared[SHARED];
  float* state = job.state + (long long)blockIdx.x * job.state_size;
  const int colours_a_pass = job.colours / job.passes;
  for (int index = job.first_step; index < job.last_step; ++index) {
    const Step step = job.steps[index];
    const Sites row = {step.y, 0, 0, 1, job.width};
    const Sites front = {step.y, step.x, 1, -job.skew, step.count};
    if (job.components > 0) describe(job, state, front);
    // Row ops come first, so one loop runs them and the passes' ops.
    for (int pass = 0, op = step.starts_row ? 0 : job.row_ops; pass < job.passes; ++pass) {
      for (; op < job.pass_ends[pass]; ++op) run(job, job.ops[op], state, op < job.row_ops ? row : front, shared);
      for (int colour = pass * colours_a_pass; colour < (pass + 1) * colours_a_pass; ++colour) {
        for (int first = 0; first < front.count; first += SITES) {
          const Sites some = {front.y + first, front.x - first * job.skew, 1, -job.skew, least(SITES, front.count - first)};
          draw(job, state, some, state + job.frames + first * (job.colours + 1), colour, shared);
        }
      }
    }
  }
}
