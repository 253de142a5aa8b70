use std::collections::HashMap;
use std::path::Path;

use rand::Rng;
use tch::{Device, Kind, Tensor};

use super::stream::{self, Header, ModelFacts};
use super::{Codec, fingerprint};
use crate::backend::simd::{InstructionSet, instruction_sets};
use crate::checkpoint::Checkpoint;
use crate::model::Model;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::conditioning::Conditions;
use crate::pixelcnn::score::Detail;
use crate::random::{self, Purpose};
use crate::sample::tests::{CASES, IMAGES, random_model};
use crate::sample::{Request, Sampler, SamplingOptions};

#[test]
fn every_instruction_set_writes_the_same_bytes_and_reads_them_back() {
    for case in 0..CASES {
        let rng = &mut random::stream(case, Purpose::Step, 0);
        let (model, conditions) = random_model(case, rng);
        let Ok(codec) = Codec::new(&model.network, fingerprint(&model.params)) else {
            assert!(model.config.spatial);
            continue;
        };
        let on = |arch| Sampler::on(&model.network, model.config.size(), Some(InstructionSet::Float(arch))).unwrap();
        let samplers: Vec<Sampler> = instruction_sets().into_iter().map(on).collect();
        let options = SamplingOptions::new(1.0, None).unwrap();
        let request =
            Request { count: IMAGES, seed: case, options, conditions: &conditions, known: None, recorder: &|| None };
        let images = samplers[1].sample(&model.network, &request, |_| Ok(())).unwrap();
        // The last image is as unlikely as noise is.
        images
            .get(-1)
            .copy_(&random::integers(rng, images.get(0).numel() as i64, model.config.levels).view_as(&images.get(0)));

        let streams = codec.compress(&samplers[0], &images, &conditions, |_| Ok(())).unwrap();
        for sampler in &samplers[1..] {
            assert_eq!(codec.compress(sampler, &images, &conditions, |_| Ok(())).unwrap(), streams, "case {case}");
            let streams: Vec<&[u8]> = streams.iter().map(Vec::as_slice).collect();
            assert_eq!(codec.decompress(sampler, &streams, &conditions, |_| Ok(())).unwrap(), images, "case {case}");
        }
        let nats: Tensor = -model.network.score(&images, &conditions, Detail::Images, |_| Ok(())).unwrap();
        let ideal = nats.to_kind(Kind::Double).double_value(&[0]) / std::f64::consts::LN_2 / 8.0;
        assert!(
            (ideal..ideal + 16.0).contains(&(streams[0].len() as f64)),
            "case {case}: {} for {ideal}",
            streams[0].len()
        );
    }
}

/// Python's tests read these too. Here they need no Python, and so can be run for another processor under emulation.
#[test]
fn every_instruction_set_writes_and_reads_the_stored_streams() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/streams");
    let stored: HashMap<String, Tensor> = Tensor::read_npz(folder.join("streams.npz")).unwrap().into_iter().collect();
    let cases: Vec<&str> = stored.keys().filter_map(|name| name.strip_suffix("/stream")).collect();
    assert_eq!(cases.len(), 8);
    for case in cases {
        let (name, _) = case.split_once('/').unwrap();
        let checkpoint = Checkpoint::load(&folder.join(format!("{name}.safetensors"))).unwrap();
        let model = Model::<PixelCnn>::from_checkpoint(&checkpoint, Device::Cpu).unwrap();
        let codec = Codec::new(&model.network, fingerprint(&model.params)).unwrap();
        let image = &stored[&format!("{case}/image")];
        let stream = Vec::<u8>::try_from(&stored[&format!("{case}/stream")]).unwrap();
        let conditions = match stored.get(&format!("{case}/condition")) {
            None => Conditions::None,
            Some(classes) if classes.dim() == 1 => Conditions::Values(classes.shallow_clone()),
            Some(values) => Conditions::Values(values.to_kind(Kind::Float)),
        };
        let size = model.config.check_images(image).unwrap();
        for arch in instruction_sets() {
            let sampler = Sampler::on(&model.network, size, Some(InstructionSet::Float(arch))).unwrap();
            assert_eq!(codec.compress(&sampler, image, &conditions, |_| Ok(())).unwrap(), [&stream[..]], "{case}");
            assert_eq!(&codec.decompress(&sampler, &[&stream], &conditions, |_| Ok(())).unwrap(), image, "{case}");
        }
    }
}

const MODEL: ModelFacts = ModelFacts { fingerprint: 0x1234, colours: 3, classes: 300 };

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    let header = Header { size: [200, 70], class: 299, checksum: 7 };
    let whole = stream::write(header, b"some payload", MODEL);
    assert_eq!(stream::read(&whole, MODEL).unwrap(), (header, &b"some payload"[..]));
    assert!((0..whole.len()).all(|length| stream::read(&whole[..length], MODEL).is_err()));
    for bit in 0..8 * whole.len() {
        let mut flipped = whole.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(stream::read(&flipped, MODEL).is_err(), "bit {bit}");
    }
}

/// Random bytes behind a right version, model and checksum, so that they reach the whole parser.
#[test]
fn fuzzed_headers_never_panic_or_claim_more_than_their_bytes_allow() {
    let rng = &mut random::stream(0, Purpose::Step, 0);
    let mut accepted = 0;
    for _ in 0..200_000 {
        let mut bytes = vec![0xb1, 0x34, 0x12];
        bytes.extend((0..rng.random_range(0..16)).map(|_| rng.random::<u8>()));
        bytes.extend(crc::Crc::<u16>::new(&crc::CRC_16_IBM_3740).checksum(&bytes).to_le_bytes());
        if let Ok((Header { size: [height, width], class, .. }, _)) = stream::read(&bytes, MODEL) {
            assert!((1..=bytes.len() as i64 * 65_536).contains(&(height * width * 3)) && class < 300);
            accepted += 1;
        }
    }
    assert!(accepted > 1000);
}
