//! The discretised logistic mixture of PixelCNN++, for any number of colours and levels, and its native loss.
//!
//! A pixel's outputs are rows of `components` values: the mixture's logits, a mean for each colour, a log-scale for
//! each colour, then a coefficient for each (colour, earlier colour). Means and scales are in the pixel's frame: a
//! centre for each colour, then one unit, all in levels.

use tch::Tensor;

use crate::backend::simd::{Lanes, SimdBackend};

pub const LEAST_LOG_SCALE: f64 = -7.0;

#[derive(Clone, Copy)]
pub struct Mixture {
    pub components: i64,
    pub colours: i64,
    pub levels: i64,
    /// Each pixel's frame follows its neighbours, and a mean is coupled to the earlier colours' errors. Otherwise the
    /// frame makes [-1, 1] of all the levels, and a mean is coupled to their values, through a tanh.
    pub is_residual: bool,
}

impl Mixture {
    pub fn outputs(self) -> i64 {
        self.coefficient_row(self.colours, 0) * self.components
    }

    pub fn mean_row(self, colour: i64) -> i64 {
        1 + colour
    }

    pub fn log_scale_row(self, colour: i64) -> i64 {
        1 + self.colours + colour
    }

    pub fn coefficient_row(self, colour: i64, earlier: i64) -> i64 {
        1 + 2 * self.colours + colour * (colour - 1) / 2 + earlier
    }

    /// Every number of a frame that is not residual.
    pub fn half_range(self) -> f32 {
        (self.levels - 1) as f32 / 2.0
    }

    /// An earlier colour's coefficient, and what that multiplies, from its `value` and its own `mean`.
    #[inline(always)]
    pub fn coupling<S: pulp::Simd>(self, output: Lanes<S>, value: Lanes<S>, mean: Lanes<S>) -> [Lanes<S>; 2] {
        if self.is_residual { [output, value - mean] } else { [output.tanh(), value] }
    }
}

/// The values whose nats a layer's outputs are scored on.
pub struct Targets {
    pub mixture: Mixture,
    /// `[N, H, W, colours]` int64
    pub images: Tensor,
    /// `[N, H, W, colours + 1]` f32, for a residual mixture.
    pub frames: Option<Tensor>,
    /// Whether each colour gets its own nats, which then have no gradient. Otherwise the pixel gets one number.
    pub by_colour: bool,
}

impl Targets {
    pub fn nats_per_pixel(&self) -> usize {
        if self.by_colour { self.mixture.colours as usize } else { 1 }
    }
}

/// One level under one logistic. See `Mixture::component_log_probs` for its three factors.
pub struct Bin<S: pulp::Simd> {
    pub log_mass: Lanes<S>,
    /// The derivatives of `log_mass` by the bin's middle and by its half-width, both in scales.
    slopes: [Lanes<S>; 2],
}

impl<S: pulp::Simd> Bin<S> {
    /// `has_lower` and `has_upper` are positive, except for the lowest and the highest level, which take their tails.
    #[inline(always)]
    pub fn new<M: SimdBackend<Simd = S>>(
        simd: M,
        middle: Lanes<S>,
        half: Lanes<S>,
        [has_lower, has_upper]: [Lanes<S>; 2],
    ) -> Self {
        let zero = simd.splat(0.0);
        let one = simd.splat(1.0);
        let far = simd.splat(1e4);
        let edges =
            [(middle + half).where_positive_else(has_upper, far), (half - middle).where_positive_else(has_lower, far)];
        let tails = [(zero - edges[0].abs()).exp(), (zero - edges[1].abs()).exp()];
        let sums = [tails[0] + 1.0, tails[1] + 1.0];
        // 1 - e^-x, by its series where that would cancel.
        let x = half * 2.0;
        let decay = (zero - x).exp();
        let mut series = simd.splat(1.0 / 120.0);
        for term in [-1.0 / 24.0, 1.0 / 6.0, -0.5, 1.0] {
            series = series.mul_add(x, simd.splat(term));
        }
        let is_inner = has_lower.min(has_upper);
        let width = (one - decay).where_positive_else(x - 0.2, series * x).where_positive_else(is_inner, one);
        let log_mass = edges[0].min(zero) + edges[1].min(zero) + (width / (sums[0] * sums[1])).ln();
        // sigmoid(-edge)
        let upper = tails[0].where_positive_else(edges[0], one) / sums[0];
        let lower = tails[1].where_positive_else(edges[1], one) / sums[1];
        Self { log_mass, slopes: [upper - lower, upper + lower + (decay * 2.0 / width).where_positive(is_inner)] }
    }
}

