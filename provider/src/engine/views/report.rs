//! What a round of reconciliation reports about itself.

use super::Notice;
use crate::{
    model::{PluginName, Text, Time},
    plugin::Coverage,
};

/// How much of a plugin one round saw.
#[derive(Clone, Debug)]
pub struct Report {
    pub plugin: PluginName,
    pub at: Time,
    pub volumes: Summary,
    pub snapshots: Summary,
    /// Disks that share a directory, or that are listed as abnormal.
    pub notices: Vec<Notice>,
}

/// How many of one kind were listed, and how many were checked by id.
#[derive(Clone, Debug)]
pub struct Summary {
    pub coverage: Coverage,
    pub listed: u64,
    pub checked_by_id: u64,
    pub unchecked: u64,
    /// The plugin's answers by id say nothing.
    pub is_blind: bool,
}

impl Summary {
    pub(in crate::engine) fn of(coverage: Coverage, listed: usize) -> Self {
        Self {
            coverage,
            listed: listed as u64,
            checked_by_id: 0,
            unchecked: 0,
            is_blind: false,
        }
    }

    pub fn word(&self) -> &'static str {
        match self.coverage {
            Coverage::Complete => "complete",
            Coverage::Incomplete(_) => "incomplete",
            Coverage::Unsupported => "unsupported",
        }
    }

    /// The first reason given is the one that is kept.
    pub(in crate::engine) fn set_incomplete(&mut self, why: String) {
        if !matches!(self.coverage, Coverage::Incomplete(_)) {
            self.coverage = Coverage::Incomplete(Text::new(why));
        }
    }
}
