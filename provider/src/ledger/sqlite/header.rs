//! The start of the main file, read without SQLite, which would first apply the log to it.

use std::{fs::File, os::unix::fs::FileExt};

const MAGIC: &[u8] = b"SQLite format 3\0";

pub struct Header([u8; 32]);

impl Header {
    /// `None` unless the file starts as a database does.
    pub fn read(file: &File) -> Option<Self> {
        let mut bytes = [0; 32];
        file.read_exact_at(&mut bytes, 0).ok()?;
        bytes.starts_with(MAGIC).then_some(Self(bytes))
    }

    /// A backup, or a new file, has never been in WAL mode.
    pub fn has_been_logged(&self) -> bool {
        self.0[18] != 1
    }

    /// How long the file is, once a checkpoint under way has ended.
    pub fn length(&self) -> u64 {
        let [.., a, b, c, d] = self.0;
        let page = match u16::from_be_bytes([self.0[16], self.0[17]]) {
            1 => 1 << 16,
            bytes => u64::from(bytes),
        };
        page * u64::from(u32::from_be_bytes([a, b, c, d]))
    }
}
