//! The model plugin's own state: the truth that the records are judged by.
//! It does what it is told, and objects to whatever CSI forbids a host to ask.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use diskward::model::{
    AccessMode, AssetKind, BackendId, Call, Capabilities, Capability, Code, CsiName, Description,
    Facts, Failure, Item, Map, NodeFacts, Order, Outcome, Part, Reply, Size, Text, Time,
};

use super::{Ids, Scenario, data::Data, scenario::DELETE_MEMORY};

/// A volume or a snapshot.
pub struct Made {
    pub kind: AssetKind,
    pub name: CsiName,
    pub size: Option<Size>,
    pub(super) source: Option<BackendId>,
    /// How many more times a snapshot answers that it is not ready.
    unready: u8,
    /// The node whose plugin has it, if each has its own.
    home: Option<usize>,
    pub(super) attached: BTreeSet<String>,
    /// Attachments that no mount rests on: from a late attach, or under a node's former id.
    pub loose: BTreeSet<String>,
    /// Its staging and target paths. The plugin goes on believing in one that is lost.
    pub(super) mounts: BTreeMap<(usize, PathBuf), Mount>,
    /// The nodes on which something has it open.
    pub(super) users: BTreeSet<usize>,
    /// When a host last looked for them.
    pub(super) looked_at: Time,
    /// How often it has been written to.
    pub(super) writes: u64,
    pub(super) data: Data,
    /// A snapshot of a group has that one's name, and goes with it.
    pub(super) group: Option<BackendId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mount {
    Sound,
    Hung,
    Dead,
    Lost,
}

impl Mount {
    pub fn stands(self) -> bool {
        matches!(self, Self::Sound | Self::Hung)
    }
}

pub(super) fn is_staging(path: &Path) -> bool {
    path.ends_with(Part::Staging.file_name())
}

impl Made {
    pub fn is_on_a_node(&self) -> bool {
        self.attached.iter().any(|it| !self.loose.contains(it)) || self.state().next().is_some()
    }

    pub(super) fn is_attached_on_purpose(&self, node_id: &str) -> bool {
        self.attached.contains(node_id) && !self.loose.contains(node_id)
    }

    pub(super) fn mount_at(&self, node: usize, path: &Path) -> Mount {
        (self.mounts.get(&(node, path.to_owned())).copied()).unwrap_or(Mount::Lost)
    }

    fn state(&self) -> impl Iterator<Item = &(usize, PathBuf)> {
        (self.mounts.iter()).filter_map(|(at, mount)| mount.stands().then_some(at))
    }

    pub(super) fn targets_on(&self, node: usize) -> impl Iterator<Item = &PathBuf> {
        (self.state())
            .filter_map(move |(on, path)| (*on == node && !is_staging(path)).then_some(path))
    }

    pub(super) fn is_staged_on(&self, node: usize) -> bool {
        self.state()
            .any(|(on, path)| *on == node && is_staging(path))
    }

    /// Takes the node's attachments, and with them what is mounted.
    pub(super) fn cut_off(&mut self, node: usize) {
        self.attached.retain(|id| !is_of(id, node));
        self.loose.retain(|id| !is_of(id, node));
        self.set_mounts(node, Mount::Dead);
    }

    pub(super) fn set_mounts(&mut self, node: usize, to: Mount) {
        let here = self
            .mounts
            .iter_mut()
            .filter(|((on, _), it)| *on == node && it.stands());
        here.for_each(|(_, mount)| *mount = to);
        if to == Mount::Dead {
            self.users.remove(&node);
        }
    }

