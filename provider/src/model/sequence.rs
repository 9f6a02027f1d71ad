//! A sequence: several operations that run in order, and are undone in reverse if one fails.

use serde::{Deserialize, Serialize};

use super::{
    AssetRef, Caller, MemberName, OperationId, OperationKey, Record, Refusal, Request, Text,
    is_default,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    pub caller: Caller,
    pub id: OperationId,
    /// The member that submits its steps, and so the node that a publish is for.
    pub member: MemberName,
    pub state: SequenceState,
    /// The steps that have yet to finish.
    pub remaining: Vec<SequenceStep>,
    /// The steps that have finished and have not been undone, oldest first.
    pub finished: Vec<FinishedStep>,
    /// The operation of the current step or undo, once that has been accepted.
    pub awaited: Option<OperationKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub procedure: Option<Procedure>,
}

/// What a sequence has that carries out the operation with its own id, such as a move.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Procedure {
    /// No further step is begun.
    pub halt: Option<Halt>,
    /// Why its next step is refused for now.
    pub waits_for: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub enum Halt {
    #[display("cancelled on request")]
    Cancelled,
    /// It may have gone on since, so what it made is not to be written to or deleted.
    #[display("the ledger was restored from a copy that was taken while it ran")]
    Stale,
    #[display("its member has been removed")]
    Stranded,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SequenceState {
    Running,
    Finished,
    Undoing {
        cause: Text,
    },
    Undone {
        cause: Text,
    },
    /// An undo failed too, so the steps in [`Sequence::finished`] are left to an operator.
    UndoFailed {
        cause: Text,
        undo_error: Text,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SequenceStep {
    pub action: Action,
    pub undo: Option<Action>,
    /// The steps that take its place if the plugin lacks a capability. Without them, it fails.
    pub if_unsupported: Option<Vec<SequenceStep>>,
    /// It only tidies up, so the sequence goes on if it fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinishedStep {
    pub id: OperationId,
    /// The disk or snapshot that it worked on.
    pub asset: Option<AssetRef>,
    pub undo: Option<Action>,
}

/// A request, and the id under which a sequence submits it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Action {
    pub id: OperationId,
    pub request: Request,
}

impl From<Action> for SequenceStep {
    fn from(action: Action) -> Self {
        Self {
            action,
            undo: None,
            if_unsupported: None,
            is_optional: false,
        }
    }
}

impl Sequence {
    pub fn new(
        caller: &Caller,
        id: &OperationId,
        member: &MemberName,
        steps: Vec<SequenceStep>,
    ) -> Self {
        Self {
            caller: caller.clone(),
            id: id.clone(),
            member: member.clone(),
            state: SequenceState::Running,
            remaining: steps,
            finished: Vec::new(),
            awaited: None,
            procedure: None,
        }
    }

    /// Whether a step is still to come that only its own member can take.
    pub fn needs_its_member(&self) -> bool {
        let is_local = |it: &SequenceStep| {
            matches!(
                it.action.request,
                Request::PublishDisk(_) | Request::CopyData(_)
            )
        };
        self.state == SequenceState::Running
            && self.halt().is_none()
            && self.remaining.iter().any(is_local)
    }

    pub fn halt(&self) -> Option<Halt> {
        self.procedure.as_ref()?.halt
    }

    /// The id of one of a sequence's operations. `name` must be unique among its steps and undos.
    pub fn step_id(sequence: &OperationId, name: &str) -> Result<OperationId, Refusal> {
        format!("{sequence}/{name}").parse()
    }

    pub fn operation_key(&self) -> OperationKey {
        self.caller.key(self.id.clone())
    }

    pub fn has_ended(&self) -> bool {
        !matches!(
            self.state,
            SequenceState::Running | SequenceState::Undoing { .. }
        )
    }

    /// Why it did not finish, as a message for its caller.
    pub fn failure(&self) -> Option<String> {
        match &self.state {
            SequenceState::Running | SequenceState::Finished => None,
            SequenceState::Undoing { cause } | SequenceState::Undone { cause } => {
                Some(cause.to_string())
            }
            SequenceState::UndoFailed { cause, undo_error } => {
                let left = self.finished.last().and_then(|step| step.asset.as_ref());
                let left = left.map_or("what is left".to_owned(), AssetRef::to_string);
                Some(format!(
                    "{cause}; clean up {left} by hand, because the undo failed: {undo_error}"
                ))
            }
        }
    }
}

impl Record for Sequence {
    const TABLE: &'static str = "sequences";

    fn key(&self) -> String {
        self.operation_key().key()
    }
}
