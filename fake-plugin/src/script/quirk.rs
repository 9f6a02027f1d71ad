use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::duration;

/// A departure from the specification, for one call or for all of them.
/// A call that a quirk does not concern ignores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    /// Answer as usual, but change nothing.
    SkipWork,
    /// Add this many bytes to the reply, in a field that CSI does not define.
    Pad(u32),
    /// Send a reply that cannot be decoded.
    Garble,
    /// Take no lock, and look a name up on arrival: overlapping creates make
    /// two volumes.
    NoLock,
    /// Lock the whole node: overlapping calls for one node get `ABORTED`.
    LockNode,
    /// Carry out calls that are out of order.
    NoOrderChecks,

    /// Create, but leave the id out of the reply.
    NoId,
    /// Create nothing, and answer with the id of some other volume or snapshot.
    OtherId,
    /// Create nothing, and answer with this id.
    ReplyId(String),
    /// Give the new volume or snapshot this id.
    NewId(String),
    /// Give it a random id, as most drivers do. Otherwise ids rise in order.
    RandomId,
    /// Create or expand to this size, whatever was asked.
    Capacity(i64),
    /// Report a capacity of zero, which means unknown.
    UnknownCapacity,
    /// Create an empty volume instead of a restore or clone.
    IgnoreSource,
    /// Create again although the name exists.
    Duplicate,
    /// Answer `ALREADY_EXISTS` for any name that was ever deleted.
    RefuseDeletedNames,
    /// Answer `ALREADY_EXISTS` to the replay of a clone.
    RefuseCloneReplay,
    /// Give the new volume its name as its id.
    NameAsId,
    /// Give a new snapshot the size of the bytes that its source uses.
    SnapshotSizeUsed,
    /// Note each volume's file system at its first use: this one, if the host names none.
    DefaultFsType(String),
    /// Answer `ABORTED`, as if it were in progress, to a create that has this parameter.
    AbortParameter(String),
    /// Put each volume in two topologies, and refuse a create that offers fewer.
    Regional,
    /// Note a volume's size in its context, and go back to that size at each stage.
    SizeFromContext,

    /// A volume is the directory of a share that its id or its context names.
    Directories,
    /// With `Directories`, archiving first removes an earlier archive.
    ReplaceArchive,
    /// For this long after a delete, answer another of the same id with OK and do nothing.
    RememberDeletes(#[serde(with = "duration")] Duration),
    /// Answer OK and do nothing unless the id to delete contains `pvc-<UUID>`.
    DeleteOnlyPvcIds,
    /// Answer OK to DeleteVolume, and keep the volume.
    DeleteNothing,
    /// DeleteVolume answers `FAILED_PRECONDITION` while the volume has snapshots.
    SnapshotsHoldSource,
    /// DeleteVolume takes the volume's snapshots with it, without a word.
    SnapshotsGoWithSource,
    /// The secret with this key chooses an account, which sees only what it made.
    Accounts(String),

    /// Look-ups succeed for a volume that does not exist.
    ConfirmAnyId,
    /// ValidateVolumeCapabilities confirms no access mode but `SINGLE_NODE_WRITER`.
    ConfirmOnlySingleWriter,
    /// Look-ups answer `INTERNAL` for a missing volume.
    MissingIsInternal,
    /// Look-ups miss every volume that this process has not answered a create for.
    ForgetOnRestart,
    /// ControllerGetVolume answers OK and abnormal for a missing volume.
    MissingIsAbnormal,
    /// Teardown of something that is gone answers `NOT_FOUND`.
    MissingIsNotFound,
    /// NodeUnpublishVolume unmounts, but leaves a file in the target.
    LeaveFiles,
    /// Serve mount volumes by FUSE from this process, and take any mount for a good one.
    Fuse,
    /// Refuse to stage or publish a path that is on record, mounted or not.
    RefuseRepublish,
    /// A read-only block publish gives a writable device.
    WritableDevice,
    /// Unpublish and unstage detach lazily, so they succeed under an open file.
    LazyUnmount,
    /// Stage and publish answer `INVALID_ARGUMENT` to this mount flag.
    RefuseFlag(String),
    /// Advertise expansion, but neither `ONLINE` nor `OFFLINE`.
    NoExpansionMode,
    /// Advertise a Controller service that has no capability, and serves nothing else.
    HollowController,
    /// Report health as CSI 1.13 does: by NodeGetVolumeHealth, and with no condition in other replies.
    HealthCalls,
    /// Report every mounted volume as unwell, with this message.
    Unhealthy(String),
    /// List every volume as abnormal, with this message.
    ListedUnhealthy(String),
    /// Advertise `VOLUME_MOUNT_GROUP`. The group shows in the log of calls, and changes no file.
    MountGroup,
    /// NodeGetInfo answers `UNIMPLEMENTED`.
    NoNodeInfo,
    /// ControllerExpandVolume says that nodes have nothing to do, as for a block volume.
    NoNodeStep,
    /// NodeExpandVolume answers OK, and the file system keeps its size.
    GrowsLater,
    /// NodeUnpublishVolume fails, and forgets nothing, if it cannot remove the target.
    MustRemoveTarget,
    /// NodePublishVolume fails if its target is there already, unless the volume is mounted on it.
    MustMakeTarget,
    /// Stage on a directory or file in the staging path, beside a file of the driver's own.
    StageBelow,
    /// Staging mounts nothing, and NodePublishVolume writes in the staging path.
    StageScratch,
    /// Probe answers `ready = false`.
    NotReady,
    /// Probe leaves `ready` unset.
    ReadyUnset,

    /// List at most this many entries a page.
    PageSize(usize),
    /// List without regard to `max_entries`.
    IgnoreMaxEntries,
    /// Never give a token, so that a short page looks complete.
    NoToken,
    /// Answer `ABORTED` to any token.
    RejectTokens,
    /// Give a token on the last page that leads back to the first.
    LoopTokens,
    /// List every entry and capability twice.
    RepeatEntries,
    /// Leave this id out of listings.
    Omit(String),
    /// Go on listing what has been deleted.
    ListDeleted,
}

/// The quirks that apply to one call: its fault's, then the plugin's.
#[derive(Clone, Copy)]
pub(crate) struct Quirks<'a>(pub [&'a [Quirk]; 2]);

impl<'a> Quirks<'a> {
    pub fn has(self, quirk: &Quirk) -> bool {
        self.0.iter().any(|quirks| quirks.contains(quirk))
    }

    pub fn iter(self) -> impl Iterator<Item = &'a Quirk> {
        self.0.into_iter().flatten()
    }
}

/// The value of the first quirk of one kind.
macro_rules! quirk_value {
    ($quirks:expr, $kind:ident) => {
        $quirks.iter().find_map(|quirk| match quirk {
            $crate::Quirk::$kind(value) => Some(value.clone()),
            _ => None,
        })
    };
}
pub(crate) use quirk_value;
