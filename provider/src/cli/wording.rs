//! An operation, put into words.

use super::output::{self, flag, optional, phrase};
use crate::{
    model::Text,
    proto::{Operation, OperationState},
};

/// What an operation is about, and how it stands.
pub fn summary(operation: &Operation) -> String {
    let state = operation.state();
    let details = match state {
        OperationState::Pending => {
            let framework = operation
                .framework
                .as_ref()
                .map(|name| format!(" --framework {name}"));
            vec![
                progress(operation),
                format!(
                    "the operation goes on; follow it with `diskward op wait {}{}`",
                    operation.id,
                    optional(&framework)
                ),
            ]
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
    let lines = [headline].into_iter().chain(details);
    phrase(lines.map(|line| Text::new(line).to_string()), "\n  ")
}

/// The attempt, what it waits on, the next try and the last error, as far as they are known.
pub fn progress(operation: &Operation) -> String {
    let parts = [
        flag(
            operation.attempts > 0,
            &format!("attempt {}", operation.attempts),
        ),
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

pub fn forecast(operation: &Operation) -> String {
    let would = || format!("would {}", title(operation));
    Text::new(operation.message.clone().unwrap_or_else(would)).to_string()
}

/// Such as `create disk data`.
fn title(operation: &Operation) -> String {
    phrase(
        [
            operation.kind.to_lowercase().replace('_', " "),
            subject(operation),
        ],
        " ",
    )
}

/// The name of what an operation is about.
pub fn subject(operation: &Operation) -> String {
    let asset = operation.snapshot.as_ref().or(operation.disk.as_ref());
    optional(
        &asset
            .or(operation.volume_id.as_ref())
            .or(operation.plugin.as_ref()),
    )
}

fn labelled(label: &str, value: &Option<String>) -> String {
    optional(&value.as_ref().map(|value| format!("{label} {value}")))
}
