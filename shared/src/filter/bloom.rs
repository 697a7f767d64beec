//! A Bloom filter with RedisBloom's hashing, stored in RedisBloom's dump layout.

use std::f64::consts::LN_2;
use std::ops::{BitAnd, Range};

use fastdivide::DividerU64;
use murmur2::murmur64a;

use crate::reader::{FormatError, Reader, require};

const SEED: u64 = 0xc6a4_a793_5bd1_e995;
/// RedisBloom's flags for 64-bit hashing with an unrounded size; others probe differently.
const SCALING: u32 = 5;
const NONSCALING: u32 = 13;
const GROWTH: u32 = 2;
/// Far above any real filter's, and low enough that a forged header can't stall a lookup.
const MAX_LAYERS: u32 = 64;
const MAX_HASHES: u32 = 256;
/// These probes' cache misses overlap, and they rule out so many absent keys that the next branch is predictable.
const BRANCHLESS_PROBES: usize = 4;

/// The header offsets of the total item count and of the first layer's item count.
const ITEM_COUNT_OFFSETS: [usize; 2] = [0, 36];

/// The bit count and hash count of one layer, which determine the bits that an item sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BloomShape {
    bits: u64,
    hashes: u32,
    /// Divides by `bits`. A hardware division for each probe would be most of an insert's time.
    divider: DividerU64,
}

impl BloomShape {
    /// The first layer that `BF.RESERVE error_rate capacity` makes.
    pub fn new(capacity: u64, error_rate: f64) -> Self {
        let per_item = compute_bits_per_item(error_rate);
        let bits = ((capacity as f64 * per_item) as u64).max(1).next_multiple_of(64);
        Self::with_counts(bits, (LN_2 * per_item).ceil() as u32)
    }

    fn with_counts(bits: u64, hashes: u32) -> Self {
        Self { bits, hashes, divider: DividerU64::divide_by(bits) }
    }

    pub fn get_size_bytes(self) -> usize {
        (self.bits / 8) as usize
    }

    /// Returns the bits for `item`, each as a byte index and a mask.
    fn get_probes(self, item: &[u8]) -> impl Iterator<Item = (usize, u8)> + use<> {
        let a = murmur64a(item, SEED);
        let b = murmur64a(item, a);
        (0..u64::from(self.hashes)).map(move |i| {
            let hash = a.wrapping_add(i.wrapping_mul(b));
            let bit = hash - self.divider.divide(hash) * self.bits;
            ((bit / 8) as usize, 1 << (bit % 8))
        })
    }
}

/// RedisBloom gives the first layer half of `error_rate`, and reserves the rest for later layers.
fn compute_bits_per_item(error_rate: f64) -> f64 {
    -(error_rate / 2.0).ln() / (LN_2 * LN_2)
}

#[derive(Debug)]
pub struct Bloom {
    pub(super) dump: Vec<u8>,
    /// Never empty.
    layers: Vec<(BloomShape, Range<usize>)>,
}

impl Bloom {
    pub fn new(capacity: u64, error_rate: f64) -> Self {
        let shape = BloomShape::new(capacity, error_rate);
        let mut dump = [
            &0_u64.to_le_bytes()[..],
            &1_u32.to_le_bytes(),
            &SCALING.to_le_bytes(),
            &GROWTH.to_le_bytes(),
            &(shape.bits / 8).to_le_bytes(),
            &shape.bits.to_le_bytes(),
            &0_u64.to_le_bytes(),
            &(error_rate / 2.0).to_le_bytes(),
            &compute_bits_per_item(error_rate).to_le_bytes(),
            &shape.hashes.to_le_bytes(),
            &capacity.to_le_bytes(),
            &[0],
        ]
        .concat();
        let bits = dump.len()..dump.len() + shape.get_size_bytes();
        dump.resize(bits.end, 0);
        Self { dump, layers: vec![(shape, bits)] }
    }

    pub(super) fn from_dump(dump: Vec<u8>) -> Result<Self, FormatError> {
        let mut reader = Reader(&dump);
        let (_items, layer_count, options, _growth) =
            (reader.read_u64()?, reader.read_u32()?, reader.read_u32()?, reader.read_u32()?);
        require(matches!(options, SCALING | NONSCALING), "unsupported Bloom filter hash options")?;
        require((1..=MAX_LAYERS).contains(&layer_count), "layer count out of range")?;
        let shapes = (0..layer_count).map(|_| read_shape(&mut reader)).collect::<Result<Vec<_>, _>>()?;

        let bytes = shapes.iter().fold(0_u64, |sum, shape| sum.saturating_add(shape.bits / 8));
        require(bytes == reader.0.len() as u64, "layer sizes don't match the dump length")?;
        let (mut layers, mut start) = (Vec::new(), dump.len() - reader.0.len());
        for shape in shapes {
            layers.push((shape, start..start + shape.get_size_bytes()));
            start += shape.get_size_bytes();
        }
        Ok(Self { layers, dump })
    }

    pub(super) fn split_dump(&self) -> Vec<&[u8]> {
        let header = &self.dump[..self.layers[0].1.start];
        [header].into_iter().chain(self.layers.iter().map(|(_, bits)| &self.dump[bits.clone()])).collect()
    }

    pub(super) fn contains(&self, item: &[u8]) -> bool {
        self.layers.iter().any(|(shape, bits)| {
            let mut probes =
                shape.get_probes(item).map(|(byte, mask)| self.dump[bits.start + byte] & mask != 0);
            let are_first_set = probes.by_ref().take(BRANCHLESS_PROBES).fold(true, BitAnd::bitand);
            are_first_set && probes.all(|is_set| is_set)
        })
    }

    /// Adds no layer when full: a new generation replaces the filter well before that.
    pub(super) fn insert(&mut self, item: &[u8]) {
        let (shape, bits) = &self.layers[self.layers.len() - 1];
        for (byte, mask) in shape.get_probes(item) {
            self.dump[bits.start + byte] |= mask;
        }
        for offset in ITEM_COUNT_OFFSETS {
            if let Some(count) = self.dump[offset..].first_chunk_mut() {
                *count = u64::from_le_bytes(*count).wrapping_add(1).to_le_bytes();
            }
        }
    }
}

fn read_shape(reader: &mut Reader) -> Result<BloomShape, FormatError> {
    let (bytes, bits) = (reader.read_u64()?, reader.read_u64()?);
    let (_items, _error, _bits_per_item) = (reader.read_u64()?, reader.read_u64()?, reader.read_u64()?);
    let (hashes, _capacity, [power_of_two]) = (reader.read_u32()?, reader.read_u64()?, reader.read_bytes()?);
    require(power_of_two == 0, "unsupported power-of-two Bloom filter size")?;
    require(
        bits > 0 && bytes.checked_mul(8) == Some(bits),
        "a layer's bit count doesn't match its byte count",
    )?;
    require((1..=MAX_HASHES).contains(&hashes), "hash count out of range")?;
    Ok(BloomShape::with_counts(bits, hashes))
}
