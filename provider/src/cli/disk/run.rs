//! `diskward disk run`.
//!
//! It starts a copy of itself, which publishes the disk and then becomes the command. The hold is
//! thus tied to the command's own process: whichever of the two is killed, the disk stays for as
//! long as the command runs, and the sidecar releases it afterwards.

use std::{
    env,
    ffi::OsString,
    io::{self, ErrorKind},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::{
    consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
};
use tokio::signal::unix::{SignalKind, signal};
use uuid::Uuid;

use super::Mount;
use crate::{
    cli::{Context, Exit, Failure, Outcome, output, submit, wording},
    client::Client,
    model::{AssetName, Text},
    proto::{
        Operation, OperationState, PublishDisk, SubmitRequest, UnpublishDisk,
        submit_request::Request,
    },
};

/// Tells the copy that it is one, and whom to publish for.
const HOLDER: &str = "DISKWARD_RUN_HOLDER";
const PATH: &str = "DISKWARD_PATH";
const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

#[derive(clap::Args)]
pub struct Args {
    /// The disk's name
    name: AssetName,
    #[command(flatten)]
    mount: Mount,
    /// The program and its arguments. It finds the disk's path in DISKWARD_PATH
    #[arg(last = true, required = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        if context.server.is_some() {
            return Err(Failure::usage(
                "the command would run here, and the disk be mounted on the server; run this there",
            ));
        }
        let client = context.client()?;
        if let Ok(holder) = env::var(HOLDER) {
            return self.become_command(&client, &holder).await;
        }
        client.disk(self.name.as_str()).await?;
        // Callers in different namespaces may have the same process id.
        let holder = format!(
            "run:{}:{:04x}",
            std::process::id(),
            Uuid::new_v4().as_u128() as u16
        );
        let mut copy = Command::new("/proc/self/exe");
        let copy = copy
            .arg0("diskward")
            .args(env::args_os().skip(1))
            .env(HOLDER, &holder);
        let failed = |error| Failure::io(format!("cannot run the command: {error}"));
        let child = copy.spawn().map_err(failed)?;
        let ended = tokio::task::spawn_blocking(|| pass_signals_on(child)).await;
        let status = ended.map_err(io::Error::from).flatten().map_err(failed)?;

        if let Err(failure) = self.release(&client, holder).await {
            let why = Text::new(failure.message);
            output::note(format!(
                "warning: the disk is not released yet, and the sidecar will see to that: {why}"
            ));
        }
        // As a shell reports it.
        let code = status.code().or(status.signal().map(|it| 128 + it));
        Ok(Exit::Command(
            code.and_then(|it| it.try_into().ok()).unwrap_or(u8::MAX),
        ))
    }

    async fn become_command(&self, client: &Client, holder: &str) -> Outcome {
        let publish = PublishDisk {
            until_exit: true,
            ..self.mount.request(&self.name, holder)
        };
        let published = perform(client, Request::PublishDisk(publish)).await?;
        let (Some(path), Some((program, arguments))) = (&published.path, self.words.split_first())
        else {
            return Err(Failure::new(
                Exit::Failed,
                "not_published",
                "the disk was unpublished again at once",
            ));
        };
        if let Some(warning) = &published.message {
            output::note(format!("warning: {}", Text::new(warning)));
        }
        let error = Command::new(program)
            .args(arguments)
            .env_remove(HOLDER)
            .env(PATH, path)
            .exec();
        let code = if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        };
        Err(Failure::new(
            Exit::Command(code),
            "io",
            format!("cannot run {program:?}: {error}"),
        ))
    }

    async fn release(&self, client: &Client, holder: String) -> Result<(), Failure> {
        let name = self.name.to_string();
        let request = Request::UnpublishDisk(UnpublishDisk {
            name,
            holder,
            ..Default::default()
        });
        // Passing it on has taken away its usual effect.
        let mut terminate =
            signal(SignalKind::terminate()).map_err(|it| Failure::io(it.to_string()))?;
        tokio::select! {
            released = perform(client, request) => released.map(drop),
            _ = terminate.recv() => Err(Failure::io("it was told to stop waiting")),
        }
    }
}

async fn perform(client: &Client, request: Request) -> Result<Operation, Failure> {
    let request = SubmitRequest {
        request: Some(request),
        ..Default::default()
    };
    let mut told = wording::Told::default();
    let operation = submit::wait(client, client.submit(request).await?, None, &mut told).await?;
    match operation.state() {
        OperationState::Finished => Ok(operation),
        _ => Err(Failure::new(
            Exit::Failed,
            "failed",
            wording::summary(&told.without_repeats(&operation)),
        )),
    }
}

/// Until the child has exited. Only this thread reaps it, so its id cannot have gone to another.
fn pass_signals_on(mut child: Child) -> io::Result<ExitStatus> {
    let mut signals = SignalsInfo::<WithOrigin>::new(PASSED_ON.into_iter().chain([SIGCHLD]))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for origin in signals.wait().filter(|it| it.signal != SIGCHLD) {
            // A terminal has sent these to the command too.
            let is_typed = origin.process.is_none() && matches!(origin.signal, SIGINT | SIGQUIT);
            if let Some(signal) = Signal::from_named_raw(origin.signal).filter(|_| !is_typed) {
                let _ = kill_process(Pid::from_child(&child), signal);
            }
        }
    }
}
