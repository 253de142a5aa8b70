//! SIMD chosen at run time. A kernel is written once over `SimdBackend`: an instruction set with a storage type.
//!
//! Vector code is fast only when inlined into `SimdBackend::vectorize`, hence `inline(always)` throughout.

use std::ops::{Add, Div, Mul, Sub};

use pulp::{Arch, Simd, WithSimd};
use tch::Kind;

use super::memory::Element;

/// A vector of floats.
#[derive(Clone, Copy)]
pub struct Lanes<S: Simd>(S, S::f32s);

macro_rules! operator {
    ($name:ident, $method:ident, $simd:ident) => {
        impl<S: Simd> $name for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$simd(self.1, other.1))
            }
        }
        impl<S: Simd> $name<f32> for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.splat(other))
            }
        }
    };
}
operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn splat(self, value: f32) -> Self {
        Self(self.0, self.0.splat_f32s(value))
    }

    /// Always fused, so that every instruction set gives the same bits.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.mul_add_f32s(self.1, factor.1, addend.1))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        // x86 returns the second operand on NaN, so a NaN in `self` survives.
        Self(self.0, self.0.max_f32s(other.1, self.1))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min_f32s(other.1, self.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    /// `self` where `test` is positive, else zero.
    #[inline(always)]
    pub fn where_positive(self, test: Self) -> Self {
        self.where_positive_else(test, self.splat(0.0))
    }

    #[inline(always)]
    pub fn where_positive_else(self, test: Self, other: Self) -> Self {
        let simd = self.0;
        Self(simd, simd.select_f32s(simd.greater_than_f32s(test.1, self.splat(0.0).1), self.1, other.1))
    }

    /// The natural logarithm of positive, normal numbers.
    #[inline(always)]
    pub fn ln(self) -> Self {
        const SQRT_HALF: u32 = 0x3f35_04f3;
        // With an integer in its low bits, this is 2^23 plus that integer.
        const INTEGERS: f32 = 8_388_608.0;
        let simd = self.0;
        // self = mantissa * 2^exponent, with the mantissa from sqrt(1/2) to sqrt(2).
        let bits = simd.add_u32s(simd.transmute_u32s_f32s(self.1), simd.splat_u32s(1f32.to_bits() - SQRT_HALF));
        let exponent = simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(23));
        let exponent = simd.transmute_f32s_u32s(simd.or_u32s(exponent, simd.splat_u32s(INTEGERS.to_bits())));
        let mantissa = simd.add_u32s(simd.and_u32s(bits, simd.splat_u32s(0x007f_ffff)), simd.splat_u32s(SQRT_HALF));
        let mantissa = Self(simd, simd.transmute_f32s_u32s(mantissa));
        // ln(m) = 2 atanh((m - 1) / (m + 1))
        let ratio = (mantissa - 1.0) / (mantissa + 1.0);
        let mut series = self.splat(2.0 / 9.0);
        for term in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
            series = series.mul_add(ratio * ratio, self.splat(term));
        }
        (Self(simd, exponent) - (INTEGERS + 127.0)).mul_add(self.splat(std::f32::consts::LN_2), series * ratio)
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        let decay = (self * -2.0).exp();
        (self.splat(1.0) - decay) / (decay + 1.0)
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// e^x, with x clamped to [-40, 40] so that products of two stay clear of overflow and subnormals.
    #[inline(always)]
    pub fn exp(self) -> Self {
        self.exp_from(0)
    }

    /// As `exp`, leaving out the series' `skipped` smallest terms. None is exact in fp32, and two in bf16.
    #[inline(always)]
    fn exp_from(self, skipped: usize) -> Self {
        // Adding this rounds to an integer n, and leaves n + 127, the exponent bits of 2^n, at the low end.
        const ROUND: f32 = 12_582_912.0 + 127.0;
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        const TERMS: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let simd = self.0;
        let x = Self(simd, simd.min_f32s(self.splat(40.0).1, self.1)).max(self.splat(-40.0));
        let rounded = x.mul_add(self.splat(std::f32::consts::LOG2_E), self.splat(ROUND));
        let n = rounded - ROUND;
        let rest = n.mul_add(self.splat(-LN_2[1]), n.mul_add(self.splat(-LN_2[0]), x));
        let mut series = self.splat(TERMS[skipped]);
        for &term in &TERMS[skipped + 1..] {
            series = series.mul_add(rest, self.splat(term));
        }
        let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded.1), simd.splat_u32s(23));
        series * Self(simd, simd.transmute_f32s_u32s(power))
    }
}

