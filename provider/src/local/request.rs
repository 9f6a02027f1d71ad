//! Reading the fields that several CSI requests have.

use std::path::PathBuf;

use csi_proto::{
    self as csi,
    volume_capability::{AccessType, access_mode::Mode},
};

use super::{
    error::{Result, fail},
    file_system::FileSystem,
    id::Id,
    pool::Image,
};
use crate::{
    host::loops::SECTOR_BYTES,
    model::{AssetKind, Map},
};

/// The parameters that name a file system, for a caller that has no other way.
const FS_TYPE_KEYS: [&str; 2] = ["fsType", "csi.storage.k8s.io/fstype"];
/// Hosts add such parameters for every driver.
const HOST_KEYS: &str = "csi.storage.k8s.io/";

/// How a volume is to be used.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Block,
    /// `None` takes whichever it has.
    Mount(Option<FileSystem>),
}

pub struct Capability {
    pub form: Form,
    pub mode: Mode,
    pub flags: Vec<String>,
}

pub fn required<'a>(field: &str, text: &'a str) -> Result<&'a str> {
    if text.is_empty() {
        fail!(InvalidArgument, "{field} is required");
    }
    Ok(text)
}

pub fn path(field: &str, text: &str) -> Result<PathBuf> {
    if !required(field, text)?.starts_with('/') {
        fail!(InvalidArgument, "{field} must be an absolute path");
    }
    Ok(text.into())
}

/// `None` if it cannot be one of ours.
pub fn any_id(kind: AssetKind, text: &str) -> Result<Option<Id>> {
    let field = format!("the {}'s id", kind.backend_noun());
    Ok(Id::parse(kind, required(&field, text)?))
}

pub fn id(kind: AssetKind, text: &str) -> Result<Id> {
    match any_id(kind, text)? {
        Some(id) => Ok(id),
        None => fail!(NotFound, "there is no {} {text:?}", kind.backend_noun()),
    }
}

fn file_system(text: &str) -> Result<Option<FileSystem>> {
    match text.parse() {
        Ok(kind) => Ok(Some(kind)),
        Err(_) if text.is_empty() => Ok(None),
        Err(_) => fail!(
            InvalidArgument,
            "the local driver has no file system {text:?}; use ext4 or xfs"
        ),
    }
}

pub fn capability(asked: Option<&csi::VolumeCapability>) -> Result<Capability> {
    let (form, flags) = match asked.and_then(|it| it.access_type.as_ref()) {
        Some(AccessType::Block(_)) => (Form::Block, Vec::new()),
        Some(AccessType::Mount(it)) => (
            Form::Mount(file_system(&it.fs_type)?),
            it.mount_flags.clone(),
        ),
        None => fail!(InvalidArgument, "a volume capability is required"),
    };
    match asked
        .and_then(|it| it.access_mode)
        .unwrap_or_default()
        .mode()
    {
        mode @ (Mode::SingleNodeWriter
        | Mode::SingleNodeReaderOnly
        | Mode::SingleNodeSingleWriter
        | Mode::SingleNodeMultiWriter) => Ok(Capability { form, mode, flags }),
        _ => fail!(
            InvalidArgument,
            "a local disk is on one machine; use a single-node access mode"
        ),
    }
}

/// The one form that meets all of them.
pub fn form(capabilities: &[csi::VolumeCapability], parameters: &Map) -> Result<Form> {
    let mut forms = Vec::new();
    for asked in capabilities {
        forms.push(capability(Some(asked))?.form);
    }
    for (key, value) in parameters {
        if FS_TYPE_KEYS.iter().any(|it| it.eq_ignore_ascii_case(key)) {
            // A block copy of a disk inherits the parameter.
            if forms != [Form::Block] {
                forms.push(Form::Mount(file_system(value)?));
            }
        } else if !key.starts_with(HOST_KEYS) {
            fail!(
                InvalidArgument,
                "the local driver has no parameter {key:?}; its only one is fsType"
            );
        }
    }
    let both = |a: Form, b: Form| match (a, b) {
        (Form::Mount(None), Form::Mount(_)) => Ok(b),
        (Form::Mount(_), Form::Mount(None)) => Ok(a),
        _ if a == b => Ok(a),
        _ => fail!(InvalidArgument, "a volume cannot be both {a} and {b}"),
    };
    let first = forms.first().copied().unwrap_or(Form::Mount(None));
    forms.into_iter().try_fold(first, both)
}

impl Form {
    pub fn of(image: &Image) -> Self {
        (image.record.file_system).map_or(Self::Block, |it| Self::Mount(Some(it.kind)))
    }

    /// Why the image cannot be used in this way.
    pub fn conflict(self, image: &Image) -> Option<String> {
        let has = Self::of(image);
        let fits = self == has || (self == Self::Mount(None) && has != Self::Block);
        (!fits).then(|| format!("{} is {has}, and cannot be used as {self}", image.id))
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Block => "a block device",
            Self::Mount(None) => "a file system",
            Self::Mount(Some(kind)) => kind.into(),
        })
    }
}

/// The sizes that a caller accepts.
#[derive(Clone, Copy)]
pub struct Range {
    least: Option<u64>,
    most: u64,
}

impl Range {
    pub fn new(asked: Option<csi::CapacityRange>) -> Result<Self> {
        let asked = asked.unwrap_or_default();
        let bound = |bytes: i64| -> Result<_> {
            match u64::try_from(bytes) {
                Ok(bytes) => Ok(Some(bytes).filter(|it| *it > 0)),
                Err(_) => fail!(InvalidArgument, "a size cannot be negative"),
            }
        };
        Ok(Self {
            least: bound(asked.required_bytes)?,
            most: bound(asked.limit_bytes)?.unwrap_or(i64::MAX.cast_unsigned()),
        })
    }

    pub fn has(self, bytes: u64) -> bool {
        (self.least.unwrap_or(0)..=self.most).contains(&bytes)
    }

    /// The least size in whole sectors that is `floor` or more. With no lower bound it is `usual`,
    /// if that fits.
    pub fn choose(self, floor: u64, usual: u64) -> Result<u64> {
        let unasked = usual.min(self.most / SECTOR_BYTES * SECTOR_BYTES);
        let bytes = (self.least.unwrap_or(unasked).max(floor)).next_multiple_of(SECTOR_BYTES);
        if bytes > self.most {
            fail!(
                OutOfRange,
                "the volume would need {bytes} bytes, and the limit is {}",
                self.most
            );
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_range_gives_whole_blocks_within_it_or_is_refused(
            required: i64, limit: i64, shifts: [u8; 2], floor in 1..1u64 << 30,
        ) {
            let asked = csi::CapacityRange {
                required_bytes: required >> (shifts[0] % 64),
                limit_bytes: limit >> (shifts[1] % 64),
            };
            if let Ok(range) = Range::new(Some(asked))
                && let Ok(bytes) = range.choose(floor, 1 << 30)
            {
                assert!(range.has(bytes) && bytes >= floor && bytes.is_multiple_of(SECTOR_BYTES));
            }
        }
    }
}
