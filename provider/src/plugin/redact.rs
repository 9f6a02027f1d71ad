//! Takes secrets and mount flags out of what a plugin says, since plugins echo their requests.

use std::{collections::VecDeque, sync::Mutex};

use crate::{
    model::{Map, MountFlags, Text},
    support::sync::lock,
};

const HIDDEN: &str = "<hidden>";
/// Rotated secrets are remembered too, up to this many strings.
const MAX_REMEMBERED: usize = 1024;
/// Anything shorter is hidden only as a whole word, or `ro` would eat "error".
const MIN_FRAGMENT_BYTES: usize = 4;

/// Everything sensitive that one plugin was sent, most recent last.
#[derive(Default)]
pub(super) struct Redactor(Mutex<VecDeque<String>>);

impl Redactor {
    pub fn learn_secrets(&self, secrets: &Map) {
        for value in secrets.values() {
            // Output is redacted line by line.
            self.learn(value, value.lines().map(str::trim));
        }
    }

    pub fn learn_flags(&self, flags: &MountFlags) {
        for flag in &flags.0 {
            let values = flag
                .split(',')
                .map(|part| part.split_once('=').map_or(part, |(_, value)| value));
            self.learn(flag, values);
        }
    }

    fn learn<'a>(&self, whole: &'a str, parts: impl Iterator<Item = &'a str>) {
        let mut known = lock(&self.0);
        let parts = parts.filter(|part| part.len() >= MIN_FRAGMENT_BYTES && *part != whole);
        for plain in parts.chain([whole]).filter(|text| !text.trim().is_empty()) {
            // As it looks inside a quoted string, in Go, Rust or JSON.
            let quoted = format!("{plain:?}");
            for spelling in [plain, &quoted[1..quoted.len() - 1]] {
                let old = known
                    .iter()
                    .rposition(|old| old == spelling)
                    .and_then(|at| known.remove(at));
                known.push_back(old.unwrap_or_else(|| spelling.to_owned()));
            }
        }
        let excess = known.len().saturating_sub(MAX_REMEMBERED);
        known.drain(..excess);
    }

    pub fn clean(&self, raw: &str) -> Text {
        // Marked first and replaced after, so that hiding one secret cannot break up another.
        let mut hidden = vec![false; raw.len()];
        for secret in lock(&self.0).iter() {
            for (start, _) in raw.match_indices(secret.as_str()) {
                let end = start + secret.len();
                let in_word = raw[..start].ends_with(char::is_alphanumeric)
                    || raw[end..].starts_with(char::is_alphanumeric);
                if secret.len() >= MIN_FRAGMENT_BYTES || !in_word {
                    hidden[start..end].fill(true);
                }
            }
        }
        let mut clean = String::new();
        for (at, c) in raw.char_indices() {
            if !hidden[at] {
                clean.push(c);
            } else if at == 0 || !hidden[at - 1] {
                clean.push_str(HIDDEN);
            }
        }
        Text::new(clean)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn flags_their_values_and_lines_of_secrets_are_hidden_but_words_survive() {
        let redactor = Redactor::default();
        redactor.learn_flags(&MountFlags(vec!["ro".into(), "vers=3,pass=hunter2".into()]));
        redactor.learn_secrets(
            &[
                ("key".into(), "line one\nline two".into()),
                ("none".into(), String::new()),
            ]
            .into(),
        );
        let clean = redactor.clean("error 3: -o ro, bad hunter2 in line two");
        assert_eq!(
            clean.as_str(),
            "error 3: -o <hidden>, bad <hidden> in <hidden>"
        );
    }

    proptest! {
        #[test]
        fn no_part_of_an_echoed_secret_is_left(
            a in "[XYé\"\\\\]{4,9}",
            b in "[XYé\"\\\\]{4,9}",
            padding in 0..2100usize,
        ) {
            let redactor = Redactor::default();
            redactor.learn_secrets(&[("a".into(), a.clone()), ("b".into(), b.clone())].into());
            let clean = redactor.clean(&format!("{}{a} {b:?}", ".".repeat(padding)));
            prop_assert!(!clean.as_str().contains(['X', 'Y', 'é']), "{clean}");
        }
    }
}
