//! Disks and snapshots. Both are made, tracked and destroyed alike, so both are *assets*.

use serde::{Deserialize, Serialize};

use super::{
    AssetId, AssetKey, AssetKind, AssetName, AssetRef, BackendId, CsiName, FrameworkName, Growth,
    IntentId, KeyPart, Map, Object, OperationKey, Record, Scheduled, Selection, Site, Size, Spec,
    Stall, Time, Trash, Volume, has_labels, is_default, join_key,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AssetState {
    Creating,
    Ready,
    Destroying,
    Missing,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asset {
    pub at: AssetRef,
    pub site: Site,
    pub state: AssetState,
    pub created_by: OperationKey,
    pub created_at: Time,
    /// When the state or size last changed. What was seen earlier says nothing about it.
    pub changed_at: Time,
    pub backend_id: Option<BackendId>,
    /// An adopted disk has none.
    pub csi_name: Option<CsiName>,
    pub size: Option<Size>,
    /// A larger size that the plugin lists or, until it has said, that of an expansion which was
    /// given up in doubt. A plugin refuses a copy that is smaller than its source.
    pub may_hold: Option<Size>,
    /// For a snapshot, its disk's size when it was taken. Its own may be only the bytes used.
    pub disk_size: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Spec,
    pub source: Option<AssetKey>,
    /// The plugin's volume context, passed back unchanged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Map,
    /// Where the volume can be reached from; empty means anywhere.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology: Vec<Map>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_parameters: Map,
    /// See [`super::CreateDisk::annotations`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Map,
    /// What its latest expansion asked for, if the plugin gave more.
    pub asked_size: Option<Size>,
    pub growth: Option<Box<Growth>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protected: bool,
    /// Made to test the plugin: each call that succeeds for it is replayed once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: bool,
    /// The volume has grown, and a node has yet to follow.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_expansion_due: bool,
    /// The plugin last said that nodes need not follow, but an answer that was lost may have
    /// said otherwise. So they try, and a refusal is no failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_expansion_guessed: bool,
    /// The work outside its queue, such as a snapshot, that last had the turn to call about it.
    pub read_by: Option<IntentId>,
    pub stall: Option<Box<Stall>>,
    pub reservation: Option<Box<Reservation>>,
    pub trash: Option<Box<Trash>>,
    pub scheduled: Option<Scheduled>,
    /// For a snapshot whose disk has been given another volume since: the record of the one that
    /// it was taken of.
    pub cut_from: Option<AssetId>,
    /// For a snapshot that was taken, and goes, with others.
    pub group: Option<AssetId>,
    /// For a group, once it is ready: its snapshots.
    #[serde(default, skip_serializing_if = "is_default")]
    pub members: Vec<AssetId>,
}

/// Keeps other requests off an asset while an operation of several steps has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub by: OperationKey,
    /// The operation made it, and it is of no use to anybody else.
    pub is_draft: bool,
}

impl Asset {
    /// By kind and name.
    pub const BY_NAME: &str = "name";
    /// What is in the trash, the first to be purged first.
    pub const BY_PURGE: &str = "purge";

    /// A value of [`Self::BY_NAME`].
    pub fn name_key(kind: AssetKind, name: &AssetName) -> String {
        join_key(&[&kind.for_users(), name])
    }

    /// Its volume or snapshot, once the id is known.
    pub fn object(&self) -> Option<Object> {
        let id = self.backend_id.clone()?;
        Some(Object::new(&self.site, self.at.kind, id))
    }

    /// What calls about its volume must repeat.
    pub fn volume(&self, id: BackendId) -> Volume {
        Volume {
            id,
            access: self.spec.access.clone(),
            context: self.context.clone(),
        }
    }

    pub fn set_state(&mut self, state: AssetState, now: Time) {
        self.state = state;
        self.changed_at = now;
    }

    /// Takes over what a restore of the snapshot will need to know.
    pub fn describe_as_snapshot_of(&mut self, disk: &Self) {
        (self.size, self.disk_size, self.may_hold) = (disk.size, disk.size, disk.may_hold);
        (self.spec, self.scratch) = (disk.spec.clone(), disk.scratch);
        self.node_expansion_due = disk.node_expansion_due;
        self.node_expansion_guessed = disk.node_expansion_guessed;
    }

    /// For a snapshot: the record that now has the volume which it was taken of.
    pub fn volume_record(&self) -> Option<AssetId> {
        self.cut_from
            .or(self.source.map(|it| it.id))
            .filter(|_| self.at.kind == AssetKind::Snapshot)
    }

    pub fn is_among(&self, selection: &Selection) -> bool {
        let is_chosen = match selection {
            Selection::Disks(names) => names.contains(&self.at.name),
            Selection::Labels(wanted) => has_labels(&self.labels, wanted),
        };
        is_chosen && self.trash.is_none() && !self.is_draft()
    }

    pub fn is_draft(&self) -> bool {
        self.reservation.as_ref().is_some_and(|it| it.is_draft)
    }

    /// With the name that people know it by, even in the trash. No command finds it by that.
    pub fn as_known(&self) -> AssetRef {
        let name = self
            .trash
            .as_ref()
            .map_or(&self.at.name, |it| &it.name)
            .clone();
        AssetRef { name, ..self.at }
    }

    /// Gives each disk the other's volume, with all that describes it. Their claims must follow.
    pub fn exchange_volumes(&mut self, other: &mut Self) {
        // Every field is named, so that a new one must be put on one side or the other.
        let Self {
            site,
            state,
            backend_id,
            csi_name,
            size,
            may_hold,
            spec,
            context,
            topology,
            mutable_parameters,
            asked_size,
            growth,
            node_expansion_due,
            node_expansion_guessed,
            stall,
            at: _,
            created_by: _,
            created_at: _,
            changed_at: _,
            disk_size: _,
            source: _,
            annotations: _,
            labels: _,
            protected: _,
            scratch: _,
            read_by: _,
            reservation: _,
            trash: _,
            scheduled: _,
            cut_from: _,
            group: _,
            members: _,
        } = self;
        macro_rules! exchange {
        ($($field:ident)*) => { $(std::mem::swap($field, &mut other.$field);)* };
    }
        exchange!(site state backend_id csi_name size may_hold spec context topology);
        exchange!(mutable_parameters asked_size growth stall);
        exchange!(node_expansion_due node_expansion_guessed);
    }

    pub fn framework(&self) -> Option<&FrameworkName> {
        self.created_by.framework.as_ref()
    }
}

impl Record for Asset {
    const TABLE: &'static str = "assets";
    const INDEXES: &'static [&'static str] = &[Self::BY_NAME, Self::BY_PURGE];

    fn key(&self) -> String {
        self.at.id.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        let Some(trash) = &self.trash else {
            return vec![Some(Self::name_key(self.at.kind, &self.at.name)), None];
        };
        let due = trash.earliest_purge().unwrap_or(Time(u64::MAX));
        vec![None, Some(join_key(&[&due, &self.at.id]))]
    }
}
