//! What every command that starts an operation does: ask, submit, wait and report.

use std::{
    future,
    io::{self, IsTerminal},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::{
    Context, Exit, Failure, Outcome,
    args::{self, AsLeader},
    output,
    wording::{Told, dry_run_summary, progress, short_id, summary},
};
use crate::{
    client::{self, Client},
    model::{OperationId, Text},
    proto::{Operation, OperationState, SubmitRequest, submit_request::Request},
};

pub const REDRAW: Duration = Duration::from_millis(120);
/// Work that goes well and ends within this writes no progress to a pipe.
const QUIET: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Operation")]
pub struct Start {
    /// The operation's id; repeating a command with the same id joins it
    #[arg(long = "id", id = "operation_id", value_name = "ID")]
    id: Option<OperationId>,
    /// Return as soon as the operation is accepted
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    wait: Wait,
    #[command(flatten)]
    leader: AsLeader,
    /// Check the request and say what would happen, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Whether to say what would happen and ask first.
    #[arg(skip)]
    asks: bool,
}

/// [`Start`], for a command that destroys something.
#[derive(clap::Args)]
pub struct Destructive {
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    pub start: Start,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Wait {
    /// Stop waiting after this long, like 30s; the operation goes on
    #[arg(long, value_name = "DURATION", value_parser = args::duration)]
    timeout: Option<Duration>,
}

impl Wait {
    pub fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout?)
    }
}

impl Destructive {
    /// For a command that asks first, unless it was given `--yes`.
    pub fn asking(self) -> Start {
        Start {
            asks: !self.yes,
            ..self.start
        }
    }
}

fn not_confirmed(message: impl Into<String>) -> Failure {
    Failure::new(Exit::Failed, "not_confirmed", message)
}

/// Fails if there is nobody to ask. `why` is the reason for asking.
pub fn check_terminal(why: &str) -> Result<(), Failure> {
    match io::stdin().is_terminal() {
        true => Ok(()),
        false => Err(not_confirmed(format!(
            "{why}, and there is no terminal to ask on; pass --yes to go ahead, or --dry-run to see what it would do"
        ))),
    }
}

pub fn confirm() -> Result<(), Failure> {
    output::note("Go ahead? [y/N]");
    let answer = io::stdin().lines().next().and_then(Result::ok);
    match answer.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(not_confirmed("not confirmed; nothing was changed")),
    }
}

impl Start {
    pub async fn run(self, context: &Context, request: Request) -> Outcome {
        if self.asks && !self.dry_run {
            check_terminal(match request {
                Request::RestoreDisk(_) => "this replaces the disk's data",
                _ => "this cannot be undone",
            })?;
            let preview = SubmitRequest {
                dry_run: true,
                ..self.submission(request.clone())
            };
            output::note(dry_run_summary(&context.client()?.submit(preview).await?));
            confirm()?;
        }
        let client = context.client()?;
        let publishes = matches!(request, Request::PublishDisk(_));
        let submission = self.submission(request);
        if self.dry_run {
            return context.show(&client.submit(submission).await?, dry_run_summary);
        }
        let deadline = if self.no_wait {
            Some(Instant::now())
        } else {
            self.wait.deadline()
        };
        let mut operation = tokio::select! {
            accepted = accept(&client, &submission, deadline) => accepted?,
            () = interrupt() => return Err(Failure::new(Exit::Unfinished, "unconfirmed", format!(
                "interrupted; if the operation was accepted, it goes on. Run the same command \
                 with `--id {}` to join it or start it",
                submission.id
            ))),
        };
        let mut told = Told::default();
        if !self.no_wait {
            operation = wait(&client, operation, deadline, &mut told).await?;
        }
        match (operation.state(), &operation.path) {
            (OperationState::Pending, _) if self.no_wait => {
                // A script that captures a publish's output must never get anything but a path.
                if publishes && !context.json {
                    output::note(summary(&operation));
                    return Ok(Exit::Done);
                }
                context.show(&operation, summary)
            }
            (OperationState::Finished, None) if publishes => Err(Failure::new(
                Exit::Failed,
                "not_published",
                format!(
                    "operation {} finished, but the disk is not published there now; publish it \
                     again under a new id",
                    operation.id
                ),
            )),
            _ => report(context, &operation, &told),
        }
    }

    /// As [`Self::run`] for each request, with one question and one report. One that is refused does
    /// not stop the others.
    pub async fn run_each(self, context: &Context, requests: Vec<Request>) -> Outcome {
        if self.id.is_some() {
            return Err(Failure::usage(
                "--id is for one operation, and this starts one for each",
            ));
        }
        if self.asks && !self.dry_run && !requests.is_empty() {
            check_terminal("this cannot be undone")?;
            let (previews, _) = self.submit_each(context, &requests, true).await?;
            previews.iter().map(dry_run_summary).for_each(output::note);
            confirm()?;
        }
        let (mut operations, mut has_failed) =
            self.submit_each(context, &requests, self.dry_run).await?;
        let (client, deadline) = (context.client()?, self.wait.deadline());
        let mut is_cut_short = false;
        for operation in operations
            .iter_mut()
            .filter(|_| !self.no_wait && !self.dry_run)
        {
            *operation = wait(&client, operation.clone(), deadline, &mut Told::default()).await?;
            is_cut_short = operation.state() == OperationState::Pending;
            if is_cut_short {
                break;
            }
            has_failed |= operation.state() != OperationState::Finished;
        }
        let words = if self.dry_run {
            dry_run_summary
        } else {
            summary
        };
        context.show(&operations, |all| {
            Vec::from_iter(all.iter().map(words)).join("\n")
        })?;
        Ok(if has_failed {
            Exit::Failed
        } else {
            Exit::done_if(!is_cut_short)
        })
    }

