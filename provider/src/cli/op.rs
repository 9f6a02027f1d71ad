//! `diskward op`.

use clap::{Subcommand, ValueEnum};

use super::{
    Context, Outcome,
    args::{AsLeader, Leadership},
    example,
    output::{self, flag, moment, optional, word},
    submit::{self, Wait},
    wording,
};
use crate::{
    model::{AssetName, FrameworkName, OperationId},
    proto::{Leader, ListOperationsRequest, Operation, OperationRef, OperationState},
};

#[derive(Subcommand)]
pub enum Command {
    /// List operations, newest first
    #[command(after_help = example!("op list --state pending", "op list --disk data --limit 5"))]
    List {
        /// Only those in this state
        #[arg(long, ignore_case = true)]
        state: Option<State>,
        /// Only those on this disk
        #[arg(long, value_name = "NAME")]
        disk: Option<AssetName>,
        /// Only this framework's
        #[arg(long, value_name = "NAME")]
        framework: Option<FrameworkName>,
        /// At most this many, or 0 for all [default: 50 in a table, all in JSON]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Show an operation and its history
    #[command(after_help = example!("op show create-data"))]
    Show(Lookup),
    /// Wait for an operation to end, and exit by its outcome
    #[command(after_help = example!("op wait create-data --timeout 5m"))]
    Wait {
        #[command(flatten)]
        operation: Lookup,
        #[command(flatten)]
        wait: Wait,
    },
    /// Cancel an operation; whatever it may have made is cleaned up
    #[command(after_help = example!("op cancel create-data"))]
    Cancel(Change),
    /// Make a pending operation's next attempt now
    #[command(after_help = example!("op retry create-data"))]
    Retry(Change),
    /// Get the latest state of a framework's operations, and write off ids never seen
    #[command(after_help = example!("op reconcile create-data --framework scheduler --epoch 7"))]
    Reconcile {
        /// The operations to ask about [default: all of the framework's]
        #[arg(value_name = "ID")]
        ids: Vec<OperationId>,
        #[command(flatten)]
        leadership: Leadership,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum State {
    Pending = OperationState::Pending as isize,
    Finished = OperationState::Finished as isize,
    Failed = OperationState::Failed as isize,
    Cancelled = OperationState::Cancelled as isize,
    Dropped = OperationState::Dropped as isize,
}

#[derive(clap::Args)]
pub struct Lookup {
    /// The operation's id, or the short one that `op list` shows
    id: OperationId,
    /// The framework that submitted it
    #[arg(long, value_name = "NAME")]
    framework: Option<FrameworkName>,
    // Reading needs no epoch, but scripts pass the same flags to every command.
    #[arg(long, requires = "framework", hide = true)]
    epoch: Option<u64>,
}

impl From<Lookup> for OperationRef {
    fn from(lookup: Lookup) -> Self {
        Self {
            id: lookup.id.to_string(),
            abbreviated: true,
            leader: lookup.framework.map(|name| Leader {
                framework: name.to_string(),
                epoch: lookup.epoch.unwrap_or_default(),
            }),
        }
    }
}

#[derive(clap::Args)]
pub struct Change {
    /// The operation's id, or the short one that `op list` shows
    id: OperationId,
    #[command(flatten)]
    leader: AsLeader,
}

impl From<Change> for OperationRef {
    fn from(Change { id, leader }: Change) -> Self {
        Self {
            id: id.to_string(),
            abbreviated: true,
            leader: leader.leader(),
        }
    }
}

const TABLE_LIMIT: usize = 50;

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let client = context.client()?;
        match self {
            Self::List {
                state,
                disk,
                framework,
                limit,
            } => {
                let mut pages = client.operations(ListOperationsRequest {
                    state: state.map_or(0, |state| state as i32),
                    disk: optional(&disk),
                    framework: optional(&framework),
                    page: None,
                });
                let limit = limit.unwrap_or(if context.json { 0 } else { TABLE_LIMIT });
                let mut operations = Vec::new();
                while let Some(operation) = pages.next().await? {
                    if limit > 0 && operations.len() == limit {
                        output::note(format!("showing the newest {limit}; --limit 0 shows all"));
                        break;
                    }
                    operations.push(operation);
                }
                list(context, &operations)
            }
            Self::Show(lookup) => context.show(&client.operation(lookup.into()).await?, describe),
            Self::Wait { operation, wait } => {
                let deadline = wait.deadline();
                let operation = client.operation(operation.into()).await?;
                let mut told = wording::Told::default();
                let operation = submit::wait(&client, operation, deadline, &mut told).await?;
                submit::report(context, &operation, &told)
            }
            Self::Cancel(op) => context.show(&client.cancel(op.into()).await?, wording::summary),
            Self::Retry(op) => context.show(&client.retry(op.into()).await?, wording::summary),
            Self::Reconcile { ids, leadership } => {
                let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
                let leader = leadership.leader();
                list(context, &client.reconcile_operations(&leader, &ids).await?)
            }
        }
    }
}

fn list(context: &Context, operations: &[Operation]) -> Outcome {
    let header = ["ID", "KIND", "STATE", "AGE", "BY", "SUBJECT"];
    context.list(operations, header, |operation| {
        let subject = [
            wording::subject(operation),
            output::labelled("for", &operation.framework),
            flag(
                operation.state() == OperationState::Pending,
                &format!("({})", wording::progress(operation)),
            ),
        ];
        [
            wording::short_id(&operation.id).to_owned(),
            operation.kind.clone(),
            word(operation.state()),
            output::age(operation.submitted_at),
            optional(&operation.requested_by),
            output::phrase(subject, " "),
        ]
    })
}

fn describe(operation: &Operation) -> String {
    let first_error = flag(
        operation.first_error != operation.last_error,
        &optional(&operation.first_error),
    );
    let fields = output::fields([
        ("Operation", operation.id.clone()),
        ("Kind", operation.kind.clone()),
        ("State", word(operation.state())),
        ("Message", optional(&operation.message)),
        (
            "Progress",
            optional(&operation.progress.as_ref().map(wording::copying)),
        ),
        ("Requested by", optional(&operation.requested_by)),
        ("Framework", optional(&operation.framework)),
        ("Member", optional(&operation.member)),
        ("Disk", optional(&operation.disk)),
        ("Snapshot", optional(&operation.snapshot)),
        ("Plugin", optional(&operation.plugin)),
        ("Volume id", optional(&operation.volume_id)),
        ("Snapshot id", optional(&operation.snapshot_id)),
        ("CSI name", optional(&operation.csi_name)),
        ("Size", optional(&operation.size_bytes.map(output::bytes))),
        ("Path", optional(&operation.path)),
        ("Leftover", optional(&operation.leftover)),
        ("Attempts", operation.attempts.to_string()),
        ("First error", first_error),
        ("Last error", optional(&operation.last_error)),
        ("Waiting on", optional(&operation.waiting_on)),
        ("Waiting since", moment(operation.waiting_since)),
        ("Next attempt", moment(operation.next_attempt_at)),
        ("Submitted", moment(operation.submitted_at)),
        ("Ended", moment(operation.ended_at)),
    ]);
    if operation.history.is_empty() {
        return fields;
    }
    let history = operation.history.iter().map(|entry| {
        let repeats = flag(entry.count > 1, &format!(" ({} times)", entry.count));
        [output::time(entry.at), format!("{}{repeats}", entry.text)]
    });
    let history = output::table(["TIME", "HISTORY"], history);
    format!("{fields}\n\n{history}")
}