    /// Where the volume is attached, unless that is only to this node under this id.
    fn other_attachments(&self, node_id: &str) -> impl Iterator<Item = &String> {
        self.attached.iter().filter(move |it| *it != node_id)
    }
}

pub struct Backend {
    pub objects: BTreeMap<BackendId, Made>,
    /// The name of everything that was ever made.
    pub(super) names: BTreeMap<BackendId, CsiName>,
    pub(super) is_up: bool,
    pub(super) is_node_scoped: bool,
    refuses_repeats: bool,
    pub(super) ties_snapshots: bool,
    capabilities: Capabilities,
    ids: Ids,
    /// When a delete last removed each id.
    deleted: BTreeMap<BackendId, Time>,
    /// How often each node has had a new id.
    renamings: BTreeMap<usize, u32>,
}

/// Whether the node has, or once had, this id.
fn is_of(node_id: &str, node: usize) -> bool {
    node_id.starts_with(&format!("node-{node}."))
}

const DEVICE: &str = "device";

pub fn failure(code: Code) -> Outcome {
    Err(Failure::Plugin(code, Text::new("says the plugin")))
}

/// The volume or snapshot that a call names. A create names none.
pub fn subject(call: &Call) -> Option<&BackendId> {
    match call {
        Call::Create(_) => None,
        Call::Delete { id, .. }
        | Call::Unpublish { id, .. }
        | Call::Unstage { id, .. }
        | Call::Detach { id, .. }
        | Call::Modify { id, .. } => Some(id),
        Call::Validate { volume, .. }
        | Call::Attach { volume, .. }
        | Call::Stage { volume, .. }
        | Call::Publish { volume, .. }
        | Call::Expand { volume, .. }
        | Call::NodeExpand { volume, .. } => Some(&volume.id),
    }
}

impl Backend {
    pub(super) fn new(scenario: &Scenario) -> Self {
        Self {
            objects: BTreeMap::new(),
            names: BTreeMap::new(),
            is_up: true,
            capabilities: scenario.capabilities.clone(),
            ids: scenario.ids,
            deleted: BTreeMap::new(),
            is_node_scoped: scenario.is_node_scoped && scenario.members > 1,
            refuses_repeats: scenario.refuses_repeats,
            ties_snapshots: scenario.ties_snapshots,
            renamings: BTreeMap::new(),
        }
    }

    fn node_id(&self, node: usize) -> String {
        format!("node-{node}.{}", self.renamings.get(&node).unwrap_or(&0))
    }

    pub(super) fn rename(&mut self, node: usize) {
        *self.renamings.entry(node).or_default() += 1;
        for made in self.objects.values_mut() {
            let former = made.attached.iter().filter(|id| is_of(id, node));
            made.loose.extend(former.cloned());
        }
    }

    /// Whether the call is a detach from a former node id, or after a late attach.
    pub(super) fn is_loose(&self, call: &Call) -> bool {
        matches!(call, Call::Detach { id, node_id }
            if self.objects.get(id).is_some_and(|made| made.loose.contains(node_id)))
    }

    pub(super) fn seen_from(&self, node: usize) -> impl Iterator<Item = (&BackendId, &Made)> {
        (self.objects.iter()).filter(move |(_, made)| made.home.is_none_or(|home| home == node))
    }

    pub(super) fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    pub(super) fn facts(&self, node: usize) -> Facts {
        Facts {
            driver: Text::new(match self.ids {
                Ids::Directories => "nfs.csi.k8s.io",
                Ids::Fresh | Ids::Hashed => "model.csi.example",
            }),
            version: Text::new("1"),
            capabilities: self.capabilities.clone(),
            node: Some(NodeFacts {
                id: self.node_id(node),
                topology: [("zone".to_owned(), "a".to_owned())].into(),
            }),
        }
    }

    pub(super) fn id_of(&self, name: &CsiName) -> Option<BackendId> {
        let found = self
            .objects
            .iter()
            .find(|(_, made)| made.name == *name && made.group.is_none());
        found.map(|(id, _)| id.clone())
    }

    pub(super) fn reboot(&mut self, node: usize, detach: bool) {
        for made in self.objects.values_mut() {
            if detach {
                made.cut_off(node);
            }
            made.users.remove(&node);
            let here = made.mounts.iter_mut().filter(|((on, _), _)| *on == node);
            here.for_each(|(_, mount)| *mount = Mount::Lost);
        }
    }

