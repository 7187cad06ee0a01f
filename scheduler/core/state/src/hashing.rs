//! Cheap hashes for keys that users can't choose.

use std::hash::{BuildHasherDefault, Hasher};

/// One round of SplitMix64.
pub fn scramble(key: u64, value: u64) -> u64 {
    let mut x = (key.rotate_left(23) ^ value).wrapping_add(0x9E37_79B9_7F4A_7C15);
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

/// The hasher of a map whose keys are random or already scrambled.
pub(crate) type Unhashed = BuildHasherDefault<Identity>;

#[derive(Default)]
pub(crate) struct Identity(u64);

impl Hasher for Identity {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |key, byte| scramble(key, (*byte).into()));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
