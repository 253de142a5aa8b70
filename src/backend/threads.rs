//! Parallel loops on libtorch's own pool. The thread count then follows `torch.set_num_threads`, and no second pool
//! competes with libtorch's spinning workers.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

unsafe extern "C" {
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain: i64,
        work: unsafe extern "C" fn(i64, i64, *mut c_void),
        context: *mut c_void,
    ) -> i32;
}

pub fn count() -> usize {
    tch::get_num_threads().max(1) as usize
}

/// Runs `work` on every item, in parallel, and returns the results in order.
pub fn map<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    unsafe extern "C" fn call(begin: i64, end: i64, context: *mut c_void) {
        // SAFETY: `context` points at `task` below, which outlives the loop.
        let task = unsafe { *context.cast::<&(dyn Fn(usize) + Sync)>() };
        (begin as usize..end as usize).for_each(task);
    }

    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
    let mut task: &(dyn Fn(usize) + Sync) = &|index| {
        let (item, result) = &mut *slots[index].lock().expect("one task locks each slot");
        *result = item.take().map(|item| catch_unwind(AssertUnwindSafe(|| work(item))));
    };
    // SAFETY: the call returns after every task has, and no panic leaves a task.
    let status = unsafe { torch_parallel_for(0, slots.len() as i64, 1, call, (&raw mut task).cast()) };
    assert_eq!(status, 0, "libtorch's thread pool failed");
    let results = slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1);
    results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
}

/// Gives each thread one run of consecutive items and its own `state`. `work` also receives the item's index.
/// The states return in order, so a sum over them is reproducible.
pub fn fold<T: Send, S: Send>(
    items: impl IntoIterator<Item = T>,
    state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, usize, T) + Sync,
) -> Vec<S> {
    let mut items: Vec<_> = items.into_iter().enumerate().collect();
    let share = items.len().div_ceil(count()).max(1);
    let shares = std::iter::from_fn(|| (!items.is_empty()).then(|| items.drain(..share.min(items.len())).collect()));
    map(shares, |share: Vec<_>| {
        let mut state = state();
        share.into_iter().for_each(|(index, item)| work(&mut state, index, item));
        state
    })
}

/// Runs `work` on this thread alone, for work so small that waking the others costs more than it saves. libtorch
/// shares nothing out from inside a parallel loop, and gives such a loop's first item to the caller.
pub fn alone<R>(work: impl FnOnce() -> R) -> R {
    struct Unshared<T>(T);
    // SAFETY: the assertion below keeps it on the thread that made it.
    unsafe impl<T> Send for Unshared<T> {}

    let caller = std::thread::current().id();
    let results = map([Some(Unshared(work)), None], |work| {
        let work = work?;
        assert_eq!(std::thread::current().id(), caller);
        Some(Unshared((work.0)()))
    });
    results.into_iter().flatten().next().expect("the first item's result").0
}
