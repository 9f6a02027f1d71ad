//! Disks that grow by themselves.

use serde::{Deserialize, Serialize};

use super::{OperationId, Size, Space};

const MIB: u64 = 1 << 20;

/// A profile's `auto_expand`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, derive_more::Display)]
#[display("at {at_percent}%, by {by}, up to {up_to}")]
pub struct AutoExpand {
    pub at_percent: u8,
    pub by: Increment,
    pub up_to: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, derive_more::Display)]
pub enum Increment {
    Size(Size),
    /// Of the size that the disk has.
    #[display("{_0}%")]
    Percent(u16),
}

impl AutoExpand {
    /// Goes by the percentage that `df` shows.
    pub fn is_crossed(&self, space: &Space) -> bool {
        space.percent_used() >= self.at_percent
    }

    pub fn size_after(&self, size: Size) -> Size {
        let more = match self.by {
            Increment::Size(by) => by.bytes(),
            Increment::Percent(percent) => {
                let mebibytes = size.bytes().div_ceil(MIB) * u64::from(percent);
                mebibytes.div_ceil(100).saturating_mul(MIB)
            }
        };
        size.plus(more).map_or(self.up_to, |it| it.min(self.up_to))
    }
}

/// A disk's latest automatic expansion. It is on record before its operation is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth {
    pub operation: OperationId,
    pub to: Size,
    /// What the file system had then. Until it has more, its figures are those that were answered.
    pub capacity: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_whole_mebibytes_and_stops_at_the_cap() {
        let after = |by, size: &str| {
            let (at_percent, up_to) = (80, "3GiB".parse().unwrap());
            let policy = AutoExpand {
                at_percent,
                by,
                up_to,
            };
            policy.size_after(size.parse().unwrap()).to_string()
        };
        assert_eq!(after(Increment::Size(Size::GIB), "1GiB"), "2GiB");
        assert_eq!(after(Increment::Size(Size::GIB), "2.5GiB"), "3GiB");
        assert_eq!(after(Increment::Percent(10), "64MiB"), "71MiB");
        assert_eq!(after(Increment::Percent(1000), "7EiB"), "3GiB");
    }
}