/// One thread's room for the loss of a vector of pixels. Each lane is a pixel, and each entry a plane of lanes.
pub struct Loss<M: SimdBackend> {
    mixture: Mixture,
    /// The outputs, and then their gradient, in the order of a pixel's.
    outputs: Vec<f32>,
    gradient: Vec<f32>,
    /// The value of each colour, in levels, and then the frame.
    targets: Vec<f32>,
    /// By component: the log joint probability with the colours so far.
    joints: Vec<Lanes<M::Simd>>,
    /// By colour, in the frame.
    values: Vec<Lanes<M::Simd>>,
    /// By earlier colour: what `Mixture::coupling` gave for the colour and component at hand.
    couplings: Vec<[Lanes<M::Simd>; 2]>,
    nats: Vec<f32>,
}

impl<M: SimdBackend> Loss<M> {
    pub fn new(simd: M, mixture: Mixture) -> Self {
        let [components, colours, outputs] =
            [mixture.components, mixture.colours, mixture.outputs()].map(|count| count as usize);
        Self {
            mixture,
            outputs: vec![0.0; outputs * M::LANES],
            gradient: vec![0.0; outputs * M::LANES],
            targets: vec![mixture.half_range(); (2 * colours + 1) * M::LANES],
            joints: vec![simd.splat(0.0); components],
            values: vec![simd.splat(0.0); colours],
            couplings: vec![[simd.splat(0.0); 2]; colours],
            nats: vec![0.0; colours * M::LANES],
        }
    }

    /// Scores some pixels, whose outputs are rows of `sums`. If `saved` is not empty, it takes their gradient.
    #[inline(always)]
    pub fn run(
        &mut self,
        simd: M,
        sums: &mut [f32],
        (images, frames): (&[i64], &[f32]),
        nats: &mut [f32],
        saved: &mut [M::Element],
    ) {
        let colours = self.mixture.colours as usize;
        let outputs = self.mixture.outputs() as usize;
        let pixels = images.len() / colours;
        let [stride, per_pixel, frame] = [sums.len(), nats.len(), frames.len()].map(|length| length / pixels);
        for first in simd.starts(pixels) {
            let own = first..pixels.min(first + M::LANES);
            for (lane, pixel) in own.clone().enumerate() {
                let values = images[pixel * colours..][..colours].iter().map(|&value| value as f32);
                fill_lane::<M>(&mut self.outputs, lane, sums[pixel * stride..][..outputs].iter().copied());
                fill_lane::<M>(&mut self.targets, lane, values.chain(frames[pixel * frame..][..frame].iter().copied()));
            }
            match saved.is_empty() {
                true => self.score::<false>(simd, per_pixel > 1),
                false => self.score::<true>(simd, false),
            }
            for (lane, pixel) in own.enumerate() {
                read_lane::<M>(&self.nats, lane, &mut nats[pixel * per_pixel..][..per_pixel]);
                if !saved.is_empty() {
                    read_lane::<M>(&self.gradient, lane, &mut sums[pixel * stride..][..outputs]);
                }
            }
        }
        for (saved, sums) in saved.chunks_exact_mut(outputs).zip(sums.chunks_exact(stride)) {
            for at in simd.starts(outputs) {
                simd.store(&mut saved[at..], simd.load_f32(&sums[at..]));
            }
        }
    }