    /// The earlier step that a call needs, and that does not stand.
    fn lack(&self, node: usize, made: &Made, call: &Call) -> Option<&'static str> {
        let unattached = |context: &Map| {
            let device = context.get(DEVICE).filter(|id| is_of(id, node));
            self.has(Capability::PublishUnpublishVolume)
                && !device.is_some_and(|id| made.attached.contains(id))
        };
        match call {
            Call::Stage {
                publish_context, ..
            }
            | Call::Publish {
                publish_context, ..
            } if unattached(publish_context) => Some("the volume is not attached"),
            Call::Publish { staging, .. }
                if self.has(Capability::StageUnstageVolume)
                    && !(staging.is_some() && made.is_staged_on(node)) =>
            {
                Some("the volume is not staged")
            }
            Call::NodeExpand { target, .. } if !made.mount_at(node, target).stands() => {
                Some("the volume is not published there")
            }
            _ => None,
        }
    }

    /// Why a host should not have made this call, if it should not. `is_current` if nothing has
    /// happened to the volume's mounts that the host could not have seen.
    pub(super) fn objection(
        &self,
        node: usize,
        call: &Call,
        is_current: bool,
    ) -> Option<&'static str> {
        use Capability::*;
        let needed = match call {
            Call::Create(order) if order.kind() == AssetKind::Snapshot => CreateDeleteSnapshot,
            Call::Create(order) if order.kind() == AssetKind::Group => {
                CreateDeleteGetVolumeGroupSnapshot
            }
            Call::Attach { .. } | Call::Detach { .. } => PublishUnpublishVolume,
            Call::Stage { .. } | Call::Unstage { .. } => StageUnstageVolume,
            Call::Expand { .. } => ExpandVolume,
            Call::NodeExpand { .. } => NodeExpandVolume,
            Call::Modify { .. } => ModifyVolume,
            _ => ControllerService,
        };
        if !self.has(needed) {
            return Some("it is not advertised");
        }
        let made = self.objects.get(subject(call)?)?;
        if made.home.is_some_and(|home| home != node) {
            return Some("the volume is in another node's plugin");
        }
        let elsewhere = |mode: AccessMode| {
            let mut attached = made.attached.difference(&made.loose);
            !mode.spans_nodes()
                && (attached.any(|id| !is_of(id, node)) || made.state().any(|(on, _)| *on != node))
        };
        // The node's mounts rest on none that is loose, unless they were made before its new id.
        let carries_mounts = |node_id: &String| {
            made.attached.contains(node_id)
                && !made
                    .other_attachments(node_id)
                    .any(|other| is_of(other, node))
        };
        match call {
            Call::Attach { volume, .. } | Call::Publish { volume, .. }
                if elsewhere(volume.access.mode) =>
            {
                Some("the volume is on another node")
            }
            // An expansion does not look first, so it may meet a mount that has broken.
            Call::NodeExpand { target, .. }
                if made.mounts.contains_key(&(node, target.clone())) =>
            {
                None
            }
            _ if is_current && let Some(why) = self.lack(node, made, call) => Some(why),
            Call::Publish { volume, target, .. }
                if !volume.access.mode.allows_several_targets()
                    && made.targets_on(node).any(|path| path != target) =>
            {
                Some("the access mode allows one target")
            }
            Call::Detach { node_id, .. } if !carries_mounts(node_id) => None,
            Call::Delete { .. } if made.group.is_some() => Some("it is part of a group"),
            Call::Delete { id, members, .. }
                if self.members(id).any(|it| !members.contains(it.0)) =>
            {
                Some("it does not name the group's snapshots")
            }
            Call::Unstage { .. } | Call::Detach { .. }
                if made.targets_on(node).next().is_some() =>
            {
                Some("the volume is still published")
            }
            Call::Detach { .. } if made.is_staged_on(node) => Some("the volume is still staged"),
            Call::Expand { .. } if !self.has(OnlineExpansion) && made.is_on_a_node() => {
                Some("the plugin expands only offline")
            }
            _ => None,
        }
    }

    /// Carries out a call from a node.
    pub(super) fn apply(&mut self, node: usize, call: &Call, now: Time, is_late: bool) -> Outcome {
        let known = subject(call).and_then(|id| self.objects.get(id));
        if known.is_some_and(|made| self.lack(node, made, call).is_some()) {
            return failure(Code::FailedPrecondition);
        }
        let (present_id, refuses_repeats) = (self.node_id(node), self.refuses_repeats);
        let (controller_expands, node_expands) = (
            self.has(Capability::ExpandVolume),
            self.has(Capability::NodeExpandVolume),
        );
        let made = subject(call).and_then(|id| self.objects.get_mut(id));
        match (call, made) {
            (Call::Create(order), _) => return self.create(node, order),
            (Call::Delete { id, .. }, _) => self.delete(id, now),
            (_, None) => return failure(Code::NotFound),
            (Call::Validate { volume, .. }, Some(_)) => {
                return Ok(Reply::Exists(Description::of(volume.id.clone())));
            }
            (Call::Attach { node_id, .. }, Some(_)) if *node_id != present_id => {
                return failure(Code::NotFound);
            }
            (
                Call::Attach {
                    node_id, volume, ..
                },
                Some(made),
            ) => {
                let is_taken = |other: &String| is_late || made.loose.contains(other);
                if !volume.access.mode.spans_nodes()
                    && made.other_attachments(node_id).any(is_taken)
                {
                    return failure(Code::FailedPrecondition);
                }
                match (made.attached.insert(node_id.clone()), is_late) {
                    (true, true) => drop(made.loose.insert(node_id.clone())),
                    (_, false) => drop(made.loose.remove(node_id)),
                    (false, true) => {}
                }
                let publish_context = [(DEVICE.to_owned(), node_id.clone())].into();
                return Ok(Reply::Attached { publish_context });
            }
            (Call::Detach { node_id, .. }, Some(made)) => {
                made.attached.remove(node_id);
                made.loose.remove(node_id);
            }
            (
                Call::Stage { staging: path, .. } | Call::Publish { target: path, .. },
                Some(made),
            ) => {
                let at = (node, path.clone());
                // It takes any mount for a good one, and it is the host that finds out.
                // No host could get past that refusal while it keeps another holder's healthy path.
                let must_stay = is_staging(path) && made.targets_on(node).next().is_some();
                match made.mounts.get(&at) {
                    Some(Mount::Lost) if refuses_repeats && !must_stay => {
                        return failure(Code::FailedPrecondition);
                    }
                    Some(Mount::Dead | Mount::Hung) => {
                        return Err(Failure::Unusable(Text::new("the mount does not answer")));
                    }
                    Some(Mount::Lost | Mount::Sound) | None => made.mounts.insert(at, Mount::Sound),
                };
            }
            (
                Call::Unstage { staging: path, .. } | Call::Unpublish { target: path, .. },
                Some(made),
            ) => {
                made.mounts.remove(&(node, path.clone()));
            }
            (Call::Expand { size, .. } | Call::NodeExpand { size, .. }, Some(made)) => {
                let on_node = matches!(call, Call::NodeExpand { .. });
                if !(on_node && controller_expands) {
                    made.size = made.size.max(Some(*size));
                }
                return Ok(Reply::Expanded {
                    size: made.size,
                    node_expansion_required: !on_node && node_expands,
                });
            }
            (Call::Modify { .. }, Some(_)) => {}
        }
        Ok(Reply::Done(None))
    }

    fn members(&self, group: &BackendId) -> impl Iterator<Item = (&BackendId, &Made)> {
        self.objects
            .iter()
            .filter(move |(_, it)| it.group.as_ref() == Some(group))
    }

    fn delete(&mut self, id: &BackendId, now: Time) {
        let is_remembered = self
            .deleted
            .get(id)
            .is_some_and(|at| now < *at + DELETE_MEMORY);
        if !is_remembered && self.objects.remove(id).is_some() {
            self.deleted.insert(id.clone(), now);
            self.objects.retain(|_, it| it.group.as_ref() != Some(id));
        }
    }

    /// Whether a delete would put the volume in the place of an earlier one's archive.
    pub(super) fn would_replace_archive(&self, id: &BackendId) -> bool {
        self.ids == Ids::Directories
            && self.deleted.contains_key(id)
            && self.objects.contains_key(id)
    }

    /// How a new copy is refused once its source has gone, or has outgrown it.
    pub(super) fn refusal(&self, order: &Order) -> Option<Code> {
        if order
            .sources()
            .iter()
            .any(|it| !self.objects.contains_key(&it.id))
        {
            return Some(Code::NotFound);
        }
        let source = self.objects.get(&order.source()?.id)?;
        let is_too_small =
            matches!(order.item, Item::Volume { size, .. } if Some(size) < source.size);
        (is_too_small && !order.any_size).then_some(Code::OutOfRange)
    }

    pub(super) fn create(&mut self, node: usize, order: &Order) -> Outcome {
        let name = &order.csi_name;
        let source = order.source().map(|source| source.id.clone());
        let id = match (self.id_of(name), self.refusal(order)) {
            (Some(id), _) => id,
            (None, Some(code)) => return failure(code),
            (None, None) => self.new_id(name),
        };
        self.names.insert(id.clone(), name.clone());
        if !self.objects.contains_key(&id) {
            let mut made = self.new_object(node, order, source);
            if let Item::Group { sources } = &order.item {
                for (n, source) in sources.iter().enumerate() {
                    let member = Made {
                        kind: AssetKind::Snapshot,
                        group: Some(id.clone()),
                        ..self.new_object(node, order, Some(source.id.clone()))
                    };
                    let id = BackendId::new(&format!("{id}.{n}")).expect("it is not empty");
                    self.names.insert(id.clone(), name.clone());
                    self.objects.insert(id, member);
                }
            }
            if made.kind != AssetKind::Disk {
                made.unready = (self.names.len() % 3) as u8;
            }
            self.objects.insert(id.clone(), made);
        }
        let members = self
            .members(&id)
            .map(|(id, it)| Description {
                source: it.source.clone(),
                ..Description::of(id.clone())
            })
            .collect();
        let made = self.objects.get_mut(&id).expect("it has been made");
        let ready = made.unready == 0;
        made.unready = made.unready.saturating_sub(1);
        Ok(Reply::Exists(Description {
            size: made.size,
            source: made.source.clone(),
            ready,
            members,
            ..Description::of(id)
        }))
    }

    fn new_object(&self, node: usize, order: &Order, source: Option<BackendId>) -> Made {
        let copied = source.as_ref().and_then(|id| self.objects.get(id));
        Made {
            kind: order.kind(),
            name: order.csi_name.clone(),
            size: match order.item {
                Item::Volume { size, .. } => Some(size),
                Item::Snapshot { .. } | Item::Group { .. } => None,
            },
            data: copied.map_or(Data::new(self.names.len() as u64), |it| it.data),
            source,
            group: None,
            unready: 0,
            home: self.is_node_scoped.then_some(node),
            attached: BTreeSet::new(),
            loose: BTreeSet::new(),
            mounts: BTreeMap::new(),
            users: BTreeSet::new(),
            looked_at: Time::default(),
            writes: 0,
        }
    }

    fn new_id(&self, name: &CsiName) -> BackendId {
        let earlier = self.names.iter().find(|(_, known)| *known == name);
        let id = match (self.ids, earlier) {
            (Ids::Directories, _) => format!("nas#export#{name}##archive"),
            (Ids::Hashed, Some((id, _))) => return id.clone(),
            (Ids::Hashed | Ids::Fresh, _) => format!("v{}", self.names.len()),
        };
        BackendId::new(&id).expect("it is not empty")
    }
}
