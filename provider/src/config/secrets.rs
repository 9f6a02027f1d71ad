//! Secrets files: `KEY=VALUE` lines, quoted as in a shell, with nothing expanded.

use std::path::Path;

use super::file::{Document, Error};
use crate::model::Map;

/// The file is read for every call, and many are made at once.
const MAX_FILE_MIB: u64 = 1;
/// Each is looked for in whatever a plugin says.
const MAX_LINES: usize = 5000;

/// `Debug` shows no value.
#[derive(Clone, Default, PartialEq, Eq, derive_more::Debug)]
#[debug("<{} hidden>", _0.len())]
pub struct Secrets(Map);

impl Secrets {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&Document::read_within(path, MAX_FILE_MIB)?)
    }

    /// The values in clear, for a request to a plugin.
    pub fn expose(&self) -> &Map {
        &self.0
    }

    /// Errors quote nothing, not even a key: on a malformed line it may be part of a value.
    fn parse(document: &Document) -> Result<Self, Error> {
        let mut secrets = Map::new();
        let mut lines = 0;
        let mut rest = document.text().trim_start();
        while !rest.is_empty() {
            let offset = document.text().len() - rest.len();
            let refuse = |problem| document.error(Some(offset), problem);
            if rest.starts_with('#') {
                rest = split_line(rest).1;
            } else {
                let (key, after_key) = key(rest).map_err(refuse)?;
                let (value, after_value) = value(after_key).map_err(refuse)?;
                lines += value.lines().count().max(1);
                if lines > MAX_LINES {
                    return Err(refuse(
                        "the file has more than 5000 lines of secrets; keep only those that the plugin needs",
                    ));
                }
                if secrets.insert(key.to_owned(), value).is_some() {
                    return Err(refuse("this key is already set above; keep one of the two"));
                }
                rest = after_value;
            }
            rest = rest.trim_start();
        }
        Ok(Self(secrets))
    }
}

const BLANKS: [char; 2] = [' ', '\t'];

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The key, and what follows its `=`.
fn key(text: &str) -> Result<(&str, &str), &'static str> {
    let (before, _) = (split_line(text).0.split_once('='))
        .ok_or("there is no `=`; write KEY=VALUE, with quotes around a value of several lines")?;
    let key = match before.trim().split_once(BLANKS) {
        Some(("export", key)) => key.trim_start(),
        _ => before.trim(),
    };
    if key.is_empty()
        || !key
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    {
        return Err(
            "the key is not valid; use only letters, digits, `-`, `_` and `.` before the `=`",
        );
    }
    Ok((key, &text[before.len() + 1..]))
}

/// The value, and the lines after it.
fn value(text: &str) -> Result<(String, &str), &'static str> {
    let mut chars = text.trim_start_matches(BLANKS).chars();
    let Some(quote @ ('"' | '\'')) = chars.next() else {
        let (line, rest) = split_line(text);
        let comment =
            (line.match_indices('#').map(|(at, _)| at)).find(|at| line[..*at].ends_with(BLANKS));
        return Ok((
            line[..comment.unwrap_or(line.len())].trim().to_owned(),
            rest,
        ));
    };
    let mut value = String::new();
    loop {
        match chars.next().ok_or("the quote is never closed; close it")? {
            c if c == quote => break,
            '\\' if quote == '"' && chars.as_str().starts_with(['"', '\\', '$', '`']) => {
                value.extend(chars.next());
            }
            c => value.push(c),
        }
    }
    let (tail, rest) = split_line(chars.as_str());
    match tail.trim_start().chars().next() {
        None | Some('#') => Ok((value, rest)),
        Some(_) => Err("text follows the closing quote; put the whole value in one pair of quotes"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Secrets, Error> {
        Secrets::parse(&Document::decode(Path::new("s.env"), text.as_bytes())?)
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        for (line, value) in [
            ("K=v", "v"),
            ("\u{feff}  export K = v w  \r\n\r\n", "v w"),
            ("# one\nK=v # two\n# three", "v"),
            ("K=#a#b=c==", "#a#b=c=="),
            ("K= # nothing", ""),
            ("K=$HOME${x}\\n", "$HOME${x}\\n"),
            ("K=' a # \\' # comment", " a # \\"),
            (r#"K="a \"b\" \\ \$c \n""#, r#"a "b" \ $c \n"#),
            ("K=\"one\r\ntwo\"\r\n", "one\ntwo"),
        ] {
            let expected = Map::from([("K".into(), value.into())]);
            assert_eq!(parse(line).unwrap().expose(), &expected, "{line:?}");
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_no_secret() {
        for line in [
            "hunter2",
            "K='hunter2",
            "K='a'hunter2",
            "hunter2+=",
            "A=hunter2",
            "=hunter2",
        ] {
            let message = parse(&format!("A=1\n\n{line}\nB=2"))
                .unwrap_err()
                .to_string();
            assert!(message.starts_with("s.env, line 3: "), "{message}");
            assert!(!message.contains("hunter2"), "{message}");
        }
        assert!(!format!("{:?}", parse("K=hunter2")).contains("hunter2"));
    }

    proptest! {
        #[test]
        fn any_quoted_values_read_back(
            map in prop::collection::btree_map(
                "[A-Za-z0-9._-]{1,8}|export",
                "[ -~\n\té]{0,20}",
                0..5,
            ),
            prefix in "(export )?",
            suffix in " ?(# c)?\r?\n",
        ) {
            let quoted = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"");
            let text: String = (map.iter())
                .map(|(key, value)| format!("{prefix}{key}=\"{}\"{suffix}", quoted(value)))
                .collect();
            prop_assert_eq!(parse(&text).unwrap(), Secrets(map));
        }

        #[test]
        fn any_text_is_read_or_refused_without_being_quoted(text in "[§é=#'\"\\\\ \nK]{0,30}") {
            if let Err(error) = parse(&text) {
                prop_assert!(!error.to_string().contains(['§', 'é']));
            }
        }
    }
}
