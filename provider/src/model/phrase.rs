//! A request in words, for a dry run and for the history.

use std::fmt;

use super::{AssetName, CreateDisk, Map, PublishDisk, Release, Request, Untracked, is_default};

/// As `a=1, b=2`.
pub fn pairs(map: &Map) -> String {
    Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

/// As `set the label a=1 and remove the labels b, c`.
pub fn relabelling<'a>(set: &Map, remove: impl IntoIterator<Item = &'a String>) -> String {
    let removed = Vec::from_iter(remove.into_iter().map(String::as_str));
    let parts = [
        ("set", set.len(), pairs(set)),
        ("remove", removed.len(), removed.join(", ")),
    ];
    let words = parts
        .into_iter()
        .filter_map(|(verb, count, labels)| match count {
            0 => None,
            1 => Some(format!("{verb} the label {labels}")),
            _ => Some(format!("{verb} the labels {labels}")),
        });
    Vec::from_iter(words).join(" and ")
}

/// What follows "asked to" or "would". Parameters' values are left out, since anybody may read it.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Request::*;
        let by_force = |force: bool| if force { " by force" } else { "" };
        match self {
            CreateDisk(it) | CreateScratchDisk(it) => create(f, it),
            PublishDisk(it) => publish(f, it),
            DestroyDisk { name, .. } => write!(f, "destroy disk {name}"),
            RenameDisk { name, new_name } => write!(f, "rename disk {name} to {new_name}"),
            RenameSnapshot { name, new_name } => write!(f, "rename snapshot {name} to {new_name}"),
            RestoreDisk { name, snapshot } => {
                write!(f, "restore disk {name} from snapshot {snapshot}")
            }
            MoveDisk(it) => {
                write!(f, "move disk {}", it.name)?;
                it.plugin
                    .iter()
                    .try_for_each(|it| write!(f, " to plugin {it}"))?;
                it.profile
                    .iter()
                    .try_for_each(|it| write!(f, " with profile {it}"))
            }
            ExportDisk { name, .. } => write!(f, "export disk {name}"),
            ImportDisk { disk, .. } => write!(f, "import disk {}", disk.name),
            CopyData(_) => write!(f, "copy the data"),
            CommitDraft { draft, onto: None } => write!(f, "put disk {draft} into service"),
            CommitDraft {
                draft,
                onto: Some(name),
            } => write!(f, "give disk {name} the volume of {draft}"),
            RestoreTrash { name, new_name } => {
                write!(f, "take {name} out of the trash")?;
                new_name.iter().try_for_each(|it| write!(f, " as {it}"))
            }
            PurgeTrash { name, .. } => write!(f, "purge {name} from the trash"),
            CreateGroupSnapshot { name, disks, .. } => {
                let disks = Vec::from_iter(disks.iter().map(AssetName::as_str)).join(", ");
                write!(f, "take snapshot {name} of the disks {disks}")
            }
            UnpublishDisk {
                name,
                holder,
                release,
                ..
            } => {
                let force = by_force(*release == Release::Force);
                write!(f, "unpublish disk {name} for {holder}{force}")
            }
            ExpandDisk {
                name,
                size,
                is_relative,
            } => {
                let how = if *is_relative { "by" } else { "to" };
                write!(f, "expand disk {name} {how} {size}")
            }
            ModifyDisk { name, parameters } => {
                let keys = Vec::from_iter(parameters.keys().map(String::as_str)).join(", ");
                write!(f, "modify {keys} of disk {name}")
            }
            LabelDisk { name, set, remove } => {
                write!(f, "{} on disk {name}", relabelling(set, remove))
            }
            CreateSnapshot { name, disk, .. } => write!(f, "take snapshot {name} of disk {disk}"),
            DestroySnapshot { name } => write!(f, "destroy snapshot {name}"),
            ProtectDisk { name } => write!(f, "protect disk {name}"),
            UnprotectDisk { name } => write!(f, "unprotect disk {name}"),
            ProtectSnapshot { name } => write!(f, "protect snapshot {name}"),
            UnprotectSnapshot { name } => write!(f, "unprotect snapshot {name}"),
            AdoptDisk(it) => write!(f, "adopt volume {} as disk {}", it.volume_id, it.name),
            AdoptSnapshot(it) => write!(f, "adopt {} as snapshot {}", it.snapshot_id, it.name),
            ForgetDisk { name } => write!(f, "forget disk {name}"),
            ForgetSnapshot { name } => write!(f, "forget snapshot {name}"),
            DeleteUntracked(it) => untracked(f, "delete", it),
            IgnoreUntracked(it) => untracked(f, "ignore", it),
            RetryLeftover { id } => write!(f, "retry leftover {id}"),
            SettleLeftover { id, found } => write!(f, "settle leftover {id} by deleting {found}"),
            DismissLeftover { id } => write!(f, "dismiss leftover {id}"),
            PausePlugin { name } => write!(f, "pause plugin {name}"),
            ResumePlugin { name } => write!(f, "resume plugin {name}"),
            RetireFramework { name } => write!(f, "retire framework {name}"),
            DetachDisk {
                name,
                member,
                force,
            } => {
                write!(
                    f,
                    "detach disk {name} from member {member}{}",
                    by_force(*force)
                )
            }
            DrainMember { name } => write!(f, "drain member {name}"),
            UndrainMember { name } => write!(f, "undrain member {name}"),
            RemoveMember { name } => write!(f, "remove member {name}"),
        }
    }
}

fn create(f: &mut fmt::Formatter<'_>, request: &CreateDisk) -> fmt::Result {
    write!(f, "create disk {}", request.name)?;
    if let Some(size) = request.size {
        write!(f, " of {size}")?;
    }
    if let Some((kind, name)) = &request.source {
        write!(f, " from {kind} {name}")?;
    }
    match &request.choice.profile {
        Some(profile) => write!(f, " with profile {profile}"),
        None => Ok(()),
    }
}

fn publish(f: &mut fmt::Formatter<'_>, request: &PublishDisk) -> fmt::Result {
    let access = if request.read_only { " read-only" } else { "" };
    write!(
        f,
        "publish disk {}{access} for {}",
        request.name, request.holder
    )?;
    if let Some(at) = &request.terms.at {
        write!(f, " at {at}")?;
    }
    match request.terms.ownership {
        ownership if is_default(&ownership) => Ok(()),
        ownership => write!(f, " with {ownership}"),
    }
}

fn untracked(f: &mut fmt::Formatter<'_>, verb: &str, it: &Untracked) -> fmt::Result {
    write!(
        f,
        "{verb} the untracked {} {}",
        it.kind.backend_noun(),
        it.id
    )
}
