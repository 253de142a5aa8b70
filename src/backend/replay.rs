//! Repeats device work as a CUDA graph, which spares the host a launch for every operation.
//!
//! Such work reads only its inputs and tensors that outlive it, writes its results in place, and neither reads from
//! the device nor depends on a host value that changes.

use std::collections::{BTreeMap, HashMap};

use tch::{Device, Tensor};

use crate::error::Result;

/// Runs before recording, in which libraries pick their algorithms and lasting tensors are made.
const WARM_UP_RUNS: usize = 2;

pub type Inputs = BTreeMap<&'static str, Tensor>;
pub type Graph = Box<dyn Fn() -> Result<()> + Send>;

/// libtorch's graphs are out of tch's reach, so the caller supplies them.
pub trait Recorder: Send {
    /// Runs `work` on the stream that will record it.
    fn warm_up(&self, work: &mut dyn FnMut()) -> Result<()>;
    /// Records `work` without running it.
    fn record(&self, work: &mut dyn FnMut()) -> Result<Graph>;
}

struct Recording {
    /// Where the graph reads its inputs.
    inputs: Inputs,
    runs: usize,
    graph: Option<Graph>,
}

/// One piece of work, with a graph for each shape of its inputs. Without a recorder it just runs.
pub struct Replay {
    device: Device,
    recorder: Option<Box<dyn Recorder>>,
    recordings: HashMap<Vec<Vec<i64>>, Recording>,
}

/// Copies without waiting for the device to finish its earlier work.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    tensor.to_device_(device, tensor.kind(), true, false)
}

pub fn upload_all(inputs: &Inputs, device: Device) -> Inputs {
    inputs.iter().map(|(&name, tensor)| (name, upload(tensor, device))).collect()
}

impl Replay {
    pub fn new(device: Device, recorder: Option<Box<dyn Recorder>>) -> Self {
        Self { device, recorder, recordings: HashMap::new() }
    }

    /// `inputs` are on the CPU, and `work` gets them on the device.
    pub fn run(&mut self, inputs: &Inputs, mut work: impl FnMut(&Inputs)) -> Result<()> {
        let inputs = upload_all(inputs, self.device);
        let Some(recorder) = &self.recorder else {
            work(&inputs);
            return Ok(());
        };
        let shapes = inputs.values().map(Tensor::size).collect();
        let Recording { inputs: fixed, runs, graph } = self.recordings.entry(shapes).or_insert_with(|| Recording {
            inputs: inputs.iter().map(|(&name, tensor)| (name, tensor.empty_like())).collect(),
            runs: 0,
            graph: None,
        });
        fixed.values_mut().zip(inputs.values()).for_each(|(fixed, input)| fixed.copy_(input));
        *runs += 1;
        match graph {
            Some(graph) => graph(),
            None if *runs <= WARM_UP_RUNS => recorder.warm_up(&mut || work(fixed)),
            None => graph.insert(recorder.record(&mut || work(fixed))?)(),
        }
    }
}
