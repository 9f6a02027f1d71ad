//! An operation, put into words.

use super::output::{self, flag, labelled, optional, phrase};
use crate::{
    model::Text,
    proto::{Operation, OperationState},
};

/// What an operation is about, and how it stands.
pub fn summary(operation: &Operation) -> String {
    let state = operation.state();
    let details = match state {
        OperationState::Pending => {
            let framework = labelled(" --framework", &operation.framework);
            let wait = format!("diskward op wait {}{framework}", operation.id);
            let hint = format!("the operation goes on; follow it with `{wait}`");
            vec![progress(operation), hint]
        }
        OperationState::Finished => vec![
            labelled("volume", &operation.volume_id),
            labelled("snapshot", &operation.snapshot_id),
            optional(&operation.message),
        ],
        _ => vec![
            optional(&operation.message.as_ref().or(operation.last_error.as_ref())),
            flag(
                operation.leftover.is_some(),
                "`diskward leftover list` shows how the clean-up goes",
            ),
        ],
    };
    let headline = format!(
        "{}: {} (operation {})",
        title(operation),
        output::word(state),
        operation.id
    );
    output::safe_phrase([headline].into_iter().chain(details), "\n  ")
}

/// The attempt, what it waits on, the next try and the last error, as far as they are known.
pub fn progress(operation: &Operation) -> String {
    let attempt = Some(operation.attempts).filter(|count| *count > 0);
    let parts = [
        labelled("attempt", &attempt),
        labelled("waiting on", &operation.waiting_on),
        output::next_try(operation.next_attempt_at),
        labelled("last error:", &operation.last_error),
    ];
    let text = phrase(parts, "; ");
    if text.is_empty() {
        "accepted".to_owned()
    } else {
        text
    }
}

pub fn dry_run_summary(operation: &Operation) -> String {
    let would = || format!("would {}", title(operation));
    Text::new(operation.message.clone().unwrap_or_else(would)).to_string()
}

/// Such as `create disk data`.
fn title(operation: &Operation) -> String {
    let kind = operation.kind.to_lowercase().replace('_', " ");
    phrase([kind, subject(operation)], " ")
}

/// The name of what an operation is about.
pub fn subject(operation: &Operation) -> String {
    let names = [
        &operation.snapshot,
        &operation.disk,
        &operation.volume_id,
        &operation.plugin,
    ];
    optional(&names.into_iter().flatten().next())
}
