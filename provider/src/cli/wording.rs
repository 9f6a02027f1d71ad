//! An operation, put into words.

use uuid::{Uuid, Version};

use super::output::{self, flag, labelled, optional, phrase};
use crate::{
    model::Text,
    proto::{CopyProgress, Operation, OperationState},
};

/// What an operation is about, and how it stands.
pub fn summary(operation: &Operation) -> String {
    let state = operation.state();
    let details = match state {
        OperationState::Pending => {
            let framework = labelled(" --framework", &operation.framework);
            let wait = format!("diskward op wait {}{framework}", short_id(&operation.id));
            let hint = format!("the operation goes on; follow it with `{wait}`");
            vec![progress(operation), hint]
        }
        OperationState::Finished => vec![
            labelled("volume", &operation.volume_id),
            labelled("snapshot", &operation.snapshot_id),
            labelled("size", &operation.size_bytes.map(output::bytes)),
            optional(
                &operation
                    .progress
                    .filter(|it| it.bytes > 0)
                    .as_ref()
                    .map(copying),
            ),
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
        short_id(&operation.id)
    );
    output::safe_phrase([headline].into_iter().chain(details), "\n  ")
}

/// The attempt, what it waits on, the next try and the last error, as far as they are known.
pub fn progress(operation: &Operation) -> String {
    let attempt = Some(operation.attempts).filter(|count| *count > 0);
    let parts = [
        labelled("attempt", &attempt),
        labelled("waiting on", &operation.waiting_on),
        optional(&operation.progress.as_ref().map(copying)),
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

/// As `copied 1.2 GiB of 4.0 GiB, 210.0 MiB/s, 13s left`.
pub fn copying(it: &CopyProgress) -> String {
    let verb = if it.verifying { "verified" } else { "copied" };
    let total = labelled(" of", &it.total_bytes.map(output::bytes));
    let left = it
        .seconds_left
        .filter(|it| *it > 0)
        .map(|it| format!("{} left", output::seconds(it)));
    let rate = format!("{}/s", output::bytes(it.bytes_per_second));
    phrase(
        [
            format!("{verb} {}{total}", output::bytes(it.bytes)),
            rate,
            optional(&left),
        ],
        ", ",
    )
}

/// The start of an id that is random from its start. Any other is kept whole.
pub fn short_id(id: &str) -> &str {
    let is_random = Uuid::try_parse(id)
        .is_ok_and(|it| matches!(it.get_version(), Some(Version::Random | Version::Sha1)));
    id.get(..8).filter(|_| is_random).unwrap_or(id)
}

/// What has been said of an operation, where nothing can be redrawn.
#[derive(Default)]
pub struct Told {
    errors: Vec<String>,
    waits: Vec<Option<String>>,
}

impl Told {
    /// Its progress, if that has an error or an obstacle which is new. Retries alone are no news.
    pub fn news(&mut self, operation: &Operation) -> Option<String> {
        let rest = self.without_repeats(operation);
        // A retry goes back and forth between the same waits.
        let is_new_wait = !self.waits.contains(&rest.waiting_on);
        if is_new_wait {
            self.waits.push(rest.waiting_on.clone());
        }
        self.errors.extend(rest.last_error.clone());
        (is_new_wait || rest.last_error.is_some()).then(|| progress(&rest))
    }

    pub fn is_silent(&self) -> bool {
        self.errors.is_empty() && self.waits.is_empty()
    }

    /// The operation, less the errors that have been told.
    pub fn without_repeats(&self, operation: &Operation) -> Operation {
        let mut rest = operation.clone();
        rest.last_error.take_if(|it| self.errors.contains(it));
        if let Some(message) = &mut rest.message
            && let Some(error) = self.errors.iter().rfind(|it| message.contains(*it))
        {
            *message = message.replace(error, "the error is the one above");
        }
        rest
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
