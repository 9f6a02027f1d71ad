//! Text from outside, made safe to store, log and print.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 2048;

/// One bounded line, in which nothing can control a terminal or forge a log entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(transparent)]
pub struct Text(Arc<str>);

impl Text {
    pub fn new(raw: impl AsRef<str>) -> Self {
        let raw = raw.as_ref();
        if raw.len() <= MAX_BYTES && raw.bytes().all(|it| matches!(it, b' '..=b'~')) {
            return Self(raw.into());
        }
        let mut line = String::with_capacity(raw.len().min(MAX_BYTES));
        for c in raw.chars() {
            if line.len() >= MAX_BYTES {
                line.push('…');
                break;
            } else if Self::needs_escape(c) {
                line.extend(c.escape_default());
            } else {
                line.push(c);
            }
        }
        Self(line.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Control characters, line separators and the marks that reorder text.
    pub fn needs_escape(c: char) -> bool {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_are_shown_not_obeyed() {
        assert_eq!(Text::new("a\n\x1b[2Jé").as_str(), "a\\n\\u{1b}[2Jé");
    }

    proptest! {
        #[test]
        fn any_input_becomes_one_bounded_line(raw in "(?s).{0,3000}") {
            let text = Text::new(raw);
            prop_assert!(text.as_str().len() <= MAX_BYTES + 16);
            prop_assert!(!text.as_str().chars().any(char::is_control));
        }
    }
}
