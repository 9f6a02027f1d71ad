//! The record of every call, across all lives of the plugin.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    path::Path,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tonic::Code;

use crate::{Error, Rpc, json_lines, rpc::CodeName};

pub(crate) const FILE: &str = "calls.jsonl";

/// The first 16 hex digits of the SHA-256, as the call log shows secrets.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    let hash = Sha256::digest(bytes);
    hash.iter().take(8).fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}

/// One call that reached the plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Its place in the order of arrival, from 1.
    pub seq: usize,
    pub at: Timestamp,
    pub rpc: Rpc,
    /// The node that the request names, or else the endpoint's.
    pub node: String,
    /// The CSI name of the volume or snapshot, also for calls that give an id.
    pub name: Option<String>,
    /// The id in the request or, for a create, the id that really resulted.
    pub id: Option<String>,
    /// The parameters that the volume or snapshot is created with.
    pub parameters: BTreeMap<String, String>,
    /// The request as text, without secrets or mount flags.
    pub request: String,
    /// Equal for requests that differ in nothing but their secrets.
    pub request_digest: String,
    /// The [`digest`] of each secret's value.
    pub secrets: BTreeMap<String, String>,
    /// Whether a fault fired.
    pub faulted: bool,
    /// Whether the caller stopped waiting before the answer.
    pub abandoned: bool,
    /// How many changing calls for this volume or snapshot had a caller waiting
    /// when this one arrived, itself included. Zero for calls that only read.
    pub overlap: usize,
    /// Absent while the call runs, and for ever if the plugin died first.
    pub outcome: Option<Outcome>,
}

impl Call {
    /// The code that the call ended with, if it has ended.
    pub fn code(&self) -> Option<Code> {
        self.outcome.as_ref().map(|outcome| outcome.code)
    }
}

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(with = "CodeName")]
    pub code: Code,
    pub message: String,
    /// The host broke CSI's order of calls, whether or not it was refused.
    pub out_of_order: bool,
}

/// Every call so far, in the order of arrival.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallLog {
    pub calls: Vec<Call>,
    /// The highest [`Call::overlap`] for each CSI name, or id if it has none.
    pub peak_overlap: BTreeMap<String, usize>,
    /// How many times the plugin has started.
    pub starts: usize,
}

/// A line of the log. Later events name a call by its line's offset.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Started,
    Arrived(Box<Call>),
    Faulted(u64),
    Abandoned(u64),
    Made(u64, String),
    Ended(u64, Outcome),
}

impl CallLog {
    /// The calls of one method.
    pub fn of(&self, rpc: Rpc) -> Vec<&Call> {
        self.calls.iter().filter(|call| call.rpc == rpc).collect()
    }

    /// The calls that broke CSI's order.
    pub fn out_of_order(&self) -> Vec<&Call> {
        let broke = |call: &&Call| call.outcome.as_ref().is_some_and(|end| end.out_of_order);
        self.calls.iter().filter(broke).collect()
    }

    pub(crate) fn read(dir: &Path) -> Result<Self, Error> {
        let mut log = Self::default();
        let mut calls = BTreeMap::<u64, Call>::new();
        let mut waiting = HashMap::<u64, String>::new();
        json_lines::read(&dir.join(FILE), |offset, event| match event {
            Event::Started => {
                log.starts += 1;
                waiting.clear();
            }
            Event::Arrived(mut call) => {
                call.seq = calls.len() + 1;
                let key = call.name.clone().or_else(|| call.id.clone());
                if let Some(key) = key.filter(|_| call.rpc.mutates()) {
                    call.overlap = 1 + waiting.values().filter(|other| **other == key).count();
                    let peak = log.peak_overlap.entry(key.clone()).or_default();
                    *peak = call.overlap.max(*peak);
                    waiting.insert(offset, key);
                }
                calls.insert(offset, *call);
            }
            Event::Faulted(call) => {
                calls.entry(call).and_modify(|call| call.faulted = true);
            }
            Event::Abandoned(call) => {
                waiting.remove(&call);
                calls.entry(call).and_modify(|call| call.abandoned = true);
            }
            Event::Made(call, id) => {
                calls.entry(call).and_modify(|call| call.id = Some(id));
            }
            Event::Ended(call, outcome) => {
                waiting.remove(&call);
                (calls.entry(call)).and_modify(|call| call.outcome = Some(outcome));
            }
        })?;
        log.calls = calls.into_values().collect();
        Ok(log)
    }
}
