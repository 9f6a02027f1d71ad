use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};
use tonic::Code;

use crate::{
    Error, Quirk, Rpc,
    rpc::{CodeName, parse_name},
    state::Map,
};

/// The gate at which [`Step::Hang`] holds calls.
pub const HANG: &str = "hang";

/// Something that happens to a call on its way through the plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// Wait, then go on.
    Delay(#[serde(with = "duration")] Duration),
    /// End the call with this code.
    Fail(#[serde(with = "CodeName")] Code),
    /// Wait at this gate until it is released.
    Hold(String),
    /// Wait at the gate [`HANG`].
    Hang,
    /// Die of SIGKILL.
    Crash,
    /// Close the caller's connection, then go on.
    Disconnect,
}

impl Step {
    /// Shorthand for [`Step::Hold`].
    pub fn hold(gate: impl Into<String>) -> Self {
        Self::Hold(gate.into())
    }

    pub(crate) fn gate(&self) -> Option<&str> {
        match self {
            Self::Hold(gate) => Some(gate),
            Self::Hang => Some(HANG),
            Self::Delay(_) | Self::Fail(_) | Self::Crash | Self::Disconnect => None,
        }
    }
}

/// Which calls go wrong, and how. Of the faults that match a call, the first
/// that is due fires.
///
/// ```
/// use fake_plugin::{Code, Fault, Rpc, Step};
///
/// // Make the volume, then claim to have failed.
/// let fault = Fault::on(Rpc::CreateVolume).times(1).after(Step::Fail(Code::Internal));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Fault {
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) rpc: Vec<Rpc>,
    pub(crate) name: Option<String>,
    pub(crate) id: Option<String>,
    pub(crate) node: Option<String>,
    pub(crate) parameters: Map,
    pub(crate) attempt: Option<u64>,
    pub(crate) from_attempt: Option<u64>,
    pub(crate) skip: u64,
    pub(crate) times: Option<u64>,
    pub(crate) probability: Option<f64>,
    pub(crate) seed: u64,
    pub(crate) on_arrival: Vec<Step>,
    pub(crate) before: Vec<Step>,
    pub(crate) after: Vec<Step>,
    pub(crate) quirks: Vec<Quirk>,
    pub(crate) message: Option<String>,
}

impl Fault {
    /// Matches every call of one method, for ever.
    pub fn on(rpc: Rpc) -> Self {
        Self::on_any([rpc])
    }

    /// Matches every call of these methods; of all methods if there are none.
    pub fn on_any(rpcs: impl IntoIterator<Item = Rpc>) -> Self {
        Self {
            rpc: rpcs.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Only calls about the volume or snapshot with this CSI name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Only calls about the volume or snapshot with this id.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Only calls that name this node or, naming none, came to its endpoint.
    pub fn node(mut self, node: impl Into<String>) -> Self {
        self.node = Some(node.into());
        self
    }

    /// Only calls about a volume or snapshot created with this parameter.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// Only the nth matching call for each method and volume, counting from 1.
    pub fn attempt(mut self, nth: u64) -> Self {
        self.attempt = Some(nth);
        self
    }

    /// Only the nth and later matching calls for each method and volume.
    pub fn from_attempt(mut self, nth: u64) -> Self {
        self.from_attempt = Some(nth);
        self
    }

    /// Lets this many matching calls by, whatever their volume.
    pub fn skip(mut self, calls: u64) -> Self {
        self.skip = calls;
        self
    }

    /// Fires this many times in all.
    pub fn times(mut self, times: u64) -> Self {
        self.times = Some(times);
        self
    }

    /// Fires by chance. One seed always picks the same places in the sequence
    /// of matching calls.
    pub fn probability(mut self, probability: f64, seed: u64) -> Self {
        self.probability = Some(probability);
        self.seed = seed;
        self
    }

    /// Adds a step before the lock is taken, so that other calls can overtake.
    pub fn on_arrival(mut self, step: Step) -> Self {
        self.on_arrival.push(step);
        self
    }

    /// Adds a step under the lock, before the effect.
    pub fn before(mut self, step: Step) -> Self {
        self.before.push(step);
        self
    }

    /// Adds a step under the lock, after the effect.
    pub fn after(mut self, step: Step) -> Self {
        self.after.push(step);
        self
    }

    /// Changes the effect or the reply.
    pub fn quirk(mut self, quirk: Quirk) -> Self {
        self.quirks.push(quirk);
        self
    }

    /// Sets the error text of [`Step::Fail`].
    pub fn message(mut self, text: impl Into<String>) -> Self {
        self.message = Some(text.into());
        self
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        (self.on_arrival.iter().chain(&self.before)).chain(&self.after)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let problem = if self.steps().next().is_none() && self.quirks.is_empty() {
            "a fault needs `on_arrival`, `before`, `after` or `quirks`"
        } else if self.steps().any(|step| *step == Step::Fail(Code::Ok)) {
            "OK is not a failure; to answer OK without the work, use the quirk `skip-work`"
        } else if self.attempt == Some(0) || self.from_attempt == Some(0) {
            "attempts count from 1"
        } else if self.probability.is_some_and(|p| !(0.0..=1.0).contains(&p)) {
            "`probability` must be between 0 and 1"
        } else {
            return Ok(());
        };
        Err(Error::refused(problem))
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Rpc>, D::Error> {
    // Names are parsed afterwards, so that a misspelling lists the right ones.
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a method or a list of methods")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    let names = match Names::deserialize(deserializer)? {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    };
    let rpcs = names.iter().map(|name| parse_name(name));
    rpcs.collect::<Result<_, _>>()
        .map_err(serde::de::Error::custom)
}

/// Durations written as `250ms` or `2s`.
pub(super) mod duration {
    use std::time::Duration;

    use jiff::SignedDuration;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        let signed = SignedDuration::try_from(*duration).map_err(ser::Error::custom)?;
        format!("{signed:#}").serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        Duration::try_from(SignedDuration::deserialize(from)?).map_err(de::Error::custom)
    }
}