/// Loads take the first lanes of a slice and fill the rest with zeros; stores write as many lanes as fit.
pub trait SimdBackend: Copy + Send + Sync {
    type Simd: Simd;
    /// How activations are stored. Sums are always f32.
    type Element: Element;
    const LANES: usize = Self::Simd::F32_LANES;
    /// Elements in a 32-bit word, the unit that `dot` multiplies.
    const PER_WORD: usize = 4 / size_of::<Self::Element>();

    /// pulp's proof that the processor has the instructions.
    fn token(self) -> Self::Simd;
    /// Runs `work` with this back end's instructions enabled.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn load(self, source: &[Self::Element]) -> Lanes<Self::Simd>;
    fn store(self, target: &mut [Self::Element], values: Lanes<Self::Simd>);
    /// Words whose elements come from `first` and, where a word holds two, `second`.
    fn words(self, first: &[Self::Element], second: &[Self::Element]) -> Lanes<Self::Simd>;
    /// `sum` plus the dot product of each pair of words.
    fn dot(self, a: Lanes<Self::Simd>, b: Lanes<Self::Simd>, sum: Lanes<Self::Simd>) -> Lanes<Self::Simd>;

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes<Self::Simd> {
        Lanes(self.token(), self.token().splat_f32s(value))
    }

    #[inline(always)]
    fn load_f32(self, source: &[f32]) -> Lanes<Self::Simd> {
        match source.get(..Self::LANES) {
            Some(full) => Lanes(self.token(), bytemuck::pod_read_unaligned(bytemuck::cast_slice(full))),
            None if source.is_empty() => self.splat(0.0),
            None => Lanes(self.token(), self.token().partial_load_f32s(source)),
        }
    }

    #[inline(always)]
    fn store_f32(self, target: &mut [f32], values: Lanes<Self::Simd>) {
        match target.get_mut(..Self::LANES) {
            Some(full) => full.copy_from_slice(bytemuck::cast_slice(&[values.1])),
            None => self.token().partial_store_f32s(target, values.1),
        }
    }

    /// e^x, as exactly as an element can hold it.
    #[inline(always)]
    fn exp(self, x: Lanes<Self::Simd>) -> Lanes<Self::Simd> {
        x.exp_from(2 * (Self::PER_WORD - 1))
    }

    /// Where each vector of a `count`-long slice starts.
    #[inline(always)]
    fn starts(self, count: usize) -> impl Iterator<Item = usize> {
        (0..count.div_ceil(Self::LANES)).map(|vector| vector * Self::LANES)
    }
}

/// f32 storage, on any instruction set.
#[derive(Clone, Copy)]
pub struct Float<S>(pub S);

impl<S: Simd> SimdBackend for Float<S> {
    type Simd = S;
    type Element = f32;

    #[inline(always)]
    fn token(self) -> S {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }

    #[inline(always)]
    fn load(self, source: &[f32]) -> Lanes<S> {
        self.load_f32(source)
    }

    #[inline(always)]
    fn store(self, target: &mut [f32], values: Lanes<S>) {
        self.store_f32(target, values);
    }

    #[inline(always)]
    fn words(self, first: &[f32], _: &[f32]) -> Lanes<S> {
        self.load_f32(first)
    }

