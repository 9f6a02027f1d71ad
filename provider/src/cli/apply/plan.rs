//! How a disk differs from its entry, and the requests that would put that right.

use crate::{
    cli::{
        args::named,
        output::{flag, optional, pairs, phrase},
    },
    model::{Map, MemberName, Size, relabelling},
    proto::{
        CreateDisk, Disk, ExpandDisk, Hold, LabelDisk, ModifyDisk, PublishDisk, UnpublishDisk,
        create_disk::Source, submit_request::Request,
    },
};

pub const DEFAULT_HOLDER: &str = "apply";

/// What an entry says of a disk that exists. What it leaves out is left alone.
#[derive(Clone, Default)]
pub struct Wishes {
    pub labels: Option<Map>,
    pub mutable_parameters: Map,
    pub protected: Option<bool>,
    pub mounts: Option<Vec<Mount>>,
}

#[derive(Clone)]
pub struct Mount {
    pub publish: PublishDisk,
    /// Any member, without one.
    pub member: Option<MemberName>,
}

impl Mount {
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.member.is_some() && other.member.is_some() && self.member != other.member
    }
}

pub struct Change {
    pub request: Request,
    /// As the plan says it.
    pub action: String,
    /// As a refusal says it.
    pub difference: String,
}

impl Wishes {
    /// Whether a disk needs more than its create.
    pub fn go_beyond_create(&self) -> bool {
        !self.mutable_parameters.is_empty() || self.protected.is_some() || self.mounts.is_some()
    }

    /// In the order to make them. `member` is the one that is being asked, if the caller may know.
    pub fn changes(&self, disk: &Disk, size_bytes: u64, member: &str) -> Vec<Change> {
        let (name, mut changes) = (|| disk.name.clone(), Vec::new());
        let mut add = |request, action: String, difference| {
            changes.push(Change {
                request,
                action,
                difference,
            })
        };
        if let Some(wanted) = self.protected.filter(|it| *it != disk.protected) {
            let (request, action) = match wanted {
                true => (Request::ProtectDisk(named(name())), "protect"),
                false => (Request::UnprotectDisk(named(name())), "unprotect"),
            };
            add(
                request,
                action.into(),
                differs("protected", disk.protected, wanted),
            );
        }
        if let Some(wanted) = self.labels.as_ref().filter(|it| **it != disk.labels) {
            let set = lacking(wanted, &disk.labels);
            let remove = Vec::from_iter(
                disk.labels
                    .keys()
                    .filter(|it| !wanted.contains_key(*it))
                    .cloned(),
            );
            let action = relabelling(&set, &remove);
            let difference = differs("the set of labels", pairs(&disk.labels), pairs(wanted));
            add(
                Request::LabelDisk(LabelDisk {
                    name: name(),
                    set,
                    remove,
                }),
                action,
                difference,
            );
        }
        let parameters = lacking(&self.mutable_parameters, &disk.mutable_parameters);
        if !parameters.is_empty() {
            let action = format!("modify {}", pairs(&parameters));
            let difference = differs(
                "mutable_parameters",
                pairs(&disk.mutable_parameters),
                pairs(&self.mutable_parameters),
            );
            add(
                Request::ModifyDisk(ModifyDisk {
                    name: name(),
                    parameters,
                }),
                action,
                difference,
            );
        }
        let grow = (size_bytes > disk.size_bytes).then(|| {
            let (has, wanted) = (size(disk.size_bytes), size(size_bytes));
            Change {
                request: Request::ExpandDisk(ExpandDisk {
                    name: name(),
                    size_bytes,
                    add_bytes: 0,
                }),
                action: format!("expand from {} to {wanted}", or_none(&has)),
                difference: differs("size", has, wanted),
            }
        });
        // Some plugins expand only a disk that is not published.
        let (down, up) = self.mount_changes(disk, member);
        changes
            .into_iter()
            .chain(down)
            .chain(grow)
            .chain(up)
            .collect()
    }

