//! Digests, and the files that they name.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

/// A SHA-256 digest, whose digits are safe to use as a file's name.
#[derive(Clone, PartialEq, derive_more::Display)]
#[display("sha256:{_0}")]
pub struct Sha(String);

impl Sha {
    pub fn parse(digest: &str) -> io::Result<Self> {
        let is_valid = |hex: &&str| hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit());
        let hex = digest.strip_prefix("sha256:").filter(is_valid);
        (hex.map(|it| Self(it.to_ascii_lowercase())))
            .ok_or_else(|| io::Error::other(format!("{digest:?} is not a SHA-256 digest")))
    }

    pub fn of(mut content: impl Read) -> io::Result<Self> {
        let (mut hash, mut chunk) = (Sha256::new(), vec![0; 1 << 16]);
        while let length @ 1.. = content.read(&mut chunk)? {
            hash.update(&chunk[..length]);
        }
        Ok(Self(
            hash.finalize()
                .iter()
                .map(|it| format!("{it:02x}"))
                .collect(),
        ))
    }

    pub fn check(&self, content: impl Read) -> io::Result<()> {
        match Self::of(content)? {
            found if found == *self => Ok(()),
            found => Err(io::Error::other(format!(
                "{self} is damaged: its content has the digest {found}"
            ))),
        }
    }

    pub fn in_layout(&self, dir: &Path) -> PathBuf {
        dir.join("blobs/sha256").join(&self.0)
    }

    pub fn pulled(&self, dir: &Path) -> PathBuf {
        dir.join(&self.0)
    }

    pub fn partial(&self, dir: &Path) -> PathBuf {
        dir.join(format!("{}.partial", self.0))
    }
}
