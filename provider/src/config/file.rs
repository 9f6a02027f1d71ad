//! Reads files as people save them, with errors that name the file and the line.
//!
//! An error never repeats a line of the file, which might hold a credential.

use std::{
    fmt,
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use crate::model::Text;

const MAX_FILE_MIB: u64 = 16;

/// What is wrong with a file, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    file: PathBuf,
    line: Option<usize>,
    problem: Text,
    unreadable: bool,
}

impl Error {
    pub(super) fn new(file: &Path, line: Option<usize>, problem: impl AsRef<str>) -> Self {
        Self {
            file: file.to_owned(),
            line,
            problem: Text::new(problem),
            unreadable: false,
        }
    }

    /// Whether the file is missing or cannot be opened, so that nothing is known of its contents.
    pub fn is_unreadable(&self) -> bool {
        self.unreadable
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Text::new(self.file.to_string_lossy()))?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        write!(f, ": {}", self.problem)
    }
}

impl std::error::Error for Error {}

/// A text file, decoded, with `\n` for every line ending.
pub struct Document {
    path: PathBuf,
    text: String,
    /// If it is an excerpt: where each piece starts in `text`, and its line in the file.
    pieces: Vec<(usize, usize)>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_within(path, MAX_FILE_MIB)
    }

    pub fn read_within(path: &Path, mebibytes: u64) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take((mebibytes << 20) + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                let problem = format!("cannot be read: {error}; check the path and permissions");
                Error {
                    unreadable: true,
                    ..Error::new(path, None, problem)
                }
            })?;
        if bytes.len() as u64 > mebibytes << 20 {
            let problem =
                format!("is larger than {mebibytes} MiB; check that it is the right file");
            return Err(Error::new(path, None, problem));
        }
        Self::decode(path, &bytes)
    }

    /// Takes UTF-8, or UTF-16 with a byte-order mark.
    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
        if let Some((before, _)) = text.split_once(is_bad) {
            let line = before.matches('\n').count() + 1;
            let problem =
                "this is not UTF-8 text, or UTF-16 with a byte-order mark; save the file as UTF-8";
            return Err(Error::new(path, Some(line), problem));
        }
        let text = text.trim_start_matches('\u{feff}');
        Ok(Self {
            path: path.to_owned(),
            text: text.replace("\r\n", "\n").replace('\r', "\n"),
            pieces: Vec::new(),
        })
    }

    /// Some of its lines: for each run of them, the first one's number and their bytes.
    pub(super) fn excerpt(&self, runs: impl Iterator<Item = (usize, Range<usize>)>) -> Self {
        let (mut text, mut pieces) = (String::new(), Vec::new());
        for (line, bytes) in runs {
            pieces.push((text.len(), line));
            text.push_str(self.text.get(bytes).unwrap_or_default());
        }
        Self {
            path: self.path.clone(),
            text,
            pieces,
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Makes `path` absolute, taking a relative one from the file's directory.
    pub(super) fn resolve(&self, path: &str) -> std::io::Result<PathBuf> {
        let file = std::path::absolute(&self.path)?;
        let joined = file.parent().unwrap_or(&file).join(path);
        Ok(joined.components().collect())
    }

    /// An error at a byte offset, or about the whole file.
    pub fn error(&self, offset: Option<usize>, problem: impl AsRef<str>) -> Error {
        let line_at = |offset| {
            let piece = self.pieces.iter().rfind(|(start, _)| *start <= offset);
            let (start, line) = piece.copied().unwrap_or((0, 1));
            let before = self.text.bytes().take(offset).skip(start);
            line + before.filter(|b| *b == b'\n').count()
        };
        Error::new(&self.path, offset.map(line_at), problem)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(bytes: &[u8]) -> Result<String, Error> {
        Document::decode(Path::new("f"), bytes).map(|document| document.text)
    }

    #[test]
    fn another_encoding_is_refused_at_its_line() {
        let message = decode(b"a = 1\nb = \"caf\xe9\"\n").unwrap_err().to_string();
        assert!(
            message.starts_with("f, line 2: ") && message.contains("UTF-8"),
            "{message}"
        );
        assert!(decode(b"\xff\xfe\0\0a\0\0\0").is_err(), "UTF-32");
        assert!(decode(b"a\0=\x001\0").is_err(), "UTF-16 without a mark");
    }

    proptest! {
        #[test]
        fn every_way_of_saving_reads_alike(
            text in "[a-z#][ -~\né€😀]{0,60}",
            mark in "\u{feff}?",
            ending in "\n|\r\n|\r",
        ) {
            let saved = format!("{mark}{}", text.replace('\n', &ending));
            let units = || std::iter::once(0xfeff).chain(saved.encode_utf16());
            let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                prop_assert_eq!(&decode(bytes).unwrap(), &text);
            }
        }

        #[test]
        fn any_bytes_are_read_or_refused_by_line(bytes: Vec<u8>) {
            let read = Document::decode(Path::new("f"), &bytes)
                .and_then(|document| document.toml()?.table(&[]).map(drop));
            if let Err(error) = read {
                prop_assert!(error.line.is_some(), "{error}");
            }
        }
    }
}
