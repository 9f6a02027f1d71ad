//! The drivers that need special care to be safe, by the name that GetPluginInfo gives.
//! `docs/known-drivers.md` describes each.

use super::{Code, Layout};

#[derive(Debug)]
pub struct Quirks {
    names: &'static [&'static str],
    /// The parameter that says where the data goes. The driver takes over whatever is
    /// there, and a delete erases it.
    pub location_parameter: Option<&'static str>,
    /// Without that parameter, a volume can be the whole share.
    pub needs_location: bool,
    /// How an id names a directory.
    pub layout: Option<Layout>,
    /// It deletes only a volume whose name has this in it, and answers OK for others.
    pub name_format: Option<&'static str>,
    /// What its Kubernetes manifests ask for when the user does not.
    pub fs_type: Option<&'static str>,
    /// Its answers about one id come from memory, so they are wrong either way.
    pub look_ups_mean_nothing: bool,
    /// Mounting a volume that does not exist fails, and changes nothing.
    pub mount_proves_presence: bool,
    /// A volume's context is its parameters, and what the layout adds.
    pub context_is_parameters: bool,
    /// Without secrets, it answers OK to a delete and does nothing.
    pub deletes_need_secrets: bool,
    /// It answers OK to every delete, and keeps the data.
    pub deletes_nothing: bool,
    /// The replay of a delete that archived the volume removes the archive.
    pub replay_removes_archive: bool,
    /// How a mount flag starts that puts the data where a delete does not look.
    pub refused_flag: Option<&'static str>,
    /// It confirms no access mode but SINGLE_NODE_WRITER, though it serves others.
    pub confirms_only_single_writer: bool,
    /// The key of the context from which each mount takes its size limit, in bytes.
    pub size_in_context: Option<&'static str>,
    /// An unpublish disconnects every volume that has the same value for this key of its context.
    pub connection_key: Option<&'static str>,
    /// A parameter that names one directory for every volume, and what to write instead.
    pub refused_parameter: Option<(&'static str, &'static str)>,
    /// Its snapshots are known to stay usable once their volume is deleted. Some drivers delete
    /// them with it, and say nothing.
    pub snapshots_outlive_volumes: bool,
    /// Errors that mean "there is no such volume": the code, and all that the message has in it.
    not_found: &'static [(Code, &'static [&'static str])],
}

const NONE: Quirks = Quirks {
    names: &[],
    location_parameter: None,
    needs_location: false,
    layout: None,
    name_format: None,
    fs_type: None,
    look_ups_mean_nothing: false,
    mount_proves_presence: false,
    context_is_parameters: false,
    deletes_need_secrets: false,
    deletes_nothing: false,
    replay_removes_archive: false,
    refused_flag: None,
    confirms_only_single_writer: false,
    size_in_context: None,
    connection_key: None,
    refused_parameter: None,
    snapshots_outlive_volumes: false,
    not_found: &[],
};

const NO_FILE: &str = "no such file or directory";

static DRIVERS: &[Quirks] = &[
    Quirks {
        names: &["nfs.csi.k8s.io"],
        snapshots_outlive_volumes: true,
        location_parameter: Some("subDir"),
        layout: Some(Layout(&[("server", ""), ("share", "/"), ("subDir", "")])),
        mount_proves_presence: true,
        context_is_parameters: true,
        // How it answers the replay of a delete, once it has forgotten the first.
        not_found: &[
            (
                Code::Internal,
                &["failed to remove empty directories", NO_FILE],
            ),
            (Code::Internal, &["archive subdirectory(", NO_FILE]),
        ],
        ..NONE
    },
    Quirks {
        names: &["smb.csi.k8s.io"],
        location_parameter: Some("subDir"),
        needs_location: true,
        layout: Some(Layout(&[("source", "//"), ("subDir", "")])),
        mount_proves_presence: true,
        context_is_parameters: true,
        deletes_need_secrets: true,
        replay_removes_archive: true,
        ..NONE
    },
    Quirks {
        names: &["csi.juicefs.com"],
        layout: Some(Layout(&[("subPath", "")])),
        name_format: Some("pvc-{uuid}"),
        look_ups_mean_nothing: true,
        refused_flag: Some("subdir="),
        context_is_parameters: true,
        deletes_need_secrets: true,
        ..NONE
    },
    Quirks {
        names: &["rbd.csi.ceph.com"],
        snapshots_outlive_volumes: true,
        fs_type: Some("ext4"),
        context_is_parameters: true,
        confirms_only_single_writer: true,
        ..NONE
    },
    Quirks {
        names: &["cephfs.csi.ceph.com"],
        context_is_parameters: true,
        ..NONE
    },
    Quirks {
        names: &["seaweedfs-csi-driver"],
        refused_parameter: Some(("path", "parentDir")),
        confirms_only_single_writer: true,
        size_in_context: Some("volumeCapacity"),
        ..NONE
    },
    Quirks {
        names: &["rclone.csi.veloxpack.io"],
        location_parameter: Some("remotePath"),
        needs_location: true,
        context_is_parameters: true,
        deletes_nothing: true,
        ..NONE
    },
    Quirks {
        names: &["iscsi.csi.k8s.io"],
        connection_key: Some("iqn"),
        ..NONE
    },
    Quirks {
        names: &["csi.hetzner.cloud"],
        not_found: &[(Code::Internal, &["volume not found"])],
        ..NONE
    },
    Quirks {
        names: &[
            "local.diskward",
            "fake.csi.diskward",
            "hostpath.csi.k8s.io",
            "ebs.csi.aws.com",
            "pd.csi.storage.gke.io",
            "disk.csi.azure.com",
        ],
        snapshots_outlive_volumes: true,
        ..NONE
    },
    Quirks {
        names: &["file.csi.azure.com"],
        location_parameter: Some("shareName"),
        ..NONE
    },
    Quirks {
        names: &["blob.csi.azure.com"],
        location_parameter: Some("containerName"),
        ..NONE
    },
];

impl Quirks {
    pub fn of(driver: &str) -> &'static Self {
        let known = DRIVERS.iter().find(|it| it.names.contains(&driver));
        known.unwrap_or(&NONE)
    }

    pub fn means_not_found(&self, code: Code, message: &str) -> bool {
        code == Code::NotFound
            || (self.not_found.iter())
                .any(|(its, words)| *its == code && words.iter().all(|it| message.contains(it)))
    }
}
