//! Version 1 of HCL, in which Nomad reads a volume, and which takes JSON too.
//!
//! The crates for HCL read version 2. That refuses quoted keys in a block and commas between its
//! items, both of which Nomad's and the drivers' own examples have.

use crate::config::file::{Document, Error};

const MAX_DEPTH: usize = 32;

pub enum Node {
    /// As it was spelled, if it is a number or a boolean.
    Text(String),
    List(Vec<Node>),
    /// A key may be repeated.
    Block(Vec<(String, Node)>),
}

impl Node {
    /// The items of a block, or of all the blocks in a list.
    pub fn entries(&self) -> Vec<(&str, &Self)> {
        match self {
            Self::Text(_) => Vec::new(),
            Self::List(items) => items.iter().flat_map(Self::entries).collect(),
            Self::Block(items) => items.iter().map(|(key, it)| (key.as_str(), it)).collect(),
        }
    }

    /// Every value of a key, whether the key is repeated or has a list.
    pub fn all(&self, key: &str) -> Vec<&Self> {
        let entries = self.entries().into_iter();
        let values = entries.filter(|(its, _)| its.eq_ignore_ascii_case(key));
        let each = values.flat_map(|(_, value)| match value {
            Self::List(items) => items.as_slice(),
            one => std::slice::from_ref(one),
        });
        each.collect()
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::List(_) | Self::Block(_) => None,
        }
    }

    /// `None` for an empty one too.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.all(key).last()?.as_text().filter(|it| !it.is_empty())
    }
}

pub fn parse(document: &Document) -> Result<Node, Error> {
    let mut reader = Reader(document.text());
    let is_json = reader.take("{");
    let body = reader.body(if is_json { "}" } else { "" }, 0);
    let whole = body.and_then(|it| reader.ends("").then_some(it).ok_or("the end of the file"));
    whole.map_err(|expected| {
        let at = document.text().len() - reader.0.len();
        document.error(
            Some(at),
            format!("this is not valid HCL: expected {expected}"),
        )
    })
}

/// What is left of the text.
struct Reader<'a>(&'a str);

/// The error is what was expected.
type Parsed<T> = Result<T, &'static str>;

impl Reader<'_> {
    fn skip_comments(&mut self) {
        loop {
            self.0 = self.0.trim_start();
            let end = match self.0.as_bytes() {
                [b'#', ..] | [b'/', b'/', ..] => "\n",
                [b'/', b'*', ..] => "*/",
                _ => return,
            };
            self.0 = self.0.split_once(end).map_or("", |(_, rest)| rest);
        }
    }

    fn take(&mut self, sign: &str) -> bool {
        self.skip_comments();
        let rest = self.0.strip_prefix(sign);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    /// An empty sign is the end of the file.
    fn ends(&mut self, sign: &str) -> bool {
        self.take(sign) && (!sign.is_empty() || self.0.is_empty())
    }

    fn body(&mut self, end: &str, depth: usize) -> Parsed<Node> {
        let mut items = Vec::new();
        while !self.ends(end) {
            let key = self.word().ok_or("a key or a closing brace")?;
            if !(self.take("=") || self.take(":") || self.0.starts_with('{')) {
                return Err("`=` or `{`");
            }
            items.push((key, self.value(depth + 1)?));
            self.take(",");
        }
        Ok(Node::Block(items))
    }

    fn value(&mut self, depth: usize) -> Parsed<Node> {
        if depth > MAX_DEPTH {
            return Err("fewer levels of brackets");
        } else if self.take("{") {
            return self.body("}", depth);
        } else if self.take("[") {
            let mut items = Vec::new();
            while !self.take("]") {
                items.push(self.value(depth + 1)?);
                self.take(",");
            }
            return Ok(Node::List(items));
        } else if self.take("<<") {
            return self
                .here_document()
                .map(Node::Text)
                .ok_or("the end of the text that starts here");
        } else if self.take("null") {
            return Ok(Node::List(Vec::new()));
        }
        let (is_quoted, before) = (self.0.starts_with('"'), self.0);
        let is_literal = |it: &str| it.parse::<f64>().is_ok() || it.parse::<bool>().is_ok();
        let text = self.word().filter(|it| is_quoted || is_literal(it));
        if text.is_none() {
            self.0 = before;
        }
        text.map(Node::Text)
            .ok_or("a value; text needs double quotes")
    }

    /// With or without quotes. Nothing in `${...}` is worked out.
    fn word(&mut self) -> Option<String> {
        let (word, length) = if self.0.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(self.0).into_iter();
            (strings.next()?.ok()?, strings.byte_offset())
        } else {
            let is_end = |it: char| !it.is_alphanumeric() && !"_-.".contains(it);
            let word = self.0.split(is_end).next().filter(|it| !it.is_empty())?;
            (word.to_owned(), word.len())
        };
        self.0 = &self.0[length..];
        Some(word)
    }

    fn here_document(&mut self) -> Option<String> {
        let (mark, mut rest) = self.0.split_once('\n')?;
        let mut lines = Vec::new();
        while !rest.is_empty() {
            let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
            rest = after;
            if line.trim() == mark.trim_start_matches('-').trim() {
                // After `<<-`, the closing mark's indentation is taken off every line.
                let indent = line
                    .strip_suffix(line.trim_start())
                    .filter(|_| mark.starts_with('-'));
                let indent = indent.unwrap_or_default();
                let each = |it: &str| format!("{}\n", it.strip_prefix(indent).unwrap_or(it));
                self.0 = rest;
                return Some(lines.into_iter().map(each).collect());
            }
            lines.push(line);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_text_is_read_or_refused(text in r#"([a{}\[\]=:,"\\#\né ]|<<-?a|/\*|\*/|null|1){0,40}"#) {
            let document = Document::decode("v.hcl".as_ref(), text.as_bytes());
            if let Err(error) = document.and_then(|it| parse(&it)) {
                assert!(error.to_string().starts_with("v.hcl"));
            }
        }
    }
}
