//! `diskward plugin check`. Everything that it makes is an ordinary disk or snapshot on
//! record, so killing this command or the sidecar orphans nothing.

mod clean;
mod lifecycle;
mod marker;
mod report;

use std::time::Duration;

use tokio::time::timeout;

use self::report::{Report, Status, Verdict};
use super::{
    Context, Exit, Failure, Outcome,
    args::{self, Pair},
    output::{self, optional},
    status, submit,
};
use crate::{
    client::{self, Client},
    model::{Capability, Map, PluginName, ProfileName, Size},
    proto::{
        CreateDisk, Operation, OperationState, PluginStatus, SubmitRequest, submit_request::Request,
    },
};

/// The holder of every scratch disk, and the start of every scratch name.
const SCRATCH: &str = "plugin-check";

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's name in the configuration
    plugin: PluginName,
    /// A profile to make the scratch disks with
    #[arg(long)]
    profile: Option<ProfileName>,
    /// The size of each scratch disk, before it is expanded to twice that
    #[arg(long, default_value = "64MiB")]
    size: Size,
    /// A parameter for creating them; may be repeated
    #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
    parameters: Vec<Pair>,
    /// A mutable parameter to test modifying with; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = args::pair)]
    modify: Vec<Pair>,
    /// How long each step may take
    #[arg(long, value_name = "DURATION", value_parser = args::duration, default_value = "3m")]
    timeout: Duration,
}

/// One run of the command.
struct Check {
    client: Client,
    plugin: PluginStatus,
    /// The request for a scratch disk, less its name and access type.
    template: CreateDisk,
    modification: Map,
    timeout: Duration,
    /// Published paths are on this machine.
    is_local: bool,
    report: Report,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let plugin = usable(context, &self.plugin).await?;
        let mut check = Check {
            client: context.client()?,
            template: CreateDisk {
                size_bytes: self.size.bytes(),
                plugin: plugin.name.clone(),
                profile: optional(&self.profile),
                parameters: args::map(self.parameters)?,
                ..CreateDisk::default()
            },
            modification: args::map(self.modify)?,
            timeout: self.timeout,
            is_local: context.server.is_none(),
            report: Report::new(&plugin),
            plugin,
        };
        // A request that can never be accepted is the caller's mistake, not the plugin's.
        let dry_run = SubmitRequest {
            dry_run: true,
            request: Some(check.create(SCRATCH, false)),
            ..SubmitRequest::default()
        };
        check.client.submit(dry_run).await?;
        let ended = tokio::select! {
            ended = check.run() => ended,
            () = submit::stop(None) => Err(Failure::new(Exit::Unfinished, "interrupted", "interrupted")),
        };
        ended.map_err(|mut failure| {
            failure.message += &format!(
                "; scratch disks named {SCRATCH}-... may stay on record. The next `diskward \
                 plugin check {}` removes them, as do `diskward disk unpublish NAME --holder \
                 {SCRATCH}` and `diskward disk destroy NAME`",
                self.plugin
            );
            failure
        })?;
        context.show(&check.report, Report::render)?;
        Ok(check.report.exit())
    }
}

async fn usable(context: &Context, name: &PluginName) -> Result<PluginStatus, Failure> {
    let mut plugins = status::fetch(context).await?.plugins.into_iter();
    let Some(plugin) = plugins.find(|plugin| plugin.name == name.as_str()) else {
        return Err(Failure::usage(format!(
            "there is no plugin {name}; `diskward plugin list` shows those configured"
        )));
    };
    let obstacle = match (&plugin.paused, plugin.up) {
        (Some(_), _) => format!("is paused; `diskward plugin resume {name}` ends that"),
        (None, false) => format!("is down: {}", optional(&plugin.error)),
        (None, true) => return Ok(plugin),
    };
    let message = format!("plugin {name} {obstacle}");
    Err(Failure::new(Exit::Failed, "failed", message))
}

/// An operation as it stood when the check stopped waiting, or the sidecar's refusal.
type Answer = Result<Operation, client::Error>;

impl Check {
    async fn run(&mut self) -> Result<(), Failure> {
        self.remove_earlier().await?;
        let capacity = self.capacity().await?;
        self.report.add("capacity", capacity);
        // A profile for block devices makes the second pass needless.
        if !self.test_lifecycle(false).await? {
            self.test_lifecycle(true).await?;
        }
        self.confirm_clean().await
    }

    async fn capacity(&self) -> Result<Verdict, Failure> {
        if let Some(skipped) = self.lacks(Capability::GetCapacity) {
            return Ok(skipped);
        }
        let mut pools = self.client.pools().await?;
        pools.retain(|pool| pool.plugin == self.plugin.name);
        pools.sort_by_key(|pool| optional(&pool.profile) != self.template.profile);
        let pool = pools.into_iter().next().unwrap_or_default();
        Ok(match pool.available_bytes {
            Some(bytes) => Status::Ok.because(format!("{} available", output::bytes(bytes))),
            None => Status::Broken.because(optional(&pool.error)),
        })
    }

    fn has(&self, capability: Capability) -> bool {
        self.plugin.capabilities.contains(&capability.to_string())
    }

    fn lacks(&self, capability: Capability) -> Option<Verdict> {
        (!self.has(capability))
            .then(|| Status::Skipped.because(format!("{capability} is not advertised")))
    }

    /// Runs an operation, and cancels it if it outlasts `--timeout`.
    async fn operate(&self, request: Request) -> Result<Answer, Failure> {
        let submission = SubmitRequest {
            request: Some(request),
            ..SubmitRequest::default()
        };
        let mut operation = match self.client.submit(submission).await {
            Err(refusal @ client::Error::Refused { .. }) => return Ok(Err(refusal)),
            answer => answer?,
        };
        let mut following = self.client.follow((&operation).into());
        let end = async {
            while let Some(latest) = following.next().await? {
                operation = latest;
            }
            Ok::<_, client::Error>(())
        };
        timeout(self.timeout, end).await.unwrap_or(Ok(()))?;
        if operation.state() == OperationState::Pending {
            match self.client.cancel((&operation).into()).await {
                // A teardown goes on.
                Ok(_) | Err(client::Error::Refused { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Ok(operation))
    }

    /// Runs an operation and reports on it. Returns it if it finished.
    async fn step(&mut self, name: &str, request: Request) -> Result<Option<Operation>, Failure> {
        let answer = self.operate(request).await?;
        self.report.add(name, Verdict::of(&answer));
        Ok(finished(answer))
    }
}

fn finished(answer: Answer) -> Option<Operation> {
    let operation = answer.ok()?;
    (operation.state() == OperationState::Finished).then_some(operation)
}