    /// The unpublishes, and the publishes.
    fn mount_changes(&self, disk: &Disk, member: &str) -> (Vec<Change>, Vec<Change>) {
        let Some(mounts) = &self.mounts else {
            return Default::default();
        };
        let is_here = |name: &str| member.is_empty() || name == member;
        let mounts = mounts
            .iter()
            .filter(|it| it.member.as_ref().is_none_or(|it| is_here(it.as_str())));
        let mounts = Vec::from_iter(mounts.map(|it| &it.publish));
        let holds = Vec::from_iter(
            disk.holds
                .iter()
                .filter(|it| is_here(&it.member) && it.count > 0),
        );
        let (mut down, mut up) = (Vec::new(), Vec::new());
        let unpublish = |hold: &Hold, wanted: String| Change {
            request: Request::UnpublishDisk(UnpublishDisk {
                name: disk.name.clone(),
                holder: hold.holder.clone(),
                ..Default::default()
            }),
            action: format!("unpublish {}", terms(&as_asked(hold))),
            difference: differs("mount", terms(&as_asked(hold)), wanted),
        };
        // Any other holder may have been given the disk by somebody else.
        let is_dropped = |hold: &&&Hold| {
            hold.holder == DEFAULT_HOLDER && !mounts.iter().any(|it| it.holder == hold.holder)
        };
        down.extend(
            holds
                .iter()
                .filter(is_dropped)
                .map(|hold| unpublish(hold, String::new())),
        );
        for wanted in mounts {
            let hold = holds.iter().find(|it| it.holder == wanted.holder);
            let has = hold.map(|it| as_asked(it));
            let read_only = wanted.read_only || disk.access_mode.ends_with("reader-only");
            let must_move = has.as_ref().is_some_and(|it| {
                it.read_only != read_only || (!it.at.is_empty() && it.at != wanted.at)
            });
            let agrees = |has: &str, wanted: &str| wanted.is_empty() || has == wanted;
            let is_met = has.as_ref().is_some_and(|it| {
                it.at == wanted.at
                    && agrees(&it.owner, &wanted.owner)
                    && agrees(&it.mode, &wanted.mode)
            });
            down.extend(
                hold.filter(|_| must_move)
                    .map(|hold| unpublish(hold, terms(wanted))),
            );
            if must_move || !is_met {
                up.push(Change {
                    request: Request::PublishDisk(wanted.clone()),
                    action: format!("publish {}", terms(wanted)),
                    difference: flag(
                        !must_move,
                        &differs("mount", optional(&has.as_ref().map(terms)), terms(wanted)),
                    ),
                });
            }
        }
        (down, up)
    }
}

fn as_asked(hold: &Hold) -> PublishDisk {
    PublishDisk {
        holder: hold.holder.clone(),
        read_only: hold.read_only,
        at: optional(&hold.at),
        owner: optional(&hold.owner),
        mode: optional(&hold.mode),
        ..Default::default()
    }
}

fn terms(it: &PublishDisk) -> String {
    let values = [
        ("for holder", &it.holder),
        ("at", &it.at),
        ("with owner", &it.owner),
        ("with mode", &it.mode),
    ];
    let words = values.map(|(label, value)| flag(!value.is_empty(), &format!("{label} {value}")));
    phrase(
        [flag(it.read_only, "read-only")].into_iter().chain(words),
        " ",
    )
}

fn lacking(wanted: &Map, has: &Map) -> Map {
    let mut lacking = wanted.clone();
    lacking.retain(|key, value| has.get(key) != Some(value));
    lacking
}

fn size(bytes: u64) -> String {
    optional(&Size::from_bytes(bytes))
}

fn or_none(text: &str) -> &str {
    if text.is_empty() { "none" } else { text }
}

fn differs(what: &str, is: impl ToString, wanted: impl ToString) -> String {
    format!(
        "{what} is {}, the file says {}",
        or_none(&is.to_string()),
        or_none(&wanted.to_string())
    )
}

/// Where a disk that another request made differs in ways that nothing can change.
pub fn lasting_differences(wanted: &CreateDisk, disk: &Disk) -> Vec<String> {
    let source = match &wanted.source {
        Some(Source::FromSnapshot(name) | Source::FromDisk(name)) => name.clone(),
        None => String::new(),
    };
    let made_from = optional(&disk.from_snapshot.as_ref().or(disk.from_disk.as_ref()));
    // A profile or a source brings parameters and a form of its own, so then only what is
    // written counts.
    let plain = wanted.profile.is_empty() && wanted.source.is_none();
    let mut parameters = disk.parameters.clone();
    parameters.retain(|key, _| plain || wanted.parameters.contains_key(key));
    let mut differences = Vec::new();
    let mut compare = |what: &str, is: String, wanted: String| {
        if is != wanted {
            differences.push(differs(what, is, wanted));
        }
    };
    let has_grown =
        disk.auto_expand.is_some() || disk.requested_size_bytes == Some(wanted.size_bytes);
    if (1..disk.size_bytes).contains(&wanted.size_bytes) && !has_grown {
        compare(
            "size",
            size(disk.size_bytes),
            size(wanted.size_bytes) + ", and no disk is ever shrunk",
        );
    }
    if !wanted.plugin.is_empty() {
        compare("plugin", disk.plugin.clone(), wanted.plugin.clone());
    }
    if plain || !wanted.profile.is_empty() {
        compare("profile", optional(&disk.profile), wanted.profile.clone());
    }
    if plain || wanted.block {
        compare("block", disk.block.to_string(), wanted.block.to_string());
    }
    compare("source", made_from, source);
    compare("parameters", pairs(&parameters), pairs(&wanted.parameters));
    differences
}
