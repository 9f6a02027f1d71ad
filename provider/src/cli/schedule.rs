//! `diskward schedule`.

use clap::Subcommand;

use super::{Context, Outcome, example, output};

#[derive(Subcommand)]
pub enum Command {
    /// List the schedules of the sidecar's configuration
    #[command(after_help = example!("schedule list"))]
    List,
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let schedules = context.client()?.schedules().await?;
        let header = [
            "NAME", "WHEN", "FOR", "DISKS", "KEEP", "LAST", "NEXT", "PROBLEMS",
        ];
        context.list(&schedules, header, |it| {
            [
                it.name.clone(),
                it.timing.clone(),
                it.selection.clone(),
                it.disks.to_string(),
                it.keep.to_string(),
                output::relative(it.last_success_at),
                output::relative(it.next_run_at),
                [&it.problems[..], &it.retrying].concat().join("; "),
            ]
        })
    }
}
