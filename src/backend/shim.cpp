// The parts of libtorch that tch does not bind. shim.rs declares and documents each function.
// Those that can fail return a message for the caller to free, or null.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Version.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/leaky_relu.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstdlib>
#include <cstring>
#include <memory>

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Backward = char* (*)(void* state, const at::Tensor* grad_output, const bool* wanted, at::Tensor** gradients);
using Release = void (*)(void* state);

// What one backward pass needs. It lives in the autograd context.
struct Recorded final : torch::CustomClassHolder {
  Recorded(void* state, Backward backward, Release release) : state(state, release), backward(backward) {}

  std::unique_ptr<void, Release> state;
  Backward backward;
  size_t input_count = 0;
  // Of the inputs, whose memory the backward pass may read. Saving the inputs themselves would keep them all alive.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions;
};

// Gives a history to an output that Rust has computed.
struct RustFunction : torch::autograd::Function<RustFunction> {
  static at::Tensor forward(AutogradContext* context, at::TensorList inputs, const at::Tensor* output,
                            const c10::intrusive_ptr<Recorded>& recorded) {
    recorded->input_count = inputs.size();
    for (const auto& input : inputs) {
      const auto& counter = input.unsafeGetTensorImpl()->version_counter();
      if (counter.enabled()) recorded->versions.emplace_back(counter, counter.current_version());
    }
    context->saved_data["recorded"] = c10::IValue::make_capsule(recorded);
    context->set_materialize_grads(false);
    return *output;
  }

  static variable_list backward(AutogradContext* context, variable_list grad_output) {
    const auto capsule = context->saved_data["recorded"].toCapsule();
    auto& recorded = static_cast<Recorded&>(*capsule);
    TORCH_CHECK(recorded.state, "backward ran twice through a pixelrs layer: pass retain_graph=True the first time");
    TORCH_CHECK(!at::GradMode::is_enabled(), "pixelrs layers have no second derivatives, so create_graph cannot be used");
    for (const auto& [counter, version] : recorded.versions) {
      TORCH_CHECK(counter.current_version() == version,
                  "a weight or input of a pixelrs layer was modified in place between its forward and backward passes");
    }
    // The last two arguments of `forward` have no gradient.
    variable_list gradients(recorded.input_count + 2);
    if (!grad_output[0].defined()) return gradients;
    auto wanted = std::make_unique<bool[]>(recorded.input_count);
    std::vector<at::Tensor*> slots;
    for (size_t k = 0; k < recorded.input_count; ++k) {
      wanted[k] = context->needs_input_grad(k);
      slots.push_back(&gradients[k]);
    }
    char* message = recorded.backward(recorded.state.get(), &grad_output[0], wanted.get(), slots.data());
    const std::unique_ptr<char, Release> failure(message, free);
    TORCH_CHECK(!failure, failure.get());
    // A context would keep the saved activations for as long as the loss lives.
    if (!torch::autograd::get_current_graph_task_keep_graph()) recorded.state.reset();
    return gradients;
  }
};

struct Isolation {
  c10::InferenceMode inference{false};
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
};

struct CudnnFlags {
  bool enabled, benchmark, deterministic, allow_tf32;
};

template <typename Work>
char* guarded(Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
}

}  // namespace

extern "C" {

bool pixelrs_grad_enabled() { return at::GradMode::is_enabled(); }

const char* pixelrs_cpu_capability() {
  static const std::string name = at::get_cpu_capability();
  return name.c_str();
}

bool pixelrs_is_unshared(const at::Tensor* tensor) {
  // Under a Python dispatch mode, such as a FLOP counter, even a new tensor is also held by its Python wrapper.
  const size_t handles = c10::impl::dispatch_mode_enabled() ? 2 : 1;
  return tensor->use_count() <= handles && tensor->storage().use_count() == 1;
}

Isolation* pixelrs_isolate() { return new Isolation; }

void pixelrs_restore(Isolation* isolation) { delete isolation; }

at::NoTF32Guard* pixelrs_forbid_tf32() { return new at::NoTF32Guard; }

void pixelrs_restore_tf32(at::NoTF32Guard* guard) { delete guard; }

CudnnFlags pixelrs_cudnn_flags() {
  const auto& context = at::globalContext();
  return {context.userEnabledCuDNN(), context.benchmarkCuDNN(),
          context.deterministicCuDNN() || context.deterministicAlgorithms(),
          context.allowTF32CuDNN(at::Float32Op::CONV)};
}

void pixelrs_assign(at::Tensor* slot, const at::Tensor* value) { *slot = *value; }

char* pixelrs_record(const at::Tensor* output, const at::Tensor* const* inputs, size_t count, void* state,
                     Backward backward, Release release) {
  return guarded([&] {
    const auto recorded = c10::make_intrusive<Recorded>(state, backward, release);
    variable_list sources;
    for (size_t k = 0; k < count; ++k) sources.push_back(*inputs[k]);
    RustFunction::apply(at::TensorList(sources), output, recorded);
  });
}

char* pixelrs_adopt(at::Tensor* slot, void* data, const int64_t* shape, size_t rank, int scalar_type, void* owner,
                    Release release) {
  return guarded([&] {
    const auto type = static_cast<at::ScalarType>(scalar_type);
    *slot = at::for_blob(data, {shape, rank}).context(owner, release).options(type).target_device(at::kCPU).make_tensor();
  });
}

char* pixelrs_cuda_stream(void** slot, int device) {
  return guarded([&] { *slot = at::accelerator::getCurrentStream(device).native_handle(); });
}

char* pixelrs_cuda_free_bytes(size_t* slot, int device) {
  return guarded([&] { *slot = at::accelerator::getMemoryInfo(device).first; });
}

char* pixelrs_leaky_relu(at::Tensor* slot, const at::Tensor* input, double slope) {
  return guarded([&] { *slot = at::leaky_relu(*input, slope); });
}

char* pixelrs_adamw(const at::Tensor* values, const at::Tensor* gradient, const at::Tensor* mean,
                    const at::Tensor* square, const at::Tensor* step, const at::Tensor* rate, double beta1, double beta2,
                    double decay) {
  return guarded([&] {
    at::_fused_adamw_({*values}, {*gradient}, {*mean}, {*square}, {}, {*step}, *rate, beta1, beta2, decay, 1e-8, false,
                      false);
  });
}
}
