//! Validation of the fields that several requests share.

use std::path::Path;

use csi_proto::{
    CapacityRange, VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};
use tonic::Status;

use super::{Context, Reply};
use crate::{Access, Capability, Volume, state::Map};

const MAX_NAME_BYTES: usize = 128;
const DEFAULT_BYTES: i64 = 1 << 30;

pub(super) fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("{field} is required"))
}

pub(super) fn required(field: &str, value: &str) -> Reply<()> {
    if value.is_empty() {
        Err(missing(field))
    } else {
        Ok(())
    }
}

pub(super) fn name(name: &str) -> Reply<()> {
    required("name", name)?;
    let banned = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
    if name.len() > MAX_NAME_BYTES || name.contains(banned) {
        let message = "a name has at most 128 bytes and no control characters";
        return Err(Status::invalid_argument(message));
    }
    Ok(())
}

pub(super) fn path<'a>(field: &str, value: &'a str) -> Reply<&'a Path> {
    required(field, value)?;
    let path = Path::new(value);
    if !path.is_absolute() {
        return Err(Status::invalid_argument(format!(
            "{field} must be absolute"
        )));
    }
    Ok(path)
}

/// Any key is supported that starts with a lower-case letter.
pub(super) fn mutable_parameters(cx: &Context<'_>, parameters: &Map) -> Reply<()> {
    for key in parameters.keys() {
        cx.demand(Capability::ModifyVolume, "mutable_parameters")?;
        if !key.starts_with(|c: char| c.is_ascii_lowercase()) {
            let message = format!("{key} is not a mutable parameter");
            return Err(Status::invalid_argument(message));
        }
    }
    Ok(())
}

pub(super) fn passed_back(field: &str, sent: &Map, given: &Map) -> Reply<()> {
    match given
        .iter()
        .find(|(key, value)| sent.get(*key) != Some(value))
    {
        Some((key, _)) => Err(Status::invalid_argument(format!(
            "{field} must carry {key} as the plugin returned it"
        ))),
        None => Ok(()),
    }
}

/// How a caller means to use a volume.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub access: Access,
    mode: Mode,
}

impl Use {
    pub fn of(cx: &Context<'_>, capability: Option<&VolumeCapability>) -> Reply<Self> {
        let capability = capability.ok_or_else(|| missing("volume_capability"))?;
        let access = match capability.access_type {
            Some(AccessType::Mount(_)) => Access::Mount,
            Some(AccessType::Block(_)) => Access::Block,
            None => return Err(missing("access_type")),
        };
        let mode = capability.access_mode.map_or(Mode::Unknown, |it| it.mode());
        if mode == Mode::Unknown {
            return Err(missing("access_mode"));
        }
        if matches!(
            mode,
            Mode::SingleNodeSingleWriter | Mode::SingleNodeMultiWriter
        ) {
            cx.demand(Capability::SingleNodeMultiWriter, mode.as_str_name())?;
        }
        Ok(Self { access, mode })
    }

    pub fn suits(self, volume: &Volume) -> Reply<()> {
        if self.access == volume.access {
            return Ok(());
        }
        let message = format!("{} has {:?} access only", volume.id, volume.access);
        Err(Status::invalid_argument(message))
    }

    pub fn is_multi_node(self) -> bool {
        matches!(
            self.mode,
            Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter
        )
    }

    pub fn allows_several_targets(self) -> bool {
        self.is_multi_node() || self.mode == Mode::SingleNodeMultiWriter
    }

    pub fn is_read_only(self) -> bool {
        matches!(
            self.mode,
            Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly
        )
    }
}

/// The sizes that a caller accepts.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub least: i64,
    most: i64,
}

impl Sizes {
    pub fn of(range: Option<CapacityRange>) -> Reply<Self> {
        let range = range.unwrap_or_default();
        let least = range.required_bytes;
        let most = if range.limit_bytes == 0 {
            i64::MAX
        } else {
            range.limit_bytes
        };
        if least < 0 || most < least {
            return Err(Status::invalid_argument(
                "capacity_range is negative or empty",
            ));
        }
        Ok(Self { least, most })
    }

    pub fn contain(self, bytes: i64) -> bool {
        (self.least..=self.most).contains(&bytes)
    }

    /// The size for a volume that must hold `content` bytes.
    pub fn pick(self, content: Option<i64>) -> Reply<i64> {
        let bytes = match (self.least, content) {
            (0, None) => DEFAULT_BYTES.min(self.most),
            (least, content) => least.max(content.unwrap_or(0)),
        };
        if !self.contain(bytes) {
            let message = format!("the volume needs {bytes} bytes, which is over limit_bytes");
            return Err(Status::out_of_range(message));
        }
        Ok(bytes)
    }
}
