//! The model plugin's own state: the truth that the records are judged by.
//! It does what it is told, and objects to whatever CSI forbids a host to ask.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use diskward::model::{
    AccessMode, AssetKind, BackendId, Call, Capabilities, Capability, Code, CsiName, Description,
    Facts, Failure, Item, Map, NodeFacts, Order, Outcome, Reply, Size, Text, Time,
};

use super::{Climate, Ids, climate::DELETE_MEMORY};

/// A volume or a snapshot.
pub struct Made {
    pub kind: AssetKind,
    pub name: CsiName,
    pub size: Option<Size>,
    source: Option<BackendId>,
    /// How many more times a snapshot answers that it is not ready.
    unready: u8,
    attached: BTreeSet<String>,
    staged: BTreeSet<usize>,
    mounted: BTreeSet<(usize, PathBuf)>,
}

impl Made {
    pub fn is_on_a_node(&self) -> bool {
        !(self.attached.is_empty() && self.staged.is_empty() && self.mounted.is_empty())
    }

    pub fn is_mounted_at(&self, node: usize, path: &Path) -> bool {
        self.mounted.contains(&(node, path.to_owned()))
    }

    fn is_mounted_on(&self, node: usize) -> bool {
        self.mounted.iter().any(|(on, _)| *on == node)
    }
}

pub struct Backend {
    pub objects: BTreeMap<BackendId, Made>,
    /// The name of everything that was ever made.
    pub(super) names: BTreeMap<BackendId, CsiName>,
    pub(super) is_up: bool,
    capabilities: Capabilities,
    ids: Ids,
    /// When a delete last removed each id.
    deleted: BTreeMap<BackendId, Time>,
}

fn node_id(node: usize) -> String {
    format!("node-{node}")
}

