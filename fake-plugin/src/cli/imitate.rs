//! The settings that make the plugin resemble a real driver.

use std::time::Duration;

use crate::{Capability as C, Quirk as Q, Settings};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Driver {
    Nfs,
    Juicefs,
    Hetzner,
    CephRbd,
    Seaweedfs,
    Ebs,
    Iscsi,
    Rclone,
}

impl Driver {
    pub fn apply(self, settings: &mut Settings) {
        let (name, quirks, disabled): (_, &[Q], &[C]) = match self {
            Self::Nfs => (
                "nfs.csi.k8s.io",
                &[
                    Q::Directories,
                    Q::RememberDeletes(Duration::from_secs(60)),
                    Q::ConfirmAnyId,
                    Q::SnapshotSizeUsed,
                    Q::NoOrderChecks,
                    Q::NoExpansionMode,
                ],
                &[],
            ),
            Self::Juicefs => (
                "csi.juicefs.com",
                &[Q::NameAsId, Q::DeleteOnlyPvcIds, Q::ForgetOnRestart],
                &[C::ListVolumes, C::GetVolume],
            ),
            Self::Hetzner => (
                "csi.hetzner.cloud",
                &[Q::MissingIsInternal],
                &[C::GetVolume],
            ),
            Self::CephRbd => (
                "rbd.csi.ceph.com",
                &[
                    Q::DefaultFsType("ext2".into()),
                    Q::ConfirmAnyId,
                    Q::ConfirmOnlySingleWriter,
                    Q::StageBelow,
                    Q::MustRemoveTarget,
                ],
                &[C::ListVolumes, C::GetVolume],
            ),
            Self::Seaweedfs => (
                "seaweedfs-csi-driver",
                &[Q::ConfirmOnlySingleWriter, Q::SizeFromContext],
                &[C::ListVolumes, C::GetVolume],
            ),
            Self::Ebs => (
                "ebs.csi.aws.com",
                &[Q::NoExpansionMode, Q::AbortParameter("iopsPerGB".into())],
                &[C::ListVolumes, C::GetVolume],
            ),
            Self::Rclone => (
                "rclone.csi.veloxpack.io",
                &[Q::DeleteNothing, Q::ConfirmAnyId],
                &[C::ListVolumes, C::GetVolume],
            ),
            Self::Iscsi => (
                "iscsi.csi.k8s.io",
                &[Q::HollowController],
                &[C::StageUnstageVolume, C::NodeExpandVolume],
            ),
        };
        settings.driver_name = name.into();
        settings.quirks.extend_from_slice(quirks);
        settings.disabled.extend(disabled);
        if !matches!(self, Self::CephRbd) {
            settings.disabled.insert(C::GroupSnapshots);
        }
    }
}
