//! Safe wrappers of `shim.cpp`: custom autograd, and operations that tch leaves out.

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::panics;

type Handle = *const C_tensor;

unsafe extern "C" {
    fn pixelrs_grad_enabled() -> bool;
    fn pixelrs_cpu_capability() -> *const c_char;
    fn pixelrs_is_unshared(tensor: Handle) -> bool;
    fn pixelrs_isolate() -> *mut c_void;
    fn pixelrs_restore(isolation: *mut c_void);
    fn pixelrs_forbid_tf32() -> *mut c_void;
    fn pixelrs_restore_tf32(guard: *mut c_void);
    fn pixelrs_cudnn_flags() -> CudnnFlags;
    fn pixelrs_assign(slot: *mut C_tensor, value: Handle);
    fn pixelrs_record(
        output: Handle,
        inputs: *const Handle,
        count: usize,
        state: *mut c_void,
        backward: unsafe extern "C" fn(*mut c_void, *mut C_tensor, *const bool, *const *mut C_tensor) -> *mut c_char,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> *mut c_char;
    fn pixelrs_adopt(
        slot: *mut C_tensor,
        data: *mut c_void,
        shape: *const i64,
        rank: usize,
        scalar_type: i32,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> *mut c_char;
    fn pixelrs_cuda_stream(slot: *mut *mut c_void, device: i32) -> *mut c_char;
    fn pixelrs_cuda_free_bytes(slot: *mut usize, device: i32) -> *mut c_char;
    fn pixelrs_leaky_relu(slot: *mut C_tensor, input: Handle, slope: f64) -> *mut c_char;
    fn pixelrs_adamw(
        values: Handle,
        gradient: Handle,
        mean: Handle,
        square: Handle,
        step: Handle,
        rate: Handle,
        beta1: f64,
        beta2: f64,
        decay: f64,
    ) -> *mut c_char;
    fn strdup(string: *const c_char) -> *mut c_char;
    fn free(pointer: *mut c_char);
}

/// Panics with a C++ exception's message, as tch's own operations do.
///
/// # Safety
/// `failure` is null or a string that the shim allocated.
unsafe fn raise(failure: *mut c_char) {
    if !failure.is_null() {
        let message = unsafe { CStr::from_ptr(failure) }.to_string_lossy().into_owned();
        unsafe { free(failure) };
        panic!("{message}");
    }
}

/// A C++ guard of this thread's modes, with the function that deletes it. The modes return even after a panic.
struct Guard(*mut c_void, unsafe extern "C" fn(*mut c_void));

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: made on this thread, and dropped once.
        unsafe { self.1(self.0) }
    }
}

/// Runs `work` with gradients on, and autocast and inference mode off.
pub fn isolated<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: changes only this thread's modes.
    let _guard = Guard(unsafe { pixelrs_isolate() }, pixelrs_restore);
    work()
}

/// Runs `work` with cuBLAS's f32 products exact, whatever `torch.set_float32_matmul_precision` says.
pub fn without_tf32<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: changes only this thread's modes.
    let _guard = Guard(unsafe { pixelrs_forbid_tf32() }, pixelrs_restore_tf32);
    work()
}

/// As the user set them in `torch.backends.cudnn`, or with `torch.use_deterministic_algorithms`.
#[repr(C)]
pub struct CudnnFlags {
    pub enabled: bool,
    pub benchmark: bool,
    pub deterministic: bool,
    pub allow_tf32: bool,
}

pub fn cudnn_flags() -> CudnnFlags {
    // SAFETY: reads global flags.
    unsafe { pixelrs_cudnn_flags() }
}

pub fn is_grad_enabled() -> bool {
    // SAFETY: reads a thread-local flag.
    unsafe { pixelrs_grad_enabled() }
}

/// The instruction set that torch's own kernels use, such as "AVX2". `ATEN_CPU_CAPABILITY` sets it.
pub fn cpu_capability() -> &'static str {
    // SAFETY: the shim returns a terminated string that it never frees.
    unsafe { CStr::from_ptr(pixelrs_cpu_capability()) }.to_str().unwrap_or_default()
}

/// Whether no other handle or view reaches this tensor's memory.
pub fn is_unshared(tensor: &Tensor) -> bool {
    // SAFETY: reads two reference counts.
    unsafe { pixelrs_is_unshared(tensor.as_ptr()) }
}

/// Whether autograd wants a history for a function of `inputs`.
pub fn is_recording(inputs: &[&Tensor]) -> bool {
    is_grad_enabled() && inputs.iter().any(|input| input.requires_grad())
}

unsafe extern "C" fn release<T>(boxed: *mut c_void) {
    // SAFETY: the shim releases each box once.
    drop(unsafe { Box::from_raw(boxed.cast::<T>()) });
}