    #[inline(always)]
    fn score<const RECORDS: bool>(&mut self, simd: M, by_colour: bool) {
        let mixture = self.mixture;
        let Mixture { colours, levels, .. } = mixture;
        let components = self.joints.len();
        let place = |row: i64, component: usize| (row as usize * components + component) * M::LANES;
        let zero = simd.splat(0.0);
        let inverse_unit = simd.splat(1.0) / plane(simd, &self.targets, 2 * colours as usize * M::LANES);
        for k in 0..components {
            self.joints[k] = plane(simd, &self.outputs, place(0, k));
        }
        let prior = self.evidence(simd);
        let mut before = prior;
        for colour in 0..colours {
            let level = plane(simd, &self.targets, colour as usize * M::LANES);
            let value = (level - plane(simd, &self.targets, (colours + colour) as usize * M::LANES)) * inverse_unit;
            self.values[colour as usize] = value;
            let neighbours = [level, simd.splat((levels - 1) as f32) - level];
            for k in 0..components {
                let mut mean = plane(simd, &self.outputs, place(mixture.mean_row(colour), k));
                for earlier in 0..colour {
                    let [coefficient, pull] = self.coupling(simd, colour, earlier, k);
                    self.couplings[earlier as usize] = [coefficient, pull];
                    mean = coefficient.mul_add(pull, mean);
                }
                let log_scale = plane(simd, &self.outputs, place(mixture.log_scale_row(colour), k));
                let inverse_scale = (zero - log_scale.max(simd.splat(LEAST_LOG_SCALE as f32))).exp();
                let middle = (value - mean) * inverse_scale;
                let half = inverse_unit * inverse_scale * 0.5;
                let Bin { log_mass, slopes } = Bin::new(simd, middle, half, neighbours);
                self.joints[k] = self.joints[k] + log_mass;
                if !RECORDS {
                    continue;
                }
                // Of this component's own nats. Its posterior weighs them below.
                let by_mean = slopes[0] * inverse_scale;
                let by_log_scale = middle.mul_add(slopes[0], half * slopes[1]);
                let by_log_scale = by_log_scale.where_positive(log_scale - LEAST_LOG_SCALE as f32);
                set_plane(simd, &mut self.gradient, place(mixture.mean_row(colour), k), by_mean);
                set_plane(simd, &mut self.gradient, place(mixture.log_scale_row(colour), k), by_log_scale);
                for earlier in 0..colour {
                    let [coefficient, mut slope] = self.couplings[earlier as usize];
                    if mixture.is_residual {
                        let at = place(mixture.mean_row(earlier), k);
                        let by_earlier_mean = plane(simd, &self.gradient, at) - coefficient * by_mean;
                        set_plane(simd, &mut self.gradient, at, by_earlier_mean);
                    } else {
                        slope = slope * (simd.splat(1.0) - coefficient * coefficient);
                    }
                    let at = place(mixture.coefficient_row(colour, earlier), k);
                    set_plane(simd, &mut self.gradient, at, by_mean * slope);
                }
            }
            if by_colour || colour + 1 == colours {
                let after = self.evidence(simd);
                let at = if by_colour { colour as usize * M::LANES } else { 0 };
                set_plane(simd, &mut self.nats, at, before - after);
                before = after;
            }
        }
        for k in 0..if RECORDS { components } else { 0 } {
            let posterior = (self.joints[k] - before).exp();
            let share = (plane(simd, &self.outputs, place(0, k)) - prior).exp();
            set_plane(simd, &mut self.gradient, place(0, k), share - posterior);
            for row in 1..mixture.coefficient_row(colours, 0) {
                let weighed = plane(simd, &self.gradient, place(row, k)) * posterior;
                set_plane(simd, &mut self.gradient, place(row, k), weighed);
            }
        }
    }

    #[inline(always)]
    fn coupling(&self, simd: M, colour: i64, earlier: i64, component: usize) -> [Lanes<M::Simd>; 2] {
        let place = |row: i64| (row as usize * self.joints.len() + component) * M::LANES;
        let output = plane(simd, &self.outputs, place(self.mixture.coefficient_row(colour, earlier)));
        let mean = plane(simd, &self.outputs, place(self.mixture.mean_row(earlier)));
        self.mixture.coupling(output, self.values[earlier as usize], mean)
    }

    /// The log of the joints' sum.
    #[inline(always)]
    fn evidence(&self, simd: M) -> Lanes<M::Simd> {
        let mut peak = self.joints[0];
        for &joint in &self.joints[1..] {
            peak = peak.max(joint);
        }
        let mut sum = simd.splat(0.0);
        for &joint in &self.joints {
            sum = sum + (joint - peak).exp();
        }
        peak + sum.ln()
    }
}

#[inline(always)]
fn plane<M: SimdBackend>(simd: M, planes: &[f32], at: usize) -> Lanes<M::Simd> {
    simd.load_f32(&planes[at..at + M::LANES])
}

#[inline(always)]
fn set_plane<M: SimdBackend>(simd: M, planes: &mut [f32], at: usize, values: Lanes<M::Simd>) {
    simd.store_f32(&mut planes[at..at + M::LANES], values);
}

#[inline(always)]
fn fill_lane<M: SimdBackend>(planes: &mut [f32], lane: usize, values: impl Iterator<Item = f32>) {
    planes.chunks_exact_mut(M::LANES).zip(values).for_each(|(plane, value)| plane[lane % M::LANES] = value);
}

#[inline(always)]
fn read_lane<M: SimdBackend>(planes: &[f32], lane: usize, values: &mut [f32]) {
    planes.chunks_exact(M::LANES).zip(values).for_each(|(plane, value)| *value = plane[lane % M::LANES]);
}
