//! Append-only files of JSON lines. A line counts once its newline is written,
//! so a process killed in the middle of a write loses that line and no other.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::Error;

pub(crate) struct Appender {
    file: File,
    path: PathBuf,
    end: u64,
}

impl Appender {
    pub fn open(path: PathBuf) -> Result<Self, Error> {
        let open = || {
            let mut options = File::options();
            let file = options.create(true).read(true).write(true).open(&path)?;
            let (mut end, mut last) = (file.metadata()?.len(), [0]);
            while end > 0 {
                file.read_exact_at(&mut last, end - 1)?;
                if last == *b"\n" {
                    break;
                }
                end -= 1;
            }
            file.set_len(end)?;
            io::Result::Ok((file, end))
        };
        let (file, end) = open().map_err(Error::at(&path))?;
        Ok(Self { file, path, end })
    }

    /// Returns the new line's offset.
    pub fn append(&mut self, value: &impl Serialize) -> Result<u64, Error> {
        let mut line = serde_json::to_vec(value).map_err(Error::at(&self.path))?;
        line.push(b'\n');
        let offset = self.end;
        (self.file.write_all_at(&line, offset)).map_err(Error::at(&self.path))?;
        self.end += line.len() as u64;
        Ok(offset)
    }
}

/// Visits every whole line with its offset. A missing file has none.
pub(crate) fn read<T: DeserializeOwned>(
    path: &Path,
    mut visit: impl FnMut(u64, T),
) -> Result<(), Error> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result.map_err(Error::at(path))?,
    };
    let mut offset = 0;
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        if line.ends_with(b"\n") {
            visit(
                offset,
                serde_json::from_slice(line).map_err(Error::at(path))?,
            );
        }
        offset += line.len() as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_is_dropped_and_later_lines_count() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lines");
        fs::write(&path, "\"whole\"\n\"a much longer line, torn").unwrap();
        let lines = || {
            let mut lines: Vec<String> = Vec::new();
            read(&path, |_, line| lines.push(line)).unwrap();
            lines
        };
        assert_eq!(lines(), ["whole"]);
        Appender::open(path.clone())
            .unwrap()
            .append(&"next")
            .unwrap();
        assert_eq!(lines(), ["whole", "next"]);
    }
}
