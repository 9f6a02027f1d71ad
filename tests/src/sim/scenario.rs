//! What kind of run a seed stands for. Each seed leaves out many faults and requests
//! altogether, which takes the rest much deeper than an even mix would.

use std::time::Duration;

use diskward::model::{Capabilities, Capability, Policy};
use fastrand::Rng;
use strum::VariantArray;

use super::workload::RequestKind;

pub const POLICY: Policy = Policy {
    retry_initial: Duration::from_millis(200),
    retry_max: Duration::from_secs(4),
    give_up_after: Duration::from_secs(3),
    settle_window: Duration::from_secs(20),
    park_after: Duration::from_secs(40),
};
pub const RPC_TIMEOUT: Duration = Duration::from_secs(1);
pub const LEASE: Duration = Duration::from_secs(3);
/// Longer than a listing or a message can take.
pub const RETENTION: Duration = Duration::from_secs(30);

/// For how long a plugin whose ids come back answers a delete from its memory of the last.
pub const DELETE_MEMORY: Duration = Duration::from_secs(15);

/// How the plugin chooses ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    Fresh,
    /// From the name, though that does not show. A deleted id can come back.
    Hashed,
    /// As the NFS driver does, under its name. A delete archives, which must happen only once.
    Directories,
}

/// Rates are in percent.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub members: usize,
    pub capabilities: Capabilities,
    pub ids: Ids,
    /// Each member has a plugin of its own.
    pub is_node_scoped: bool,
    /// The plugin refuses to stage or publish what it believes to be mounted already.
    pub refuses_repeats: bool,
    /// A volume's snapshots go with it.
    pub ties_snapshots: bool,
    pub trash_for: Option<Duration>,
    /// How often disks `a` and `b` are taken.
    pub snapshot_every: Option<Duration>,
    pub max_in_flight: usize,
    pub requests: u32,
    pub(super) kinds: Vec<RequestKind>,
    pub framework_share: u8,
    pub call_faults: u8,
    pub commit_faults: u8,
    pub troubles: u32,
    /// Mounts that are lost, die or hang, detaches by others, and new node ids.
    pub interferences: u32,
    pub listings: u32,
}

impl Scenario {
    /// One sidecar, a plugin that can do everything, and nothing that happens by itself.
    pub fn still() -> Self {
        Self {
            members: 1,
            capabilities: Capability::VARIANTS.iter().copied().collect(),
            ids: Ids::Fresh,
            is_node_scoped: false,
            refuses_repeats: false,
            ties_snapshots: false,
            trash_for: None,
            snapshot_every: None,
            interferences: 0,
            max_in_flight: 64,
            requests: 0,
            kinds: Vec::new(),
            framework_share: 0,
            call_faults: 0,
            commit_faults: 0,
            troubles: 0,
            listings: 0,
        }
    }

    pub fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let mut capabilities = Self::still().capabilities;
        capabilities.retain(|capability| match capability {
            Capability::ControllerService
            | Capability::NodeService
            | Capability::CreateDeleteVolume => true,
            _ => rng.u8(..4) > 0,
        });
        let ids = one_of(rng, [Ids::Fresh, Ids::Fresh, Ids::Hashed, Ids::Directories]);
        if ids == Ids::Directories || !capabilities.contains(&Capability::CreateDeleteSnapshot) {
            capabilities.remove(&Capability::CreateDeleteGetVolumeGroupSnapshot);
        }
        Self {
            members: one_of(rng, [1, 1, 1, 2, 3]),
            capabilities,
            ids,
            ties_snapshots: ids != Ids::Directories && rng.u8(..3) == 0,
            trash_for: one_of(rng, [None, None, None, Some(2), Some(25)]).map(Duration::from_secs),
            snapshot_every: (rng.u8(..8) == 0).then_some(Duration::from_secs(3)),
            max_in_flight: one_of(rng, [1, 2, 64, 64]),
            requests: rng.u32(6..36),
            kinds: RequestKind::mix(rng),
            framework_share: one_of(rng, [0, 0, 50, 100]),
            call_faults: one_of(rng, [5, 25, 45, 65]),
            commit_faults: one_of(rng, [0, 0, 3, 10]),
            troubles: one_of(rng, [0, 2, 4, 8]),
            listings: one_of(rng, [0, 2, 6]),
            interferences: one_of(rng, [0, 3, 10]),
            is_node_scoped: rng.u8(..4) == 0,
            refuses_repeats: rng.u8(..4) == 0,
        }
    }
}

pub fn one_of<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
