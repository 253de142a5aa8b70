//! A stream's bytes. Numbers are little-endian, and those marked * take 7 bits a byte, as in LEB128.
//!
//! | version: 1 | model: 2 | height*, width* | class*, if the model has classes | pixels' CRC: 4 | payload | CRC: 2 |

use crc::{CRC_16_IBM_3740, CRC_32_ISO_HDLC, Crc, Table};

use crate::error::{Error, Result, ensure, invalid};

pub static CRC_32: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
static CRC_16: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_3740);

/// The first byte's high half marks a stream, and its low half is the format version.
const MARK: u8 = 0xb0;
const VERSION: u8 = 1;
/// A shorter stream is padded, so that a few bytes can never claim a vast image.
const MOST_VALUES_A_BYTE: i64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub size: [i64; 2],
    /// Its index, or 0 for a model without classes.
    pub class: i64,
    /// Of the pixels: bytes, or little-endian int32 above 256 levels.
    pub checksum: u32,
}

/// What a stream's layout and checks depend on.
#[derive(Clone, Copy)]
pub struct ModelFacts {
    pub fingerprint: u16,
    pub colours: i64,
    pub classes: usize,
}

fn least_length([height, width]: [i64; 2], model: ModelFacts) -> usize {
    (height * width * model.colours / MOST_VALUES_A_BYTE) as usize
}

/// Zeros after a payload do not change what it decodes to.
pub fn write(header: Header, payload: &[u8], model: ModelFacts) -> Vec<u8> {
    let mut bytes = vec![MARK | VERSION];
    bytes.extend(model.fingerprint.to_le_bytes());
    for mut number in header.size.into_iter().chain((model.classes > 0).then_some(header.class)) {
        while number >= 0x80 {
            bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        bytes.push(number as u8);
    }
    bytes.extend(header.checksum.to_le_bytes());
    bytes.extend(payload);
    bytes.resize(bytes.len().max(least_length(header.size, model)), 0);
    bytes.extend(CRC_16.checksum(&bytes).to_le_bytes());
    bytes
}

fn damaged() -> Error {
    invalid!("the stream is cut short or damaged")
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
    *bytes = rest;
    Ok(*taken)
}

/// Of at most three bytes.
fn take_number(bytes: &mut &[u8]) -> Result<i64> {
    let mut number = 0;
    for shift in [0, 7, 14] {
        let [byte] = take(bytes)?;
        number |= i64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(damaged())
}

/// The header and the payload.
pub fn read(stream: &[u8], model: ModelFacts) -> Result<(Header, &[u8])> {
    let (body, checksum) = stream.split_last_chunk().ok_or_else(damaged)?;
    let mut rest = body;
    let [first] = take(&mut rest)?;
    ensure!(first & 0xf0 == MARK, "it is no pixelrs stream, or its first byte is damaged");
    ensure!(
        first & 0x0f == VERSION,
        "the stream is damaged, or has format version {} where this release reads {VERSION}: upgrade pixelrs",
        first & 0x0f
    );
    if CRC_16.checksum(body) != u16::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    ensure!(u16::from_le_bytes(take(&mut rest)?) == model.fingerprint, "the stream was compressed by another model");
    let size = [take_number(&mut rest)?, take_number(&mut rest)?];
    let class = if model.classes > 0 { take_number(&mut rest)? } else { 0 };
    let checksum = u32::from_le_bytes(take(&mut rest)?);
    ensure!(
        !size.contains(&0) && body.len() >= least_length(size, model),
        "the stream is damaged: {} bytes cannot hold an image of {}x{}",
        stream.len(),
        size[0],
        size[1]
    );
    ensure!((class as usize) < model.classes.max(1), "the stream is damaged: the model has no class {class}");
    Ok((Header { size, class, checksum }, rest))
}
