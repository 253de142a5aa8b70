//! Every back end against a full forward pass on the image that it sampled: each value must be the one that its noise
//! selects from the model's distribution.

use rand::Rng;
use rand::seq::IndexedRandom;
use tch::{Device, Kind, Tensor};

use super::{Request, Sampler, SamplingOptions, noise, tensor::weights};
use crate::backend::simd::{InstructionSet, instruction_sets};
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::params::Source;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::conditioning::Conditions;
use crate::pixelcnn::config::{Arch, Condition, Config, Head};
use crate::random::{self, Purpose, Stream};

pub const IMAGES: i64 = 3;
/// The cases after these have large images.
const SMALL_CASES: u64 = 60;
pub const CASES: u64 = SMALL_CASES + 12;

pub fn random_model(case: u64, rng: &mut Stream) -> (Model<PixelCnn>, Conditions) {
    let [height, width, colours] = [11, 14, 4].map(|most| rng.random_range(1..=most));
    let [height, width] = if case >= SMALL_CASES { [height + 15, width + 130] } else { [height, width] };
    let residual = case % 4 == 1;
    let (condition, conditions) = match rng.random_range(0..4) {
        0 => (Condition::None, Conditions::None),
        1 => (
            Condition::Classes { labels: vec![0.into(), 1.into()] },
            Conditions::Values(random::integers(rng, IMAGES, 2)),
        ),
        2 => (Condition::Vector { size: 5, units: None }, Conditions::Values(random::normal(rng, &[IMAGES, 5]))),
        _ => (
            Condition::Map { channels: 2, units: None, categories: None, labels: Vec::new() },
            Conditions::Values(random::normal(rng, &[IMAGES, height, width, 2])),
        ),
    };
    let levels = *[2, 5, 256, 300].choose(rng).unwrap();
    let config = Config {
        arch: [Arch::Masked, Arch::SingleStack, Arch::Gated][case as usize % 3],
        head: [Head::Softmax, Head::Logistic][case as usize % 2],
        height,
        width,
        colours,
        levels,
        channels: rng.random_range(colours..40),
        layers: rng.random_range(1..4),
        kernel: *[3, 5, 7].choose(rng).unwrap(),
        dilations: vec![1, rng.random_range(1..4)],
        head_channels: *[0, 19].choose(rng).unwrap(),
        mixtures: rng.random_range(1..11),
        embedding: if residual { 0 } else { rng.random_range(i64::from(levels > 256)..4) },
        residual,
        dropout: 0.0,
        spatial: condition.vector_size().is_some() && rng.random(),
        condition,
        preparation: None,
    };
    let model = Model::<PixelCnn>::new(config, Source::Seed(case), Device::Cpu).unwrap();
    // Weights that start at zero or one would hide mistakes.
    for mut tensor in model.params.under("").into_values() {
        tensor += (random::uniform(rng, &tensor.size()) - 0.5) * (1.0 + tensor.abs()) * 0.2;
    }
    (model, conditions)
}

#[test]
fn every_back_end_draws_from_the_distribution_of_a_full_forward_pass() {
    for case in 0..CASES {
        let rng = &mut random::stream(case, Purpose::Step, 0);
        let (Model { network: model, config, .. }, conditions) = random_model(case, rng);
        let Config { height, width, colours, levels, .. } = config;
        let (temperature, top_k) = *[(1.0, None), (1.0, None), (0.6, None), (1.3, Some(3))].choose(rng).unwrap();
        let options = SamplingOptions::new(temperature, top_k).unwrap();
        let shape = [IMAGES, height, width, colours];
        let given = random::integers(rng, shape.iter().product(), levels).view(shape);
        let known = random::uniform(rng, &shape).lt(if case % 5 == 0 { 0.4 } else { 0.0 });
        let request = Request {
            count: IMAGES,
            seed: case,
            options,
            conditions: &conditions,
            known: Some((&given, &known)),
            recorder: &|| None,
        };
        let conditioning = model.conditioner.evaluate(&conditions, 0..IMAGES, Kind::Float).unwrap();
        let noise = noise(case, 0..IMAGES, [height, width, colours]);

        let isas = instruction_sets().into_iter().map(|arch| Some(InstructionSet::Float(arch))).chain([None]);
        let samplers = isas.map(|isa| Sampler::on(&model, config.size(), isa).unwrap());
        #[cfg(target_os = "linux")]
        let samplers = samplers.chain([false, true].map(|backwards| {
            let threads = if case % 29 == 1 { 512 } else { [1, 7, 12, 48][case as usize / 6 % 4] };
            let source = super::persistent::SOURCE;
            let program = crate::backend::cuda::on_host::OnHost { source, threads: Some(threads), backwards };
            Sampler::persistent(&model, config.size(), std::sync::Arc::new(program)).unwrap()
        }));
        // A large image differs only for the native back end, and the portable one is slow.
        let samplers: Vec<Sampler> =
            if case < SMALL_CASES { samplers.collect() } else { samplers.skip(1).take(1).collect() };
        for sampler in samplers {
            let images = sampler.sample(&model, &request, |_| Ok(())).unwrap().to_kind(Kind::Int64);
            assert_eq!(images.masked_select(&known), given.masked_select(&known), "case {case}");
            let logits = model.logits(&images, &conditioning, Mode::evaluation(Kind::Float), None);
            let weights = weights(&logits, options).to_kind(Kind::Double);
            let shares = &weights / weights.sum_dim_intlist(-1, true, None);
            let own = |all: &Tensor| all.gather(-1, &images.unsqueeze(-1), false).squeeze_dim(-1);
            let upper = own(&shares.cumsum(-1, Kind::Double));
            // Where the k-th and the next likeliest value tie within rounding, top-k may keep either.
            let ranked = logits.sort(-1, true).0;
            let is_tie =
                top_k.filter(|&k| k < levels).map(|k| (ranked.select(-1, k - 1) - ranked.select(-1, k)).lt(1e-5));
            let exempt = is_tie.map_or(known.shallow_clone(), |is_tie| is_tie.logical_or(&known));
            let outside = (&noise - &upper)
                .maximum(&(&upper - own(&shares) - &noise))
                .masked_fill(&exempt, 0.0)
                .max()
                .double_value(&[]);
            assert!(outside < 2e-5, "case {case}: {outside}");
        }
    }
}

#[test]
fn an_error_from_the_progress_callback_stops_sampling() {
    let (model, conditions) = random_model(0, &mut random::stream(0, Purpose::Step, 0));
    let request = Request {
        count: IMAGES,
        seed: 0,
        options: SamplingOptions::new(1.0, None).unwrap(),
        conditions: &conditions,
        known: None,
        recorder: &|| None,
    };
    let sampler = Sampler::native(&model.network, model.config.size()).unwrap();
    let outcome = sampler.sample(&model.network, &request, |_| Err(crate::Error::Interrupted));
    assert!(matches!(outcome, Err(crate::Error::Interrupted)));
}
