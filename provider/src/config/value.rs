//! TOML values, read leniently where the meaning is plain and refused where it is not.

use std::{
    collections::BTreeMap,
    fmt::Display,
    net::SocketAddr,
    ops::{Range, RangeInclusive},
    path::PathBuf,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use toml_parser::{Source, lexer::TokenKind};

use super::file::{Document, Error};
use crate::{
    model::{Map, Size},
    support::parse,
};

/// CSI's limit on a map, and on all mount flags together.
pub(super) const MAX_MAP_BYTES: usize = 4096;
/// The path that leads to a table is cut here, or one long key would be copied for each below it.
const MAX_PATH_CHARS: usize = 300;
/// Parsing takes some 60 bytes for a token and 1 KiB for a table, either of which can be
/// written in a byte or two. These allow an `apply` file of 150,000 disks.
const MAX_TOKENS: usize = 3_000_000;
const MAX_TABLES: usize = 320_000;

/// A file that has been parsed as TOML.
pub struct Toml<'a> {
    document: &'a Document,
    root: DeValue<'a>,
}

impl Toml<'_> {
    /// The whole file, which may have only these keys.
    pub fn table(&self, keys: &[&str]) -> Result<Table<'_>, Error> {
        let root = Value {
            document: self.document,
            parent: Arc::default(),
            key: "",
            span: None,
            value: &self.root,
        };
        root.table(keys)
    }
}

impl Document {
    pub fn toml(&self) -> Result<Toml<'_>, Error> {
        self.check_size()?;
        let root = DeTable::parse(self.text()).map_err(|error| {
            let problem = format!(
                "this is not valid TOML: {}; write each key once, as key = \"value\", with quotes around a value like \"0750\" and a key like \"a.b/c\"",
                error.message()
            );
            self.error(error.span().map(|span| span.start), problem)
        })?;
        Ok(Toml {
            document: self,
            root: DeValue::Table(root.into_inner()),
        })
    }

    pub(super) fn check_size(&self) -> Result<(), Error> {
        use TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};
        let mut tables = 0;
        for (tokens, token) in Source::new(self.text()).lex().enumerate() {
            let opens = matches!(token.kind(), Dot | LeftCurlyBracket | LeftSquareBracket);
            tables += usize::from(opens);
            let (limit, what) = match (tokens > MAX_TOKENS, tables > MAX_TABLES) {
                (true, _) => (MAX_TOKENS, "words, signs and spaces"),
                (_, true) => (MAX_TABLES, "brackets and dots"),
                _ => continue,
            };
            let problem = format!(
                "the file has more than {limit} {what} up to this line, which would take too much memory; split it, or check that it is the right file"
            );
            return Err(self.error(Some(token.span().start()), problem));
        }
        Ok(())
    }
}

/// A table whose keys are all known.
pub struct Table<'a> {
    whole: Value<'a>,
    entries: BTreeMap<String, Value<'a>>,
}

impl<'a> Table<'a> {
    /// Reads a key, if it is there: `table.get("size", Value::size)`.
    pub fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.entries.get(key).map(read).transpose()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn get_or_default<T: Default>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Ok(self.get(key, read)?.unwrap_or_default())
    }

    /// Reads a key over its default.
    pub fn set<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Error>,
        setting: &mut T,
    ) -> Result<(), Error> {
        if let Some(value) = self.get(key, read)? {
            *setting = value;
        }
        Ok(())
    }

    /// An error at the key's line, or at the table's if the key is absent.
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        self.entries.get(key).unwrap_or(&self.whole).error(problem)
    }
}

/// One value, which knows where it was written.
#[derive(Clone)]
pub struct Value<'a> {
    document: &'a Document,
    /// The dotted path of keys that leads here is this, and then `key`.
    parent: Arc<str>,
    /// Empty for an item of a list.
    key: &'a str,
    /// The whole file has none.
    span: Option<Range<usize>>,
    value: &'a DeValue<'a>,
}

impl<'a> Value<'a> {
    fn name(&self) -> String {
        let both = !self.parent.is_empty() && !self.key.is_empty();
        let parts = [&*self.parent, if both { "." } else { "" }, self.key];
        (parts.into_iter().flat_map(str::chars))
            .take(MAX_PATH_CHARS)
            .collect()
    }

    fn child(&self, parent: &Arc<str>, key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self {
            document: self.document,
            parent: Arc::clone(parent),
            key,
            span: Some(value.span()),
            value: value.get_ref(),
        }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        match &self.span {
            Some(span) => {
                (self.document).error(Some(span.start), format!("{}: {problem}", self.name()))
            }
            None => self.document.error(None, problem.to_string()),
        }
    }

    fn expected(&self, what: &str) -> Error {
        self.error(format!(
            "expected {what}, not a TOML {}",
            self.value.type_str()
        ))
    }

