//! `diskward profile`.

use clap::Subcommand;

use super::{
    Context, Outcome, example,
    output::{self, flag, labelled, optional, phrase},
};

#[derive(Subcommand)]
pub enum Command {
    /// List the profiles of the running sidecar
    #[command(after_help = example!("profile list"))]
    List,
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let Self::List = self;
        let profiles = context.client()?.profiles().await?;
        context.list(
            &profiles,
            ["NAME", "PLUGIN", "TYPE", "ACCESS", "SETTINGS"],
            |it| {
                let settings = [
                    flag(it.protect, "protected"),
                    labelled("grows", &it.auto_expand),
                    output::pairs(&it.parameters),
                ];
                [
                    it.name.clone(),
                    it.plugin.clone(),
                    flag(it.block, "block") + &optional(&it.fs_type),
                    it.access_mode.clone(),
                    phrase(settings, "; "),
                ]
            },
        )
    }
}
