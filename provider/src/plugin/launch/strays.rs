//! Runs that no supervisor has: their plugin was renamed or removed, or has lost its command.
//!
//! One that serves a mount is set aside, under a name that no supervisor uses, until it serves
//! none or a plugin claims it. The caller holds the state directory's lock.

use std::{
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    task::{JoinSet, spawn_blocking},
    time::sleep,
};

use super::{
    blocking, container, log_keeper,
    pid_file::{Files, Launch, Run},
};
use crate::{config::Config, host::mounts::servers::serves, plugin::image::Store};

const SWEEP: Duration = Duration::from_secs(3);

/// Gives each stray to the plugin that it has become, and ends the others or sets them aside.
pub async fn reclaim_strays(config: &Config) {
    let supervised: Vec<_> = (config.plugins.iter())
        .filter_map(|(name, plugin)| {
            let launch = Launch::new(plugin, plugin.command.as_ref()?);
            Some((Files::of(&config.state_dir, name), launch))
        })
        .collect();
    let state_dir = config.state_dir.clone();
    let unclaimed = move || Ok(reassign(&state_dir, &supervised));
    let strays = blocking(unclaimed).await;
    end_all(strays.unwrap_or_default()).await;

    let images = config.plugins.iter().filter_map(|(name, plugin)| {
        let image = plugin.command.as_ref()?.container()?.image.clone();
        Some((Store::of(&config.state_dir, name), image))
    });
    let images = Vec::from_iter(images);
    let state_dir = config.state_dir.clone();
    let _ = spawn_blocking(move || container::reassign(&state_dir, &images)).await;
}

/// Ends what was set aside, once it serves nothing.
pub async fn sweep_strays(state_dir: PathBuf) -> Infallible {
    loop {
        sleep(SWEEP).await;
        let state_dir = state_dir.clone();
        let mut strays = (blocking(move || Ok(Files::all(&state_dir))).await).unwrap_or_default();
        strays.retain(Files::is_aside);
        end_all(strays).await;
    }
}

/// Returns those that are nobody's.
fn reassign(state_dir: &Path, supervised: &[(Files, Launch)]) -> Vec<Files> {
    let mut strays = Files::all(state_dir);
    strays.retain(|files| {
        let is_supervised = supervised.iter().any(|(it, _)| it == files);
        let run = files.find().ok().flatten();
        let Some((leader, run)) = run.and_then(|run| Some((run.leader?, run))) else {
            return !is_supervised;
        };
        // Not left to its supervisor, which waits for the ledger.
        log_keeper::attach(files, leader);
        !is_supervised
            && !successor(files, &run, supervised).is_some_and(|next| hand_over(files, next))
    });
    strays
}

/// The plugin that has the run's endpoint, command or name, and no run of its own.
fn successor<'a>(files: &Files, run: &Run, supervised: &'a [(Files, Launch)]) -> Option<&'a Files> {
    let (endpoint, command) = (run.endpoint(), run.launch.as_ref().map(|it| it.command));
    let matches = |(next, launch): &(Files, Launch)| {
        [
            endpoint.as_ref() == Some(&launch.endpoint),
            command == Some(launch.command),
            files.plugin() == next.plugin(),
        ]
    };
    (supervised.iter())
        .filter(|it| matches(it).contains(&true))
        .filter(|(next, _)| matches!(next.find(), Ok(None)))
        .max_by_key(|it| matches(it))
        .map(|(next, _)| next)
}

fn hand_over(files: &Files, next: &Files) -> bool {
    let (from, to) = (files.plugin(), next.plugin());
    tracing::info!(from, to, "a running plugin continues under its new name");
    files.move_to(next).is_ok()
}

async fn end_all(strays: Vec<Files>) {
    let end = |files: Files| async move {
        let plugin = files.plugin();
        if let Err(why) = blocking(move || end(&files)).await {
            tracing::warn!(plugin, %why, "cannot stop a plugin that is no longer supervised");
        }
    };
    JoinSet::from_iter(strays.into_iter().map(end))
        .join_all()
        .await;
}

fn end(files: &Files) -> io::Result<()> {
    let plugin = files.plugin();
    match files.find()?.filter(|run| serves(run.group)) {
        Some(_) if files.is_aside() => Ok(()),
        Some(run) => {
            tracing::warn!(
                plugin,
                pid = run.group,
                "a plugin that is no longer supervised still serves mounts, and is left running until they are gone"
            );
            files.move_to(&files.aside(run.group))
        }
        None => {
            files.retire()?;
            let _ = fs::remove_file(files.spool());
            tracing::info!(
                plugin,
                "cleaned up after a plugin that is no longer supervised"
            );
            Ok(())
        }
    }
}
