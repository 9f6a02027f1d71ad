//! Cutting a TOML file that has one large table into parts, each of which can be parsed alone.
//!
//! Parsed, a file takes some thirty times its size. A part has every line about a few of the
//! table's entries, and every line that is about none, so it breaks a rule only if the file does.

use std::{borrow::Cow, collections::HashMap, ops::Range};

use toml_parser::{Source, lexer::TokenKind};

use super::file::{Document, Error};

const ENTRIES_IN_A_PART: usize = 256;

pub struct Parts {
    whole: Document,
    /// The lines that are about no one entry.
    common: Vec<Lines>,
    own: Vec<Vec<Lines>>,
}

#[derive(Clone)]
struct Lines {
    bytes: Range<usize>,
    first: usize,
}

/// A header, or a key with its value.
struct Statement<'a> {
    /// Where its line starts.
    start: usize,
    is_header: bool,
    /// The first two parts of its key.
    key: Vec<Cow<'a, str>>,
}

impl Parts {
    /// `table` is the large one's key, at the top level.
    pub fn new(whole: Document, table: &str) -> Result<Self, Error> {
        whole.check_size()?;
        let text = whole.text();
        let (mut common, mut own) = (Vec::new(), vec![Vec::new()]);
        let (mut entries, mut header) = (HashMap::new(), Vec::new());
        let (mut part, mut start, mut line) = (None, 0, 1);
        // Lines go on with those before them, until a statement belongs elsewhere.
        let mut close = |part: Option<usize>, end: usize| {
            let lines = Lines {
                bytes: start..end,
                first: line,
            };
            line += text[start..end].matches('\n').count();
            start = end;
            own.resize(own.len().max(part.map_or(0, |it| it + 1)), Vec::new());
            part.map_or(&mut common, |it| &mut own[it]).push(lines);
        };
        for statement in statements(text) {
            if statement.is_header {
                header.clone_from(&statement.key);
            }
            let under_header = statement.key.iter().filter(|_| !statement.is_header);
            let mut path = header.iter().chain(under_header);
            let entry = path.next().filter(|it| *it == table).and(path.next());
            let open_part = entries.len() / ENTRIES_IN_A_PART;
            let entry_part = entry.map(|it| *entries.entry(it.clone()).or_insert(open_part));
            if entry_part != part {
                close(part, statement.start);
                part = entry_part;
            }
        }
        close(part, text.len());
        Ok(Self { whole, common, own })
    }

    /// At least one.
    pub fn count(&self) -> usize {
        self.own.len()
    }

    /// The first part that is not TOML. An open bracket there can take lines from the other parts,
    /// so it is the cause of whatever is wrong with those.
    pub fn syntax_error(&self) -> Option<Error> {
        (0..self.count()).find_map(|part| self.get(part).toml().err())
    }

    /// Its errors have the lines of the whole file.
    pub fn get(&self, part: usize) -> Document {
        let mut lines = Vec::from_iter(
            self.common
                .iter()
                .chain(self.own.get(part).into_iter().flatten()),
        );
        lines.sort_by_key(|it| it.bytes.start);
        (self.whole).excerpt(lines.into_iter().map(|it| (it.first, it.bytes.clone())))
    }
}

/// What is malformed is left for the parser, in whichever part it falls.
fn statements(text: &str) -> impl Iterator<Item = Statement<'_>> {
    use TokenKind::*;
    let source = Source::new(text);
    let (mut tokens, mut start) = (source.lex(), 0);
    std::iter::from_fn(move || {
        let (mut statement, mut depth, mut is_in_key) = (None::<Statement<'_>>, 0usize, true);
        for token in tokens.by_ref() {
            let kind = token.kind();
            if kind == Newline && depth == 0 {
                start = token.span().end();
                if statement.is_some() {
                    break;
                }
            }
            if matches!(kind, Newline | Whitespace | Comment | Eof) {
                continue;
            }
            let Statement { key, .. } = statement.get_or_insert_with(|| Statement {
                start,
                is_header: kind == LeftSquareBracket,
                key: Vec::new(),
            });
            match (kind, source.get(token)) {
                (LeftSquareBracket | LeftCurlyBracket, _) => depth += 1,
                (RightSquareBracket | RightCurlyBracket, _) => depth = depth.saturating_sub(1),
                (Equals, _) => is_in_key = false,
                (Atom | BasicString | LiteralString, Some(raw)) if is_in_key && key.len() < 2 => {
                    let mut part = Cow::Borrowed("");
                    raw.decode_key(&mut part, &mut ());
                    key.push(part);
                }
                _ => {}
            }
        }
        statement
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> Parts {
        let document = Document::decode("f.toml".as_ref(), text.as_bytes()).unwrap();
        Parts::new(document, "disks").unwrap()
    }

    fn filler() -> String {
        let entry = |n| format!("[disks.d{n}] # [disks.x]\nsize = \"\"\"\n[disks.y]\n\"\"\"\n");
        (0..2 * ENTRIES_IN_A_PART).map(entry).collect()
    }

    #[test]
    fn the_parts_together_say_what_the_file_does() {
        let text = format!(
            "disks.a.size = 1\n{}[defaults]\nsize = 2\n[[disks.\"d\\u0030\".mount]]\nat = [\n[1],\n]\n\
             [disks . 'd1' . labels]\nk = {{ v = 1 }}",
            filler()
        );
        let (parts, whole) = (parts(&text), text.parse::<toml::Table>().unwrap());
        let mut disks = toml::Table::new();
        for n in 0..parts.count() {
            let part = parts.get(n).text().parse::<toml::Table>().unwrap();
            assert_eq!(part["defaults"], whole["defaults"]);
            for (name, entry) in part["disks"].as_table().unwrap() {
                assert!(
                    disks.insert(name.clone(), entry.clone()).is_none(),
                    "{name}"
                );
            }
        }
        assert_eq!(
            (parts.count(), &disks),
            (3, whole["disks"].as_table().unwrap())
        );
    }

    #[test]
    fn a_mistake_far_from_its_cause_is_found_at_its_own_line() {
        for last in [
            "[disks.'d0']",
            "[disks]\nd300.size = 1",
            "[disks.z",
            "size = 1",
        ] {
            let text = filler() + last;
            let error = parts(&text).syntax_error();
            let line = format!("f.toml, line {}:", text.lines().count());
            assert!(error.unwrap().to_string().starts_with(&line), "{last}");
        }
    }
}
