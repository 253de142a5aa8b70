//! Times the three hot loops: the masked-convolution training step, the sampler and Conditioning Augmentation.

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use pixelrs::backend::simd::InstructionSet;
use pixelrs::model::Model;
use pixelrs::nn::params::{Init, Params, Scope, Source};
use pixelrs::pixelcnn::PixelCnn;
use pixelrs::pixelcnn::conditioning::Conditions;
use pixelrs::pixelcnn::config::{Arch, Condition};
use pixelrs::pixelcnn::objective::{self, Likelihood};
use pixelrs::pixelcnn::recipe::Options;
use pixelrs::random::{self, Purpose};
use pixelrs::sample::{Request, Sampler, SamplingOptions};
use pixelrs::stackgan::augmentation::Augmentation;
use pixelrs::stackgan::{self, recipe::Scale};
use pixelrs::train::{Column, Dataset, Job, Recipe, Run, Shard, Trainer};
use tch::{Device, Kind, Tensor};

/// Each network's name, options, training batch and large sampling batch.
fn networks() -> [(&'static str, Options, i64, i64); 2] {
    let gated = Options { channels: Some(64), layers: Some(8), ..Options::default() };
    [
        ("single-stack", Options { arch: Some(Arch::SingleStack), ..Options::default() }, 128, 120),
        ("gated", gated, 32, 64),
    ]
}

fn labels(count: i64) -> Tensor {
    Tensor::arange(count, (Kind::Int64, Device::Cpu)).remainder(10)
}

/// On noise of MNIST's shape, with ten classes.
fn trainer(options: &Options, batch: i64, precision: Kind) -> Trainer {
    let images = random::bytes(&mut random::stream(0, Purpose::Image, 0), &[batch, 28, 28, 1]);
    let run = Run {
        seed: 0,
        device: Device::Cpu,
        precision,
        batch_size: Some(batch as usize),
        lr: None,
        budget: None,
        shard: Shard::default(),
        may_stop_early: false,
    };
    let condition = Condition::Classes { labels: (0..10).map(Into::into).collect() };
    let columns = [("images", images), ("conditions", labels(batch))];
    let data = Dataset(columns.map(|(name, tensor)| (name.into(), Column::Tensor(tensor))).into());
    let options = objective::Options { network: options.clone(), condition: Some(condition), ..Default::default() };
    let job = Job { run, data, start: None, encoder: None, features: None };
    Trainer::new(Likelihood::new(options, &job).unwrap(), run)
}

fn training_step(criterion: &mut Criterion) {
    for (name, options, batch, _) in networks() {
        for precision in [Kind::Float, Kind::BFloat16].into_iter().filter(|&kind| InstructionSet::best(kind).is_some())
        {
            let mut trainer = trainer(&options, batch, precision);
            let name = format!("training step/{name}, batch {batch}, {precision:?}");
            criterion.bench_function(&name, |bencher| bencher.iter(|| trainer.step(0.0).unwrap()));
        }
    }
}

fn sampler(criterion: &mut Criterion) {
    for (name, options, _, many) in networks() {
        let checkpoint = trainer(&options, 8, Kind::Float).objective.snapshot().unwrap();
        let model = Model::<PixelCnn>::from_checkpoint(&checkpoint, Device::Cpu).unwrap().network;
        let sampler = Sampler::native(&model, model.config.size()).unwrap();
        let options = SamplingOptions::new(1.0, None).unwrap();
        for count in [1, many] {
            let conditions = &Conditions::Values(labels(count));
            let request = Request { count, seed: 0, options, conditions, known: None, recorder: &|| None };
            let sample = || sampler.sample(&model, &request, |_| Ok(())).unwrap();
            criterion.bench_function(&format!("sampler/{name}, batch {count}"), |bencher| bencher.iter(sample));
        }
    }
}

/// At the paper's sizes: 64 embeddings of 1,024 become conditions of 128, with their noise and KL term.
fn conditioning_augmentation(criterion: &mut Criterion) {
    let options = stackgan::recipe::Options {
        arch: Some(stackgan::config::Arch::V1),
        recipe: Some(Recipe::Paper),
        ..Default::default()
    };
    let config = options.config(Scale::Large);
    let rng = &mut random::stream(0, Purpose::Step, 0);
    let build = |scope: &Scope| Augmentation::of_generator(scope, &config, 1024, Init::normal(0.02));
    let (augmentation, _) = Params::build(Source::Seed(0), Device::Cpu, build).unwrap();
    let embeddings = random::normal(rng, &[64, 1024]);
    criterion.bench_function("conditioning augmentation/batch 64", |bencher| {
        bencher.iter(|| augmentation.forward(&embeddings, &random::normal(rng, &[64, config.condition])).divergence());
    });
}

criterion_group! {
    name = hot_loops;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(3));
    targets = training_step, sampler, conditioning_augmentation
}
criterion_main!(hot_loops);
