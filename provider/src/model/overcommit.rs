//! How far a thin pool may promise more than it has.

use std::str::FromStr;

const MOST: f64 = 100.0;

/// The disks' total size over the pool's real one.
#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub struct Overcommit(f64);

impl Overcommit {
    pub fn of(self, bytes: u64) -> u64 {
        (bytes as f64 * self.0) as u64
    }
}

impl FromStr for Overcommit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ratio = text.trim().parse().ok();
        (ratio.filter(|it| (1.0..=MOST).contains(it)).map(Self)).ok_or_else(|| {
            format!("give a number from 1 to {MOST}, such as 2.5 for disks that add up to 2.5 times the pool")
        })
    }
}
