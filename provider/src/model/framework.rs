//! Frameworks, and the status updates that they are owed.

use serde::{Deserialize, Serialize};

use super::{
    BY_AGE, FrameworkName, KeyPart, OperationId, OperationState, Record, Time, UpdateId, join_key,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Framework {
    pub name: FrameworkName,
    /// The highest seen.
    pub epoch: u64,
    pub next_sequence: u64,
    pub unacknowledged: u64,
    pub retired: bool,
}

impl Record for Framework {
    const TABLE: &'static str = "frameworks";

    fn key(&self) -> String {
        self.name.key()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    pub id: UpdateId,
    pub framework: FrameworkName,
    pub sequence: u64,
    pub operation: OperationId,
    pub state: OperationState,
    pub at: Time,
    /// It is kept afterwards, to tell a second acknowledgement from a mistaken one.
    pub acknowledged_at: Option<Time>,
}

impl Update {
    /// The unacknowledged ones, by framework and in order.
    pub const BY_QUEUE: &str = "queue";

    pub fn key_of(framework: &FrameworkName, id: UpdateId) -> String {
        join_key(&[framework, &id])
    }

    pub fn queue_position(&self) -> String {
        join_key(&[&self.framework, &self.sequence])
    }
}

impl Record for Update {
    const TABLE: &'static str = "updates";
    const INDEXES: &'static [&'static str] = &[Self::BY_QUEUE, BY_AGE];

    fn key(&self) -> String {
        Self::key_of(&self.framework, self.id)
    }

    fn indexes(&self) -> Vec<Option<String>> {
        match self.acknowledged_at {
            None => vec![Some(self.queue_position()), None],
            Some(at) => vec![None, Some(join_key(&[&at, &self.key()]))],
        }
    }
}
