//! Labels: a caller's own words on a disk, which no plugin sees.

use super::{Map, Reason, Refusal, Text, refuse};

const MAX_LABELS: usize = 64;
const MAX_KEY_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 256;

pub fn check_labels(labels: &Map) -> Result<(), Refusal> {
    if labels.len() > MAX_LABELS {
        refuse!(
            Reason::InvalidArgument,
            "that makes {} labels, and a disk can have {MAX_LABELS}",
            labels.len()
        );
    }
    for (key, value) in labels {
        let is_inner = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        let is_outer = |c: char| c.is_ascii_alphanumeric();
        if key.len() > MAX_KEY_BYTES
            || !(key.chars().all(is_inner) && key.starts_with(is_outer) && key.ends_with(is_outer))
        {
            refuse!(
                Reason::InvalidArgument,
                "the label {key:?} has a bad name; use up to {MAX_KEY_BYTES} ASCII letters, digits or any of `._-/`, starting and ending with a letter or digit"
            );
        }
        if value.len() > MAX_VALUE_BYTES || value.contains(Text::needs_escape) {
            refuse!(
                Reason::InvalidArgument,
                "the value of the label {key} must be one line of up to {MAX_VALUE_BYTES} bytes"
            );
        }
    }
    Ok(())
}

/// Whether each of `wanted` is among the labels, with that value.
pub fn has_labels(labels: &Map, wanted: &Map) -> bool {
    wanted
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}