    #[inline(always)]
    fn dot(self, a: Lanes<S>, b: Lanes<S>, sum: Lanes<S>) -> Lanes<S> {
        a.mul_add(b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
mod brain {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use half::bf16;
    use pulp::{bytemuck::cast, x86::V4};

    use super::{Lanes, SimdBackend};

    /// bf16 storage on AVX-512, whose dot product does two multiplications a lane.
    /// A value proves that the processor has the instructions, which makes the intrinsics below safe.
    #[derive(Clone, Copy)]
    pub struct Bf16(V4);

    impl Bf16 {
        pub fn detect() -> Option<Self> {
            if is_x86_feature_detected!("avx512bf16") { V4::try_new().map(Self) } else { None }
        }

        /// Each element in the low half of a lane.
        #[inline(always)]
        fn widen(self, source: &[bf16]) -> __m512i {
            // SAFETY: only lanes inside `source` are read.
            unsafe {
                _mm512_cvtepu16_epi32(match source.len() {
                    16.. => _mm256_loadu_epi16(source.as_ptr().cast()),
                    // An empty slice may dangle, and masking out an unmapped address is very slow.
                    0 => _mm256_setzero_si256(),
                    count => _mm256_maskz_loadu_epi16((1 << count) - 1, source.as_ptr().cast()),
                })
            }
        }
    }

    impl SimdBackend for Bf16 {
        type Simd = V4;
        type Element = bf16;

        #[inline(always)]
        fn token(self) -> V4 {
            self.0
        }

        #[inline(always)]
        fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16,bmi1,bmi2,lzcnt,fma")]
            fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            unsafe { enabled(work) }
        }

        #[inline(always)]
        fn load(self, source: &[bf16]) -> Lanes<V4> {
            Lanes(self.0, cast(unsafe { _mm512_slli_epi32::<16>(self.widen(source)) }))
        }

        #[inline(always)]
        fn store(self, target: &mut [bf16], values: Lanes<V4>) {
            // SAFETY: only lanes inside `target` are written.
            unsafe {
                let narrow = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(cast(values.1)));
                match target.len() {
                    16.. => _mm256_storeu_epi16(target.as_mut_ptr().cast(), narrow),
                    count => _mm256_mask_storeu_epi16(target.as_mut_ptr().cast(), (1 << count) - 1, narrow),
                }
            }
        }

        #[inline(always)]
        fn words(self, first: &[bf16], second: &[bf16]) -> Lanes<V4> {
            Lanes(self.0, cast(unsafe { _mm512_or_si512(self.widen(first), cast(self.load(second).1)) }))
        }

        #[inline(always)]
        fn dot(self, a: Lanes<V4>, b: Lanes<V4>, sum: Lanes<V4>) -> Lanes<V4> {
            unsafe {
                let (a, b) = (transmute::<__m512, __m512bh>(cast(a.1)), transmute::<__m512, __m512bh>(cast(b.1)));
                Lanes(self.0, cast(_mm512_dpbf16_ps(cast(sum.1), a, b)))
            }
        }
    }
}

/// Work that runs on any SIMD back end.
pub trait Kernel {
    type Output;
    fn run<M: SimdBackend>(self, simd: M) -> Self::Output;
}

/// A SIMD back end picked at run time.
#[derive(Clone, Copy)]
pub enum InstructionSet {
    Float(Arch),
    #[cfg(target_arch = "x86_64")]
    Bf16(brain::Bf16),
}

/// The widest vectors that torch's own kernels use, so that `ATEN_CPU_CAPABILITY` caps both.
fn allowed_arch() -> Arch {
    #[cfg(target_arch = "x86_64")]
    match super::shim::cpu_capability() {
        "AVX2" => return pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
        "DEFAULT" | "NO AVX" => return Arch::Scalar,
        _ => {}
    }
    Arch::new()
}

/// Whether the bf16 kernels beat the f32 ones. AMD's `VDPBF16PS` has twice the rate of f32, and Intel's as little as half.
pub fn is_bf16_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    let is_amd = raw_cpuid::CpuId::new().get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD");
    #[cfg(not(target_arch = "x86_64"))]
    let is_amd = false;
    is_amd && InstructionSet::best(Kind::BFloat16).is_some()
}

impl InstructionSet {
    /// The fastest instruction set for `kind`, if this processor has one.
    pub fn best(kind: Kind) -> Option<Self> {
        match (kind, allowed_arch()) {
            (Kind::Float, arch) => Some(Self::Float(arch)),
            #[cfg(target_arch = "x86_64")]
            (Kind::BFloat16, Arch::V4(_)) => brain::Bf16::detect().map(Self::Bf16),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(_) | Self::Float(Arch::V4(_)) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Float(Arch::V3(_)) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Float(Arch::Neon(_)) => "NEON",
            Self::Float(_) => "scalar",
        }
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        struct OnFloats<K>(K);
        impl<K: Kernel> WithSimd for OnFloats<K> {
            type Output = K::Output;
            fn with_simd<S: Simd>(self, simd: S) -> K::Output {
                self.0.run(Float(simd))
            }
        }
        match self {
            Self::Float(arch) => arch.dispatch(OnFloats(kernel)),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(simd) => kernel.run(simd),
        }
    }
}

/// Every instruction set that this processor can run, the portable one included.
#[cfg(test)]
pub fn instruction_sets() -> Vec<Arch> {
    #[cfg(target_arch = "x86_64")]
    let narrower = pulp::x86::V3::try_new().map(Arch::V3);
    #[cfg(not(target_arch = "x86_64"))]
    let narrower = None;
    [Arch::Scalar, Arch::new()].into_iter().chain(narrower).collect()
}
