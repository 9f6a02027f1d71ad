//! What kind of run a seed stands for. Each seed leaves out many faults and requests
//! altogether, which takes the rest much deeper than an even mix would.

use std::time::Duration;

use diskward::model::{Capabilities, Capability, Policy};
use fastrand::Rng;
use strum::VariantArray;

use super::workload::Wish;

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

/// Rates are in percent.
#[derive(Clone, Debug)]
pub struct Climate {
    pub members: usize,
    pub capabilities: Capabilities,
    /// The plugin derives a volume's id from its name, so a deleted id can come back.
    pub ids_from_names: bool,
    pub max_in_flight: usize,
    pub requests: u32,
    pub(super) wishes: Vec<Wish>,
    pub framework_share: u8,
    pub call_faults: u8,
    pub commit_faults: u8,
    pub troubles: u32,
    pub listings: u32,
}

impl Climate {
    /// One sidecar, a plugin that can do everything, and nothing that happens by itself.
    pub fn still() -> Self {
        Self {
            members: 1,
            capabilities: Capability::VARIANTS.iter().copied().collect(),
            ids_from_names: false,
            max_in_flight: 64,
            requests: 0,
            wishes: Vec::new(),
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
        Self {
            members: one_of(rng, [1, 1, 1, 2, 3]),
            capabilities,
            ids_from_names: rng.bool(),
            max_in_flight: one_of(rng, [1, 2, 64, 64]),
            requests: rng.u32(6..36),
            wishes: Wish::mix(rng),
            framework_share: one_of(rng, [0, 0, 50, 100]),
            call_faults: one_of(rng, [5, 25, 45, 65]),
            commit_faults: one_of(rng, [0, 0, 3, 10]),
            troubles: one_of(rng, [0, 2, 4, 8]),
            listings: one_of(rng, [0, 2, 6]),
        }
    }
}

pub fn one_of<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
