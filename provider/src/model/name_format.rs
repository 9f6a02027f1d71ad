//! Names for volumes, for a plugin that will not take ours.

use std::str::FromStr;

use uuid::{Uuid, fmt::Hyphenated};

use super::{AssetId, AssetName, CsiName, Reason, Refusal};

const PLACEHOLDER: &str = "{uuid}";

/// What stands before and after a UUID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameFormat {
    prefix: String,
    suffix: String,
}

impl FromStr for NameFormat {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let Some((prefix, suffix)) = text.split_once(PLACEHOLDER) else {
            return Err(Reason::InvalidArgument.because(format!(
                "{text:?} would give every volume one name; put {PLACEHOLDER} in it, as in \"pvc-{PLACEHOLDER}\""
            )));
        };
        let format = Self {
            prefix: prefix.to_owned(),
            suffix: suffix.to_owned(),
        };
        // CSI's limit on a name is the same as ours.
        let sample = format.name(AssetId(Uuid::nil()));
        sample.as_str().parse::<AssetName>().map(|_| format)
    }
}

impl NameFormat {
    /// Hashed, because our own ids start with the time, and some backends cut names short.
    pub fn name(&self, of: AssetId) -> CsiName {
        let uuid = Uuid::new_v5(&of.0, b"name");
        CsiName::new(&format!("{}{uuid}{}", self.prefix, self.suffix))
    }

    /// Whether the text has a name of this format anywhere in it.
    pub fn occurs_in(&self, text: &str) -> bool {
        text.match_indices(&self.prefix).any(|(at, prefix)| {
            let parts = text[at + prefix.len()..].split_at_checked(Hyphenated::LENGTH);
            parts.is_some_and(|(uuid, rest)| {
                uuid.parse::<Uuid>().is_ok() && rest.starts_with(&self.suffix)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_makes_distinct_names_and_knows_them() {
        let format: NameFormat = "pvc-{uuid}".parse().unwrap();
        let [a, b] = [1, 2].map(|n| format.name(AssetId(Uuid::from_u128(n))));
        assert_ne!(a, b);
        assert!(format.occurs_in(&format!("team-{a}-x")));
        assert!(!format.occurs_in("pvc-data"));
        assert!(!format.occurs_in(&a.as_str().replace("pvc", "dw")));
    }

    #[test]
    fn a_format_that_could_repeat_or_misplace_a_name_is_refused() {
        for text in ["pvc", "pvc-{UUID}", "{uuid}{uuid}", "a/{uuid}", "a#{uuid}"] {
            assert!(text.parse::<NameFormat>().is_err(), "{text}");
        }
    }
}
