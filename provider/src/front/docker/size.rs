//! Sizes as the engines' own options have them, in which `g`, `GB` and `GiB` are all binary.

use std::str::FromStr;

use crate::model::{Refusal, Size};

pub struct Binary(pub Size);

impl FromStr for Binary {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        // First as it was written, so that a refusal quotes that.
        let written = text.parse()?;
        let stem = text.trim().trim_end_matches(['b', 'B']);
        match stem.ends_with(|c: char| "kmgtpe".contains(c.to_ascii_lowercase())) {
            true => format!("{stem}iB").parse().map(Self),
            false => Ok(Self(written)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_binary() {
        for (texts, bytes) in [
            (
                &["10g", "10G", "10gb", "10 GB", "10Gi", "10GiB"][..],
                10 << 30,
            ),
            (&["1.5m", "1536k", "1572864", "1572864b"], 3 << 19),
            (&["2t", "2048gB"], 2 << 40),
            (&["1p"], 1 << 50),
        ] {
            for text in texts {
                assert_eq!(text.parse::<Binary>().unwrap().0.bytes(), bytes, "{text}");
            }
        }
        for text in ["", "g", "10", "0g", "-1g", "10gbb", "10 gigs", "8e"] {
            assert!(text.parse::<Binary>().is_err(), "{text}");
        }
    }
}
