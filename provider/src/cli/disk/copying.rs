//! Making the copy of an export or an import.
//!
//! The sidecar publishes the disk, and this process copies, so the data passes through nothing but
//! tar. If this process ends early, however it does, the sidecar undoes the rest.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    task::spawn_blocking,
    time::{Instant, MissedTickBehavior, interval_at, sleep, timeout},
};

use super::archive::{Input, Output};
use crate::{
    cli::{
        Context, Exit, Failure, Outcome, output, submit,
        wording::{self, Told},
    },
    client::Client,
    host::transfer::{self, Meter, Root},
    model::{CopyProgress, Text},
    proto::{
        CreateDisk, ExportDisk, Operation, OperationState, ReportCopyRequest, SubmitRequest,
        submit_request::Request,
    },
};

const REPORT_EVERY: Duration = Duration::from_millis(500);

pub async fn export(context: &Context, request: ExportDisk, output: Output) -> Outcome {
    let (is_live, is_stdout, output) = (request.live, output.is_stdout, Arc::new(output));
    let mut copy = Copy::submit(context, Request::ExportDisk(request)).await?;
    let mut is_whole = false;
    if let Some((path, is_mount)) = copy.wait_for_disk().await? {
        let (meter, to) = (Meter::start(), output.clone());
        let shown = meter.clone();
        let work = move || {
            to.fill(|to, may_seek| {
                transfer::export(
                    &Root::disk(&path, false, is_mount)?,
                    to,
                    is_live,
                    may_seek,
                    &meter,
                )
            })
        };
        is_whole = copy.run(work, || shown.read()).await?;
    }
    let kept = Arc::into_inner(output)
        .filter(|_| is_whole)
        .map(Output::keep);
    let (ended, told) = copy.end().await?;
    kept.transpose().map_err(|it| Failure::io(it.to_string()))?;
    match ended.state() {
        // Standard output has the archive alone.
        OperationState::Finished if is_stdout => output::note(wording::summary(&ended)),
        _ => return submit::report(context, &ended, &told),
    }
    Ok(Exit::Done)
}

pub async fn import(context: &Context, disk: CreateDisk, input: Input) -> Outcome {
    let least_image = if input.is_bare_pipe() {
        disk.size_bytes
    } else {
        0
    };
    let mut copy = Copy::submit(context, Request::ImportDisk(disk)).await?;
    if let Some((path, is_mount)) = copy.wait_for_disk().await? {
        let (meter, gauge) = (Meter::start(), input.gauge());
        gauge.iter().for_each(|(size, _)| meter.set_total(*size));
        let shown = meter.clone();
        let work = move || {
            if input
                .directory
                .as_ref()
                .is_some_and(|it| path.canonicalize().is_ok_and(|path| path.starts_with(it)))
            {
                return Err(io::Error::other(
                    "the new disk is mounted within that directory, which would be copied without end",
                ));
            }
            input.drain(|from| {
                transfer::import(
                    from,
                    &Root::disk(&path, true, is_mount)?,
                    least_image,
                    &meter,
                )
            })
        };
        let read = || {
            gauge
                .as_ref()
                .and_then(|it| it.1())
                .map_or_else(|| shown.read(), |it| shown.read_as(it))
        };
        copy.run(work, read).await?;
    }
    let (ended, told) = copy.end().await?;
    submit::report(context, &ended, &told)
}

struct Copy {
    client: Client,
    operation: Operation,
    told: Told,
}

impl Copy {
    async fn submit(context: &Context, request: Request) -> Result<Self, Failure> {
        if context.server.is_some() {
            return Err(Failure::usage(
                "the data is on the server's machine; run this there, as with `ssh HOST diskward ...` and - for the file",
            ));
        }
        let client = context.client()?;
        let operation = client
            .submit(SubmitRequest {
                request: Some(request),
                ..Default::default()
            })
            .await?;
        // The copy outlasts a restart of the sidecar.
        Ok(Self {
            client: client.patience(Duration::MAX),
            operation,
            told: Told::default(),
        })
    }

    fn report(&self, progress: Option<CopyProgress>) -> ReportCopyRequest {
        ReportCopyRequest {
            operation: Some((&self.operation).into()),
            progress: progress.map(Into::into),
            ..Default::default()
        }
    }

    /// Its path, and whether that must be a mount. `None` if the operation has failed instead.
    async fn wait_for_disk(&mut self) -> Result<Option<(PathBuf, bool)>, Failure> {
        let ask = async {
            let began = Instant::now();
            loop {
                match self.client.report_copy(self.report(None)).await {
                    Err(error) if error.code() == "too_late" => return Ok(None),
                    Err(error) => return Err(error.into()),
                    Ok(place) if place.path.is_some() => {
                        return Ok(place.path.map(|it| (it.into(), place.is_mount)));
                    }
                    Ok(_) => sleep((began.elapsed() / 16).min(REPORT_EVERY)).await,
                }
            }
        };
        let mut told = Told::default();
        let place = tokio::select! {
            place = ask => place,
            shown = submit::wait(&self.client, self.operation.clone(), None, &mut told) => match shown?.state() {
                OperationState::Pending => Err(self.interrupted().await),
                _ => Ok(None),
            },
        };
        self.told = told;
        place
    }

    /// Does the work, and says whether the sidecar has taken it for a whole copy.
    async fn run(
        &self,
        work: impl FnOnce() -> io::Result<()> + Send + 'static,
        read: impl Fn() -> CopyProgress,
    ) -> Result<bool, Failure> {
        let line = output::live_line("{spinner} {elapsed} {wide_msg}");
        let show = async {
            loop {
                line.set_message(wording::copying(&read().into()));
                line.tick();
                sleep(if line.is_hidden() {
                    Duration::MAX
                } else {
                    submit::REDRAW
                })
                .await;
            }
        };
        let tell = async {
            let mut ticks = interval_at(Instant::now() + REPORT_EVERY, REPORT_EVERY);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                if let Err(error) = self.client.report_copy(self.report(Some(read()))).await {
                    return error;
                }
            }
        };
        let done = tokio::select! {
            done = spawn_blocking(work) => done.map_err(io::Error::from).flatten(),
            // Only the end of this process stops the copy, and frees the disk.
            error = tell => return Err(error.into()),
            () = submit::stop(None) => return Err(self.interrupted().await),
            never = show => never,
        };
        drop(line);
        let error = done
            .err()
            .map(|it| Text::new(it.to_string()).to_string())
            .unwrap_or_default();
        let is_whole = error.is_empty();
        let last = self.client.report_copy(ReportCopyRequest {
            ended: true,
            error,
            ..self.report(Some(read()))
        });
        tokio::select! {
            answer = last => match answer {
                Err(error) if error.code() == "too_late" => Ok(false),
                answer => answer.map(|_| is_whole).map_err(Failure::from),
            },
            () = submit::stop(None) => Err(self.interrupted().await),
        }
    }

    async fn interrupted(&self) -> Failure {
        // Failing that, the sidecar notices that we have gone.
        let _ = timeout(REPORT_EVERY, self.client.cancel((&self.operation).into())).await;
        let id = wording::short_id(&self.operation.id);
        Failure::new(
            Exit::Failed,
            "cancelled",
            format!("interrupted; operation {id} undoes what it has set up"),
        )
    }

    async fn end(mut self) -> Result<(Operation, Told), Failure> {
        Ok((
            submit::wait(&self.client, self.operation, None, &mut self.told).await?,
            self.told,
        ))
    }
}
