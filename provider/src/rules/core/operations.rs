//! Writing an operation's state, together with the status update that reports it.

use std::sync::Arc;

use super::{env::Env, events};
use crate::model::{
    Framework, Operation, OperationKey, OperationState, Result, Signal, Text, Update, UpdateId,
    Write,
};

/// A terminal state, and why.
#[derive(Clone, Debug)]
pub struct Ending {
    pub state: OperationState,
    pub message: Option<Text>,
}

impl Ending {
    pub const FINISHED: Self = Self {
        state: OperationState::Finished,
        message: None,
    };

    pub fn new(state: OperationState, message: impl AsRef<str>) -> Self {
        Self {
            state,
            message: Some(Text::new(message)),
        }
    }

    pub fn finished(message: impl AsRef<str>) -> Self {
        Self::new(OperationState::Finished, message)
    }

    pub fn failed(message: impl AsRef<str>) -> Self {
        Self::new(OperationState::Failed, message)
    }

    pub fn and(self, more: impl AsRef<str>) -> Self {
        match self.message {
            Some(message) => Self::new(self.state, format!("{message}; {}", more.as_ref())),
            None => Self::new(self.state, more),
        }
    }
}

/// The only place where an operation leaves `pending`. Its update goes into the same transaction.
pub fn end(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut operation: Operation,
    ending: Ending,
) -> Result<Arc<Operation>> {
    operation.state = ending.state;
    operation.message = ending.message.or(operation.message);
    operation.intent = None;
    operation.ended_at = Some(env.now);
    operation.touched_at = env.now;
    report(tx, env, &mut operation)?;
    events::ended(tx, env, &operation)?;
    tx.put(&operation)?;
    let operation = Arc::new(operation);
    tx.signal(Signal::Ended(operation.clone()));
    Ok(operation)
}

/// Adds to the history of a create that has ended. Once `kept` is false, retention may prune it.
pub fn annotate(
    tx: &mut impl Write,
    env: &Env<'_>,
    key: &OperationKey,
    kept: impl Into<Option<bool>>,
    text: impl AsRef<str>,
) -> Result<()> {
    let Some(mut operation) = tx.get::<Operation>(&key.key())? else {
        return Ok(());
    };
    operation.kept = kept.into().unwrap_or(operation.kept);
    operation.note(env.now, text);
    tx.put(&operation)
}

/// Queues an update with the operation's present state. The caller writes the operation.
pub fn report(tx: &mut impl Write, env: &Env<'_>, operation: &mut Operation) -> Result<()> {
    let name = operation.key.framework.as_ref();
    let found = name.map_or(Ok(None), |it| tx.get::<Framework>(it.as_str()))?;
    let Some(mut framework) = found.filter(|it| !it.retired) else {
        return Ok(());
    };
    tx.put(&Update {
        id: UpdateId(env.derive_id(&format!("{}/{}", framework.name, framework.next_sequence))),
        framework: framework.name.clone(),
        sequence: framework.next_sequence,
        operation: operation.key.id.clone(),
        state: operation.state,
        at: env.now,
        acknowledged_at: None,
    })?;
    operation.unacknowledged += 1;
    framework.next_sequence += 1;
    framework.unacknowledged += 1;
    tx.put(&framework)?;
    tx.signal(Signal::Framework(framework.name));
    Ok(())
}
