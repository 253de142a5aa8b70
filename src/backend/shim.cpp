// The parts of libtorch that tch does not bind. shim.rs declares and documents each function.
// Those that can fail return a message for the caller to free, or null.

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/leaky_relu.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstdlib>
#include <cstring>
#include <memory>

namespace {

using torch::autograd::variable_list;
using Backward = char* (*)(void* state, const at::Tensor* grad_output, const bool* wanted, at::Tensor** gradients);
using Release = void (*)(void* state);

struct RustBackward final : torch::autograd::Node {
  RustBackward(void* state, Backward backward, Release release) : state(state, release), backward(backward) {}

  variable_list apply(variable_list&& grad_output) override {
    TORCH_CHECK(state, "backward ran twice through a pixelrs layer: pass retain_graph=True the first time");
    TORCH_CHECK(!at::GradMode::is_enabled(), "pixelrs layers have no second derivatives, so create_graph cannot be used");
    for (const auto& [counter, version] : versions) {
      TORCH_CHECK(counter.current_version() == version,
                  "a weight or input of a pixelrs layer was modified in place between its forward and backward passes");
    }
    const size_t count = num_outputs();
    variable_list gradients(count);
    if (!grad_output[0].defined()) return gradients;
    auto wanted = std::make_unique<bool[]>(count);
    std::vector<at::Tensor*> slots;
    for (size_t k = 0; k < count; ++k) {
      wanted[k] = task_should_compute_output(k);
      slots.push_back(&gradients[k]);
    }
    const std::unique_ptr<char, Release> failure(backward(state.get(), &grad_output[0], wanted.get(), slots.data()), free);
    TORCH_CHECK(!failure, failure.get());
    return gradients;
  }

  void release_variables() override { state.reset(); }

  std::unique_ptr<void, Release> state;
  Backward backward;
  // Of the inputs, whose memory the backward pass may read.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions;
};

struct Isolation {
  c10::InferenceMode inference{false};
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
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

bool pixelrs_is_unshared(const at::Tensor* tensor) {
  // Under a Python dispatch mode, such as a FLOP counter, even a new tensor is also held by its Python wrapper.
  const size_t handles = c10::impl::dispatch_mode_enabled() ? 2 : 1;
  return tensor->use_count() <= handles && tensor->storage().use_count() == 1;
}

Isolation* pixelrs_isolate() { return new Isolation; }

void pixelrs_restore(Isolation* isolation) { delete isolation; }

void pixelrs_assign(at::Tensor* slot, const at::Tensor* value) { *slot = *value; }

char* pixelrs_record(const at::Tensor* output, const at::Tensor* const* inputs, size_t count, void* state,
                     Backward backward, Release release) {
  return guarded([&] {
    auto node = std::make_shared<RustBackward>(state, backward, release);
    variable_list sources;
    for (size_t k = 0; k < count; ++k) sources.push_back(*inputs[k]);
    for (const auto& source : sources) {
      const auto& counter = source.unsafeGetTensorImpl()->version_counter();
      if (counter.enabled()) node->versions.emplace_back(counter, counter.current_version());
    }
    node->set_next_edges(torch::autograd::collect_next_edges(sources));
    torch::autograd::set_history(*output, node);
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
  return guarded([&] {
    *slot = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(at::Device(at::kCUDA, device)).native_handle();
  });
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