/// A contiguous CPU tensor over `data`, which drops `owner` when its last handle goes.
///
/// # Safety
/// `data` must be valid for the whole tensor while `owner` lives.
pub unsafe fn adopt<T: Send>(data: *mut c_void, shape: &[i64], kind: Kind, owner: T) -> Tensor {
    // The numbers of `c10::ScalarType`.
    let scalar_type = match kind {
        Kind::Uint8 => 0,
        Kind::Int => 3,
        Kind::Int64 => 4,
        Kind::Float => 6,
        Kind::Double => 7,
        Kind::Bool => 11,
        Kind::BFloat16 => 15,
        other => panic!("no tensor adopts memory of type {other:?}"),
    };
    let mut tensor = Tensor::new();
    let owner = Box::into_raw(Box::new(owner)).cast();
    unsafe {
        raise(pixelrs_adopt(tensor.as_mut_ptr(), data, shape.as_ptr(), shape.len(), scalar_type, owner, release::<T>))
    };
    tensor
}

type Gradients = Vec<Option<Tensor>>;
type Backward = dyn Fn(&Tensor, &[bool]) -> Gradients + Send;

struct Recorded {
    inputs: usize,
    backward: Box<Backward>,
}

/// Makes `output` differentiable, once. `backward(grad_output, wanted)` returns one gradient per input.
/// It may hold `output` only detached, or the graph would keep itself alive.
pub fn record(output: &Tensor, inputs: &[&Tensor], backward: impl Fn(&Tensor, &[bool]) -> Gradients + Send + 'static) {
    unsafe extern "C" fn call(
        state: *mut c_void,
        grad_output: *mut C_tensor,
        wanted: *const bool,
        slots: *const *mut C_tensor,
    ) -> *mut c_char {
        // SAFETY: `state` is the box made below, and the shim passes one flag and one slot per input.
        catch_unwind(AssertUnwindSafe(|| unsafe {
            let recorded = &*state.cast::<Recorded>();
            let wanted = std::slice::from_raw_parts(wanted, recorded.inputs);
            let gradients = (recorded.backward)(&Tensor::clone_from_ptr(grad_output), wanted);
            for (&slot, gradient) in std::slice::from_raw_parts(slots, recorded.inputs).iter().zip(gradients) {
                if let Some(gradient) = gradient {
                    pixelrs_assign(slot, gradient.as_ptr());
                }
            }
        }))
        .err()
        .map_or(std::ptr::null_mut(), |panic| {
            let message = CString::new(panics::describe(&*panic)).unwrap_or_default();
            // SAFETY: copies a terminated string, which the shim frees.
            unsafe { strdup(message.as_ptr()) }
        })
    }

    let handles: Vec<Handle> = inputs.iter().map(|input| input.as_ptr()).collect();
    let state = Box::into_raw(Box::new(Recorded { inputs: inputs.len(), backward: Box::new(backward) }));
    // SAFETY: the handles outlive the call, and the shim takes the box.
    unsafe {
        raise(pixelrs_record(output.as_ptr(), handles.as_ptr(), handles.len(), state.cast(), call, release::<Recorded>))
    }
}

/// The driver's handle of this thread's current stream on a CUDA device.
pub fn cuda_stream(device: usize) -> *mut c_void {
    let mut stream = std::ptr::null_mut();
    // SAFETY: writes only `stream`.
    unsafe { raise(pixelrs_cuda_stream(&raw mut stream, device as i32)) };
    stream
}

/// What the driver has left on a CUDA device.
pub fn cuda_free_bytes(device: usize) -> usize {
    let mut bytes = 0;
    // SAFETY: writes only `bytes`.
    unsafe { raise(pixelrs_cuda_free_bytes(&raw mut bytes, device as i32)) };
    bytes
}

/// tch binds this operation only with a slope of 0.01.
pub fn leaky_relu(input: &Tensor, slope: f64) -> Tensor {
    let mut output = Tensor::new();
    // SAFETY: the handles outlive the call.
    unsafe { raise(pixelrs_leaky_relu(output.as_mut_ptr(), input.as_ptr(), slope)) };
    output
}

/// One AdamW update in place, over contiguous tensors of one shape. `step`, which counts from 1, and `rate`
/// are f32 scalars on their device.
pub fn adamw(
    values: &Tensor,
    gradient: &Tensor,
    moments: [&Tensor; 2],
    step: &Tensor,
    rate: &Tensor,
    betas: [f64; 2],
    decay: f64,
) {
    let [mean, square] = moments.map(Tensor::as_ptr);
    let [beta1, beta2] = betas;
    // SAFETY: the handles outlive the call.
    unsafe {
        raise(pixelrs_adamw(
            values.as_ptr(),
            gradient.as_ptr(),
            mean,
            square,
            step.as_ptr(),
            rate.as_ptr(),
            beta1,
            beta2,
            decay,
        ))
    }
}
