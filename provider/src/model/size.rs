//! Sizes in bytes, and how people write them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Reason, Refusal};

const MIB: u64 = 1 << 20;
const PREFIXES: [&str; 6] = ["k", "m", "g", "t", "p", "e"];

/// A positive number of bytes that fits CSI's signed 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Size(u64);

impl Size {
    pub const GIB: Self = Self(1 << 30);

    pub const fn from_bytes(bytes: u64) -> Option<Self> {
        if bytes.cast_signed() > 0 {
            Some(Self(bytes))
        } else {
            None
        }
    }

    /// CSI says "unknown" with zero.
    pub fn from_wire(bytes: i64) -> Option<Self> {
        u64::try_from(bytes).ok().and_then(Self::from_bytes)
    }

    pub fn plus(self, bytes: u64) -> Option<Self> {
        Self::from_bytes(self.0.checked_add(bytes)?)
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    pub fn to_wire(self) -> i64 {
        self.0.cast_signed()
    }
}

impl FromStr for Size {
    type Err = Refusal;

    /// Parsed in integers, because through a float `8191PiB` or `1.1GB` is off by some bytes.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let refuse =
            |why: &str| Reason::InvalidArgument.because(format!("the size {text:?} {why}"));
        let trimmed = text.trim();
        if trimmed.contains(',') {
            return Err(refuse(
                "has a comma, which could mean decimals or thousands; write 1.5GiB or 1500MiB",
            ));
        }
        let end = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = trimmed.split_at(end.unwrap_or(trimmed.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let unit = unit.trim_start().to_ascii_lowercase();
        let digits = format!("{whole}{fraction}").parse::<u128>();
        let (Ok(digits), Some(scale)) = (digits, unit_bytes(&unit)) else {
            return Err(refuse(
                "is not a number and a unit; write it like 10GiB or 500MB",
            ));
        };
        let divisor = u32::try_from(fraction.len())
            .ok()
            .and_then(|n| 10u128.checked_pow(n));
        let size = (digits.checked_mul(scale).zip(divisor))
            .and_then(|(scaled, divisor)| u64::try_from(scaled.div_ceil(divisor)).ok())
            .and_then(Self::from_bytes)
            .ok_or_else(|| refuse("is out of range; give more than zero and less than 8EiB"))?;
        if unit.is_empty() && (size.0 < MIB || !fraction.is_empty()) {
            return Err(refuse(&format!(
                "has no unit, and as bytes it is unlikely; write {number}GiB, {number}MiB or {number}B"
            )));
        }
        Ok(size)
    }
}

fn unit_bytes(unit: &str) -> Option<u128> {
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    if unit.is_empty() {
        return Some(1);
    }
    let (prefix, base) = unit
        .strip_suffix('i')
        .map_or((unit, 1000u128), |p| (p, 1024));
    let (_, power) = PREFIXES.iter().zip(1..).find(|(p, _)| **p == prefix)?;
    Some(base.pow(power))
}

/// Exact, in the largest unit that divides it, so that it can be typed back in.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (power, prefix) in (1..7).zip(PREFIXES).rev() {
            for (base, suffix) in [(1024u64, "iB"), (1000, "B")] {
                let unit = base.pow(power);
                if self.0.is_multiple_of(unit) {
                    return write!(f, "{}{}{suffix}", self.0 / unit, prefix.to_uppercase());
                }
            }
        }
        write!(f, "{}B", self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("10GiB", 10 << 30),
            ("10Gi", 10 << 30),
            (" 10 GB ", 10_000_000_000),
            ("10g", 10_000_000_000),
            ("1.1GB", 1_100_000_000),
            ("1.5tib", 3 << 39),
            ("1048576", 1 << 20),
            ("512B", 512),
        ] {
            assert_eq!(text.parse::<Size>().unwrap().bytes(), bytes, "{text}");
        }
    }

    #[test]
    fn an_ambiguous_size_is_refused_with_its_cause() {
        for (text, cause) in [
            ("10", "no unit"),
            ("1,5GiB", "comma"),
            ("0GiB", "out of range"),
            ("8EiB", "out of range"),
            ("-1GiB", "not a number"),
            ("1.2.3GiB", "not a number"),
            ("10 gigs", "not a number"),
            ("", "not a number"),
        ] {
            let message = text.parse::<Size>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    proptest! {
        #[test]
        fn a_printed_size_reads_back(count in 1..=i64::MAX, shift in 0..63u32) {
            let size = Size::from_wire((count >> shift).max(1) << shift).unwrap();
            prop_assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
        }

        #[test]
        fn whatever_is_accepted_is_in_range(text in "[0-9.]{0,45} ?[a-zA-Z]{0,3}|.{0,12}") {
            if let Ok(size) = text.parse::<Size>() {
                prop_assert!(size.to_wire() > 0);
            }
        }
    }
}
