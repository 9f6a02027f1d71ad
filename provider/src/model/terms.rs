//! What a holder may ask for beyond a path: a directory of its choice, an owner, and an end.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::{Reason, Refusal, Text, is_default};

const MAX_PATH_BYTES: usize = 1024;

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub at: Option<MountPoint>,
    pub ownership: Ownership,
    /// The owner as the caller wrote it, to show and to compare with a file.
    pub owner: Option<Text>,
    /// The hold is released once this has exited.
    pub process: Option<ProcessId>,
}

/// A directory that a holder has chosen: absolute, and spelled one way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MountPoint(PathBuf);

impl MountPoint {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Whether a mount at one would cover the other, or lie in it.
    pub fn overlaps(&self, other: &Path) -> bool {
        self.0.starts_with(other) || other.starts_with(&self.0)
    }

    pub fn is_below(&self, dir: &Path) -> bool {
        self.0.starts_with(dir) && self.0 != dir
    }
}

impl FromStr for MountPoint {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let path = PathBuf::from_iter(Path::new(text).components());
        let problem = if !path.is_absolute() {
            "does not start with /"
        } else if path.components().any(|it| it == Component::ParentDir) {
            "has `..` in it"
        } else if path.parent().is_none() {
            "is the root"
        } else if text.contains(Text::needs_escape) {
            "has a control character in it"
        } else if text.len() > MAX_PATH_BYTES {
            "is too long"
        } else {
            return Ok(Self(path));
        };
        Err(Reason::InvalidArgument.because(format!(
            "the directory {text:?} {problem}; give a full path, such as /srv/db"
        )))
    }
}

impl fmt::Display for MountPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// For the root of a disk. What is absent stays as it is.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub mode: Option<FileMode>,
}

impl Ownership {
    /// As `chown` takes it, in numbers.
    pub fn owner(&self) -> Option<String> {
        match (self.user, self.group) {
            (Some(user), Some(group)) => Some(format!("{user}:{group}")),
            (Some(user), None) => Some(user.to_string()),
            (None, group) => group.map(|group| format!(":{group}")),
        }
    }
}

impl fmt::Display for Ownership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.owner().map(|it| format!("owner {it}"));
        let mode = self.mode.map(|it| format!("mode {it}"));
        Vec::from_iter(owner.into_iter().chain(mode))
            .join(" and ")
            .fmt(f)
    }
}

/// Permission bits, with the sticky and set-id bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(transparent)]
#[display("{_0:04o}")]
pub struct FileMode(u32);

impl FileMode {
    const ALL: u32 = 0o7777;

    /// From what `stat` gives.
    pub fn of(st_mode: u32) -> Self {
        Self(st_mode & Self::ALL)
    }

    pub fn bits(self) -> u32 {
        self.0
    }
}

impl FromStr for FileMode {
    type Err = Refusal;

    /// Always octal, as for `chmod`.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let digits = text.trim().trim_start_matches("0o");
        let is_plain = digits.len() >= 3 && digits.bytes().all(|it| it.is_ascii_digit());
        let bits = u32::from_str_radix(digits, 8).ok();
        (bits.filter(|it| is_plain && *it <= Self::ALL).map(Self)).ok_or_else(|| {
            Reason::InvalidArgument.because(format!(
                "the mode {text:?} is not three or four octal digits; write it like 0750"
            ))
        })
    }
}

/// One process of one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// In ticks since the boot.
    pub started: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_spelled_one_way_or_refused() {
        for text in ["/srv/db", "/srv/db/", "//srv/./db"] {
            assert_eq!(text.parse::<MountPoint>().unwrap().to_string(), "/srv/db");
        }
        for text in ["", "srv", "/", "/.", "/srv/../etc", "/srv/a\nb", "/a\0"] {
            assert!(text.parse::<MountPoint>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_mode_is_octal_however_it_is_written() {
        for text in ["750", "0750", "0o750", " 00750 "] {
            assert_eq!(text.parse::<FileMode>().unwrap().bits(), 0o750);
        }
        for text in ["", "7", "75", "758", "17777", "+750", "rwx", "u+x"] {
            assert!(text.parse::<FileMode>().is_err(), "{text:?}");
        }
    }
}