fn publish_context(node_id: &str) -> Map {
    [("device".to_owned(), node_id.to_owned())].into()
}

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
    pub(super) fn new(climate: &Climate) -> Self {
        Self {
            objects: BTreeMap::new(),
            names: BTreeMap::new(),
            is_up: true,
            capabilities: climate.capabilities.clone(),
            ids: climate.ids,
 deleted: BTreeMap::new(),
        }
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
                id: node_id(node),
                topology: [("zone".to_owned(), "a".to_owned())].into(),
            }),
        }
    }

    pub(super) fn id_of(&self, name: &CsiName) -> Option<BackendId> {
        let found = self.objects.iter().find(|(_, made)| made.name == *name);
        found.map(|(id, _)| id.clone())
    }

    pub(super) fn reboot(&mut self, node: usize, detach: bool) {
        for made in self.objects.values_mut() {
            made.mounted.retain(|(on, _)| *on != node);
            made.staged.remove(&node);
            if detach {
                made.attached.remove(&node_id(node));
            }
        }
    }

    /// Why a host should not have made this call, if it should not.
    pub(super) fn objection(&self, node: usize, call: &Call) -> Option<&'static str> {
        use Capability::*;
        let needed = match call {
            Call::Create(order) if order.kind() == AssetKind::Snapshot => CreateDeleteSnapshot,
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
        let unattached = |context: &Map| {
            self.has(PublishUnpublishVolume)
                && !(made.attached.contains(&node_id(node))
                    && *context == publish_context(&node_id(node)))
        };
        let elsewhere = |mode: AccessMode| {
            !mode.spans_nodes()
                && (made.attached.iter().any(|on| *on != node_id(node))
                    || made.mounted.iter().any(|(on, _)| *on != node))
        };
        match call {
            Call::Attach { volume, .. } | Call::Publish { volume, .. }
                if elsewhere(volume.access.mode) =>
            {
                Some("the volume is on another node")
            }
            Call::Stage {
                publish_context, ..
            }
            | Call::Publish {
                publish_context, ..
            } if unattached(publish_context) => Some("the volume is not attached"),
            Call::Publish { staging, .. }
                if self.has(StageUnstageVolume)
                    && !(staging.is_some() && made.staged.contains(&node)) =>
            {
                Some("the volume is not staged")
            }
            Call::Publish { volume, target, .. }
                if !volume.access.mode.allows_several_targets()
                    && made.mounted.iter().any(|(_, path)| path != target) =>
            {
                Some("the access mode allows one target")
            }
            Call::Unstage { .. } | Call::Detach { .. } if made.is_mounted_on(node) => {
                Some("the volume is still published")
            }
            Call::Detach { .. } if made.staged.contains(&node) => {
                Some("the volume is still staged")
            }
            Call::Expand { .. } if !self.has(OnlineExpansion) && made.is_on_a_node() => {
                Some("the plugin expands only offline")
            }
            Call::NodeExpand { target, .. } if !made.is_mounted_at(node, target) => {
                Some("the volume is not published there")
            }
            _ => None,
        }
    }

    /// Carries out a call from a node.
    pub(super) fn apply(&mut self, node: usize, call: &Call, now: Time) -> Outcome {
        let (controller_expands, node_expands) = (
            self.has(Capability::ExpandVolume),
            self.has(Capability::NodeExpandVolume),
        );
        let made = subject(call).and_then(|id| self.objects.get_mut(id));
        match (call, made) {
            (Call::Create(order), _) => return self.create(order),
            (Call::Delete { id, .. }, _) => self.delete(id, now),
            (_, None) => return failure(Code::NotFound),
            (Call::Validate { volume, .. }, Some(_)) => {
                return Ok(Reply::Exists(Description::of(volume.id.clone())));
            }
            (Call::Attach { node_id, .. }, Some(made)) => {
                made.attached.insert(node_id.clone());
                let publish_context = publish_context(node_id);
                return Ok(Reply::Attached { publish_context });
            }
            (Call::Detach { node_id, .. }, Some(made)) => made.attached.retain(|on| on != node_id),
            (Call::Stage { .. }, Some(made)) => made.staged.extend([node]),
            (Call::Unstage { .. }, Some(made)) => made.staged.retain(|on| *on != node),
            (Call::Publish { target, .. }, Some(made)) => {
                made.mounted.insert((node, target.clone()));
            }
            (Call::Unpublish { target, .. }, Some(made)) => {
                made.mounted.remove(&(node, target.clone()));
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

    fn delete(&mut self, id: &BackendId, now: Time) {
        let is_remembered = self.deleted.get(id).is_some_and(|at| now < *at + DELETE_MEMORY);
        if !is_remembered && self.objects.remove(id).is_some() {
            self.deleted.insert(id.clone(), now);
        }
    }

    /// Whether a delete would put the volume in the place of an earlier one's archive.
    pub(super) fn would_replace_archive(&self, id: &BackendId) -> bool {
        self.ids == Ids::Directories && self.deleted.contains_key(id) && self.objects.contains_key(id)
    }

    /// How a new copy is refused once its source has gone, or has outgrown it.
    pub(super) fn refusal(&self, order: &Order) -> Option<Code> {
        let Some(source) = self.objects.get(&order.source()?.id) else {
            return Some(Code::NotFound);
        };
        let is_too_small = matches!(order.item, Item::Volume { size, .. } if Some(size) < source.size);
        (is_too_small && !order.any_size).then_some(Code::OutOfRange)
    }

    pub(super) fn create(&mut self, order: &Order) -> Outcome {
        let name = &order.csi_name;
        let source = order.source().map(|source| source.id.clone());
        let id = match (self.id_of(name), self.refusal(order)) {
            (Some(id), _) => id,
            (None, Some(code)) => return failure(code),
            (None, None) => self.new_id(name),
        };
        self.names.insert(id.clone(), name.clone());
        let (size, unready) = match &order.item {
            Item::Volume { size, .. } => (Some(*size), 0),
            Item::Snapshot { .. } => (None, self.names.len() % 3),
        };
        let made = self.objects.entry(id.clone()).or_insert_with(|| Made {
            kind: order.kind(),
            name: name.clone(),
            size,
            source,
            unready: unready as u8,
            attached: BTreeSet::new(),
            staged: BTreeSet::new(),
            mounted: BTreeSet::new(),
        });
        let ready = made.unready == 0;
        made.unready = made.unready.saturating_sub(1);
        Ok(Reply::Exists(Description {
            size: made.size,
            source: made.source.clone(),
            ready,
            ..Description::of(id)
        }))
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
