//! The two choosers: one takes each value from an image and writes its symbols, and the other reads them.

use std::sync::{Mutex, PoisonError};

use constriction::stream::queue::{DefaultRangeDecoder, DefaultRangeEncoder};
use constriction::stream::{Code, Decode, Encode};
use tch::{Kind, Tensor};

use super::symbols::{self, Interval, PRECISION};
use crate::backend::memory::values;
use crate::backend::simd::SimdBackend;
use crate::sample::distribution::{Chooser, Distribution, Place};

/// A symbol that waits for its turn at its image's coder.
pub struct Pending {
    image: usize,
    turn: usize,
    interval: Interval,
}

enum Levels<'a> {
    Bytes(&'a [u8]),
    Words(&'a [i32]),
}

pub struct Encoder<'a> {
    images: Levels<'a>,
    /// Values in an image.
    length: usize,
    levels: usize,
    coders: Vec<DefaultRangeEncoder>,
}

impl<'a> Encoder<'a> {
    pub fn new(images: &'a Tensor, levels: usize) -> Self {
        let count = images.size()[0] as usize;
        Self {
            images: if images.kind() == Kind::Uint8 {
                Levels::Bytes(values(images))
            } else {
                Levels::Words(values(images))
            },
            length: images.numel() / count,
            levels,
            coders: vec![DefaultRangeEncoder::new(); count],
        }
    }

    /// Each image's payload.
    pub fn finish(self) -> impl Iterator<Item = Vec<u8>> {
        self.coders.into_iter().map(sealed)
    }
}

/// Big-endian words, in the fewest bytes: the decoder supplies any zeros at the end.
fn sealed(coder: DefaultRangeEncoder) -> Vec<u8> {
    let state = Code::state(&coder);
    // The coder ends on the lowest word in its last interval. Any up to the highest would do.
    let lowest = state.lower().wrapping_add(u32::MAX.into()) >> 32;
    let room = ((state.lower().wrapping_add(state.range().get()) >> 32) as u32).wrapping_sub(lowest as u32);
    let Ok(mut words) = coder.into_compressed();
    if let Some(last) = words.last_mut() {
        let rounder = [24, 16, 8].into_iter().filter_map(|bits| last.checked_next_multiple_of(1 << bits));
        *last = rounder.into_iter().find(|word| word - *last < room).unwrap_or(*last);
    }
    let mut bytes: Vec<u8> = words.into_iter().flat_map(u32::to_be_bytes).collect();
    bytes.truncate(bytes.iter().rposition(|&byte| byte > 0).map_or(0, |last| last + 1));
    bytes
}

impl Chooser for Encoder<'_> {
    /// The values are known, so threads find their intervals in any order, and only the coding waits.
    const IS_ORDERED: bool = false;
    type Scratch = (Vec<f32>, Vec<Pending>);

    fn scratch(&self) -> Self::Scratch {
        (vec![0.0; self.levels], Vec::new())
    }

    #[inline(always)]
    fn choose<M: SimdBackend>(&self, simd: M, scratch: &mut Self::Scratch, from: Distribution, place: Place) -> usize {
        let (weights, pending) = scratch;
        let Place { image, index, turn } = place;
        let level = match self.images {
            Levels::Bytes(all) => usize::from(all[image * self.length + index]),
            Levels::Words(all) => all[image * self.length + index] as usize,
        };
        symbols::code(simd, from, weights, |split, table| {
            let part = (level - split.start) / split.stride;
            pending.push(Pending { image, turn, interval: table.interval(part) });
            part
        })
    }

    fn collect(&mut self, scratches: Vec<&mut Self::Scratch>) {
        // Each thread's symbols are in turn already, so long runs of them merge at once.
        let mut queues: Vec<&[Pending]> = scratches.iter().map(|(_, pending)| &pending[..]).collect();
        let next_turn = |queue: &&[Pending]| queue.first().map_or(usize::MAX, |symbol| symbol.turn);
        while queues.iter().any(|queue| !queue.is_empty()) {
            queues.sort_by_key(next_turn);
            let rival = queues.get(1).map_or(usize::MAX, next_turn);
            let length = queues[0].iter().take_while(|symbol| symbol.turn <= rival).count();
            for symbol in queues[0].split_off(..length).expect("a part of the queue") {
                let coder = &mut self.coders[symbol.image];
                Encode::<PRECISION>::encode_symbol(coder, (), symbol.interval).expect("a vector takes any word");
            }
        }
        scratches.into_iter().for_each(|(_, pending)| pending.clear());
    }
}

/// One image's decoder, on cache lines of its own. One thread uses it at a time, so its lock is always free.
#[repr(align(128))]
struct Own(Mutex<DefaultRangeDecoder>);

pub struct Decoder {
    levels: usize,
    coders: Vec<Own>,
}

impl Decoder {
    pub fn new(payloads: &[&[u8]], levels: usize) -> Self {
        let word = |bytes: &[u8]| u32::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        let coder = |payload: &&[u8]| {
            let Ok(coder) = DefaultRangeDecoder::from_compressed(Vec::from_iter(payload.chunks(4).map(word)));
            Own(Mutex::new(coder))
        };
        Self { levels, coders: payloads.iter().map(coder).collect() }
    }
}

impl Chooser for Decoder {
    const IS_ORDERED: bool = true;
    type Scratch = Vec<f32>;

    fn scratch(&self) -> Vec<f32> {
        vec![0.0; self.levels]
    }

    #[inline(always)]
    fn choose<M: SimdBackend>(&self, simd: M, weights: &mut Vec<f32>, from: Distribution, place: Place) -> usize {
        let mut coder = self.coders[place.image].0.lock().unwrap_or_else(PoisonError::into_inner);
        // Bytes that no encoder wrote give some image, which then fails its checksum.
        symbols::code(simd, from, weights, |_, table| {
            Decode::<PRECISION>::decode_symbol(&mut *coder, table).unwrap_or(0)
        })
    }
}
