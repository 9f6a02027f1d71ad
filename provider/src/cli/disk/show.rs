//! Disks, as people read them.

use std::collections::BTreeSet;

use crate::{
    cli::{
        Context, Outcome,
        output::{self, flag, optional, phrase, word},
    },
    model::{AssetName, Space},
    proto::{Disk, Hold, ListRequest, Usage},
};

/// The newest are named, and `snapshot list` has the rest.
const SNAPSHOTS_SHOWN: usize = 10;

pub async fn one(context: &Context, name: &AssetName) -> Outcome {
    context.show(
        &context.client()?.disk_with_snapshots(name.as_str()).await?,
        describe,
    )
}

pub async fn list(context: &Context, filter: ListRequest) -> Outcome {
    let disks = context.client()?.disks(filter).all().await?;
    let header = [
        "NAME",
        "STATE",
        "SIZE",
        "USED",
        "AVAIL",
        "USE%",
        "PLUGIN",
        "MEMBER",
        "HOLDERS",
        "VOLUME ID",
    ];
    context.list(&disks, header, |disk| {
        let usage = disk.usage.clone().unwrap_or_default();
        let members = disk.holds.iter().map(|it| &it.member).chain(&disk.member);
        [
            disk.name.clone(),
            word(disk.state()),
            output::size(disk.size_bytes),
            optional(&usage.used_bytes.map(output::bytes)),
            optional(&usage.available_bytes.map(output::bytes)),
            percent(&usage),
            disk.plugin.clone(),
            phrase(BTreeSet::from_iter(members.cloned()), ","),
            phrase(BTreeSet::from_iter(disk.holds.iter().map(holder)), ","),
            optional(&disk.volume_id),
        ]
    })
}

fn holder(hold: &Hold) -> String {
    match hold.path {
        Some(_) => hold.holder.clone(),
        None => format!("{}({})", hold.holder, hold.state),
    }
}

fn percent(usage: &Usage) -> String {
    let both = usage.used_bytes.zip(usage.available_bytes);
    optional(&both.map(|(used, available)| format!("{}%", Space::percent(used, available))))
}

fn snapshots(disk: &Disk) -> String {
    let older = disk.snapshots.len().saturating_sub(SNAPSHOTS_SHOWN);
    let rest = flag(older > 0, &format!("and {older} older"));
    let newest = disk.snapshots.iter().rev().take(SNAPSHOTS_SHOWN);
    phrase(newest.cloned().chain([rest]), ", ")
}

fn describe(disk: &Disk) -> String {
    let kind = if disk.block { "block" } else { "mount" };
    let access = [
        kind.into(),
        optional(&disk.fs_type),
        disk.access_mode.clone(),
    ];
    let usage = disk.usage.clone().unwrap_or_default();
    let fields = output::fields([
        ("Disk", disk.name.clone()),
        ("State", word(disk.state())),
        (
            "Reserved by",
            output::labelled("operation", &disk.reserved_by),
        ),
        ("Protected", flag(disk.protected, "yes")),
        ("Scratch", flag(disk.scratch, "yes, from a plugin check")),
        ("Size", output::size(disk.size_bytes)),
        ("Usage", describe_usage(&usage)),
        ("Condition", optional(&usage.condition)),
        ("Grows", optional(&disk.auto_expand)),
        ("Labels", output::pairs(&disk.labels)),
        ("Snapshots", snapshots(disk)),
        ("Plugin", disk.plugin.clone()),
        ("Profile", optional(&disk.profile)),
        ("Volume id", optional(&disk.volume_id)),
        ("CSI name", optional(&disk.csi_name)),
        ("Access", phrase(access, ", ")),
        ("Parameters", output::pairs(&disk.parameters)),
        ("Modified", output::pairs(&disk.mutable_parameters)),
        ("From snapshot", optional(&disk.from_snapshot)),
        ("From disk", optional(&disk.from_disk)),
        ("Made by", optional(&disk.made_by)),
        ("Framework", optional(&disk.framework)),
        ("Member", optional(&disk.member)),
        ("Created", output::moment(disk.created_at)),
        ("Operation", disk.operation.clone()),
    ]);
    if disk.holds.is_empty() {
        return fields;
    }
    let holds = disk.holds.iter().map(|hold| {
        let differs = "mount flags differ from the profile's";
        let state = [
            hold.state.clone(),
            flag(hold.read_only, "read-only"),
            flag(hold.mount_flags_differ, differs),
        ];
        [
            hold.holder.clone(),
            hold.member.clone(),
            phrase(state, ", "),
            output::age(hold.since),
            optional(&hold.path.as_ref().or(hold.at.as_ref())),
        ]
    });
    let holds = output::table(["HOLDER", "MEMBER", "STATE", "AGE", "PATH"], holds);
    format!("{fields}\n\n{holds}")
}

fn describe_usage(usage: &Usage) -> String {
    let bytes = |count: Option<u64>, what| Some(format!("{} {what}", output::bytes(count?)));
    let inodes = usage.used_inodes.zip(usage.total_inodes);
    let parts = [
        Some(percent(usage)),
        bytes(usage.used_bytes, "used"),
        bytes(usage.available_bytes, "free"),
        bytes(usage.total_bytes, "in all"),
        inodes.map(|(used, total)| format!("{used} of {total} inodes")),
    ];
    phrase(parts.into_iter().flatten(), ", ")
}