    /// A table that may have only these keys.
    pub fn table(&self, keys: &[&str]) -> Result<Table<'a>, Error> {
        let entries = self.entries::<String>()?;
        let is_unknown = |(key, _): &&(String, _)| !keys.contains(&key.as_str());
        if let Some((_, unknown)) = entries.iter().find(is_unknown) {
            return Err(unknown.error(format!("unknown key; use one of {}", keys.join(", "))));
        }
        Ok(Table {
            whole: self.clone(),
            entries: entries.into_iter().collect(),
        })
    }

    /// A table whose keys are names of the writer's choosing, in the file's order.
    pub fn entries<K: FromStr<Err: Display>>(&self) -> Result<Vec<(K, Self)>, Error> {
        let DeValue::Table(table) = self.value else {
            return Err(self.expected("a table"));
        };
        let (mut pairs, name) = (Vec::from_iter(table), self.name().into());
        pairs.sort_by_key(|(key, _)| key.span().start);
        let mut entries = Vec::with_capacity(pairs.len());
        for (key, value) in pairs {
            let value = self.child(&name, key.get_ref(), value);
            entries.push((value.key.parse().map_err(|why| value.error(why))?, value));
        }
        Ok(entries)
    }

    /// A string; or a number, boolean or date exactly as it is spelled, so `1.10` stays `1.10`.
    pub fn string(&self) -> Result<String, Error> {
        let spelling = match self.value {
            DeValue::String(text) => Some(text.as_ref()),
            DeValue::Integer(_)
            | DeValue::Float(_)
            | DeValue::Boolean(_)
            | DeValue::Datetime(_) => {
                (self.span.clone()).and_then(|span| self.document.text().get(span))
            }
            DeValue::Array(_) => None,
            DeValue::Table(_) => {
                return Err(self.error(
                    "expected a string, not a table; a key with dots needs quotes, as in \"a.b\" = \"c\"",
                ));
            }
        };
        spelling
            .map(str::to_owned)
            .ok_or_else(|| self.expected("a string"))
    }

    /// A string without the spaces around it, which must leave something.
    pub fn word(&self) -> Result<String, Error> {
        match self.string()?.trim() {
            "" => Err(self.error("it is empty; give a value or remove the line")),
            word => Ok(word.to_owned()),
        }
    }

    /// A word that CSI allows `limit` bytes.
    pub(super) fn word_within(&self, limit: usize) -> Result<String, Error> {
        let word = self.word()?;
        self.within(word.len(), limit).map(|()| word)
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Result<T, Error> {
        self.word()?.parse().map_err(|why| self.error(why))
    }

    /// One of a few kebab-case words, in any case and with `_` for `-`.
    pub fn choice<T: FromStr + strum::VariantNames>(&self) -> Result<T, Error> {
        let word = self.word()?;
        let known = word.to_ascii_lowercase().replace(['_', ' '], "-").parse();
        known.map_err(|_| {
            self.error(format!(
                "{word:?} is unknown; use one of {}",
                T::VARIANTS.join(", ")
            ))
        })
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        let word = self.word()?.to_ascii_lowercase();
        word.parse().map_err(|_| self.error("write true or false"))
    }

    /// A whole number in `1..=max`.
    pub fn count(&self, max: usize) -> Result<usize, Error> {
        self.count_in(1..=max)
    }

    pub fn count_in(&self, range: RangeInclusive<usize>) -> Result<usize, Error> {
        let (count, min, max) = (self.number()?.parse().ok(), range.start(), range.end());
        count
            .filter(|count| range.contains(count))
            .ok_or_else(|| self.error(format!("give a whole number from {min} to {max}")))
    }

    pub fn size(&self) -> Result<Size, Error> {
        self.number()?.parse().map_err(|why| self.error(why))
    }

    /// Like `word`, but an integer loses its separators.
    fn number(&self) -> Result<String, Error> {
        match self.value {
            DeValue::Integer(integer) if integer.radix() == 10 => Ok(integer.as_str().to_owned()),
            _ => self.word(),
        }
    }

    pub fn duration(&self) -> Result<Duration, Error> {
        let text = self.word()?;
        parse::duration(&text, Duration::from_millis(1))
            .map_err(|why| self.error(format!("the duration {text:?} {why}")))
    }

    /// An IP address and a port.
    pub fn address(&self) -> Result<SocketAddr, Error> {
        let address = self.word()?.replacen("localhost:", "127.0.0.1:", 1).parse();
        address.map_err(|_| self.error("give an IP address and a port, such as \"127.0.0.1:9810\""))
    }

    /// The items of a list. One value stands for a list of one.
    pub fn items(&self) -> Vec<Self> {
        let DeValue::Array(items) = self.value else {
            return vec![self.clone()];
        };
        let name = self.name().into();
        items.iter().map(|it| self.child(&name, "", it)).collect()
    }

    pub(super) fn is_list(&self) -> bool {
        matches!(self.value, DeValue::Array(_))
    }

    pub fn strings(&self) -> Result<Vec<String>, Error> {
        self.items().iter().map(Self::string).collect()
    }

    /// The words of a command, which no shell will split.
    pub(super) fn words(&self) -> Result<Vec<String>, Error> {
        if self.word().is_ok_and(|line| line.contains(' ')) {
            return Err(self.error("give the words as a list, such as [\"/opt/csi\", \"-v\"]"));
        }
        self.strings()
    }

    pub fn map(&self) -> Result<Map, Error> {
        let pair = |(key, value): (String, Self)| match key.as_str() {
            "" => Err(value.error("the key is empty; name it or remove it")),
            _ => Ok((key, value.string()?)),
        };
        self.entries()?.into_iter().map(pair).collect()
    }

    /// A map that is to be sent to a plugin.
    pub fn parameters(&self) -> Result<Map, Error> {
        let map = self.map()?;
        let bytes = map.iter().map(|(key, value)| key.len() + value.len());
        self.within(bytes.sum(), MAX_MAP_BYTES).map(|()| map)
    }

    /// Holds the value to one of CSI's size limits.
    pub(super) fn within(&self, bytes: usize, limit: usize) -> Result<(), Error> {
        if bytes > limit {
            return Err(self.error(format!(
                "it is {bytes} bytes long and CSI allows {limit}; shorten it"
            )));
        }
        Ok(())
    }

    /// An absolute path. A relative one starts at the file's directory.
    pub fn path(&self) -> Result<PathBuf, Error> {
        self.resolve(&self.word()?)
    }

    /// The path of a Unix socket: `unix:///p`, `unix:/p` or `/p`.
    pub fn socket(&self) -> Result<PathBuf, Error> {
        let text = self.word()?;
        let path = self.resolve(parse::socket_path(&text).map_err(|why| self.error(why))?)?;
        parse::check_socket_length(&path).map_err(|why| self.error(why))?;
        Ok(path)
    }

    pub(super) fn resolve(&self, path: &str) -> Result<PathBuf, Error> {
        parse::check_path(path).map_err(|why| self.error(why))?;
        self.document.resolve(path).map_err(|error| {
            self.error(format!(
                "cannot find the current directory: {error}; name the file by its absolute path"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    fn read<T>(
        value: &str,
        read: impl FnOnce(&Value<'_>) -> Result<T, Error>,
    ) -> Result<T, String> {
        let text = format!("# comment\nkey = {value}  # comment\n");
        let document = Document::decode(Path::new("/etc/dw/f.toml"), text.as_bytes()).unwrap();
        let read = (document.toml()).and_then(|toml| toml.table(&["key"])?.get("key", read));
        read.map(Option::unwrap).map_err(|error| error.to_string())
    }

    #[test]
    fn every_spelling_of_a_socket_names_the_same_one() {
        for text in [
            "unix:///etc/dw/s",
            "UNIX:/etc/dw/s",
            "/etc/dw/s ",
            "s",
            "./s",
            "unix:s",
            "unix://./s",
        ] {
            let path = read(&format!("{text:?}"), |v| v.socket()).unwrap();
            assert_eq!(path.as_os_str(), "/etc/dw/s", "{text}");
        }
        for text in [
            "unix://etc/s",
            "tcp://localhost:1",
            "localhost:1",
            "unix:",
            "~/s",
            "",
        ] {
            assert!(
                read(&format!("{text:?}"), |v| v.socket()).is_err(),
                "{text}"
            );
        }
    }

    #[test]
    fn an_ambiguous_value_is_refused_with_file_line_and_cause() {
        for (refused, cause) in [
            (read("10", |v| v.size()).unwrap_err(), "no unit"),
            (read("'1,5GiB'", |v| v.size()).unwrap_err(), "comma"),
            (read("60", |v| v.duration()).unwrap_err(), "unit"),
            (read("'1,500s'", |v| v.duration()).unwrap_err(), "comma"),
            (read("'0s'", |v| v.duration()).unwrap_err(), "out of range"),
            (read("'-1s'", |v| v.duration()).unwrap_err(), "out of range"),
            (read("'1 month'", |v| v.duration()).unwrap_err(), "30d"),
            (
                read("{ a.b = 1 }", |v| v.map()).unwrap_err(),
                "needs quotes",
            ),
            (read("10GiB", |v| v.size()).unwrap_err(), "not valid TOML"),
        ] {
            assert!(refused.starts_with("/etc/dw/f.toml, line 2: "), "{refused}");
            assert!(refused.contains(cause), "{refused}");
        }
    }

    #[test]
    fn an_integer_may_have_separators() {
        assert_eq!(read("2_097_152", |v| v.size()).unwrap().bytes(), 2 << 20);
    }

    proptest! {
        #[test]
        fn a_scalar_keeps_its_spelling(
            text in "[+-]?[1-9](_?[0-9]){0,25}(\\.[0-9]{1,4})?([eE][0-9])?\
                     |0x[0-9a-fA-F]{1,8}|true|false|2026-01-0[1-9]"
        ) {
            prop_assert_eq!(read(&text, |v| v.string()).unwrap(), text);
        }
    }
}