    /// Also says whether any was refused.
    async fn submit_each(
        &self,
        context: &Context,
        requests: &[Request],
        dry_run: bool,
    ) -> Result<(Vec<Operation>, bool), Failure> {
        let (client, mut accepted) = (context.client()?, Vec::new());
        for request in requests {
            match client
                .submit(SubmitRequest {
                    dry_run,
                    ..self.submission(request.clone())
                })
                .await
            {
                Err(error @ client::Error::Refused { .. }) => {
                    output::note(format!("error: {}", Text::new(error.to_string())))
                }
                operation => accepted.push(operation?),
            }
        }
        let is_short = accepted.len() < requests.len();
        Ok((accepted, is_short))
    }

    /// The one that it acts for, or nothing.
    pub fn framework(&self) -> String {
        self.leader.leader().unwrap_or_default().framework
    }

    fn submission(&self, request: Request) -> SubmitRequest {
        let generated = || OperationId::generated(Uuid::new_v4());
        SubmitRequest {
            id: self.id.clone().unwrap_or_else(generated).to_string(),
            leader: self.leader.leader(),
            dry_run: self.dry_run,
            request: Some(request),
            ..SubmitRequest::default()
        }
    }
}

/// Submits. Once the sidecar may have the request, only its answer or the deadline ends this.
async fn accept(
    client: &Client,
    submission: &SubmitRequest,
    deadline: Option<Instant>,
) -> Result<Operation, client::Error> {
    let mut unconfirmed = None;
    loop {
        match client.submit(submission.clone()).await {
            Err(error @ client::Error::Unconfirmed { .. }) => unconfirmed = Some(error),
            Err(error) if error.is_transient() && unconfirmed.is_some() => {}
            answer => return answer,
        }
        if let Some(error) =
            unconfirmed.take_if(|_| deadline.is_some_and(|at| at <= Instant::now()))
        {
            return Err(error);
        }
    }
}

/// Follows an operation, showing what it waits for. It is still pending if waiting was cut short.
pub async fn wait(
    client: &Client,
    mut operation: Operation,
    deadline: Option<Instant>,
    told: &mut Told,
) -> Result<Operation, Failure> {
    let mut following = client.follow((&operation).into());
    let mut stop = std::pin::pin!(stop(deadline));
    let line = output::live_line("{spinner} {elapsed} {wide_msg}");
    let mut redraw = tokio::time::interval(REDRAW);
    let began = Instant::now();
    while operation.state() == OperationState::Pending {
        // Redrawing must not restart the wait for the next message, or its heartbeat timer.
        let mut next = std::pin::pin!(following.next());
        let latest = loop {
            if !line.is_hidden() {
                line.set_message(Text::new(progress(&operation)).to_string());
                line.tick();
            } else if (operation.last_error.is_some() || began.elapsed() >= QUIET)
                && let Some(progress) = told.news(&operation)
            {
                output::note(Text::new(format!(
                    "{}: {progress}",
                    short_id(&operation.id)
                )));
            }
            tokio::select! {
                latest = &mut next => break latest?,
                () = &mut stop => break None,
                _ = redraw.tick(), if !line.is_hidden() || told.is_silent() => {}
            }
        };
        let Some(latest) = latest else { break };
        operation = latest;
    }
    Ok(operation)
}

/// Completes at the deadline, or on Ctrl-C.
pub async fn stop(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::select! {
            () = sleep_until(deadline) => {}
            () = interrupt() => {}
        },
        None => interrupt().await,
    }
}

async fn interrupt() {
    // Without a handler, Ctrl-C still ends the process.
    if tokio::signal::ctrl_c().await.is_err() {
        future::pending().await
    }
}

/// Prints an operation that was waited for, and gives the exit code of its outcome.
pub fn report(context: &Context, operation: &Operation, told: &Told) -> Outcome {
    let exit = match operation.state() {
        OperationState::Finished => {
            // Standard output has only the path.
            if let (Some(_), Some(message)) = (&operation.path, &operation.message) {
                output::note(format!("warning: {}", Text::new(message)));
            }
            Exit::Done
        }
        OperationState::Pending | OperationState::DryRun | OperationState::Unspecified => {
            output::note(summary(&told.without_repeats(operation)));
            Exit::Unfinished
        }
        OperationState::Failed | OperationState::Cancelled | OperationState::Dropped => {
            output::note(format!(
                "error: {}",
                summary(&told.without_repeats(operation))
            ));
            Exit::Failed
        }
    };
    if exit == Exit::Done || context.json {
        context.show(operation, |operation| match &operation.path {
            Some(path) => Text::new(path).to_string(),
            None => summary(operation),
        })?;
    }
    Ok(exit)
}
