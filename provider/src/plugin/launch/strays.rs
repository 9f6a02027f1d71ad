//! Runs that no supervisor has: their plugin was renamed or removed, or has lost its command.
//!
//! One that serves a mount is set aside, under a name that no supervisor uses, until it serves
//! none or a plugin claims it. The caller holds the state directory's lock.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use super::{
    LIMIT, keeper,
    pid_file::{Files, Launch, Run},
    serving::serves,
};
use crate::{config::Config, plugin::blocking};

const SWEEP: Duration = Duration::from_secs(3);

/// Gives each stray to the plugin that it has become, and ends the others or sets them aside.
pub async fn settle_strays(config: &Config) {
    let supervised: Vec<_> = (config.plugins.iter())
        .filter_map(|(name, plugin)| {
            let launch = Launch::new(plugin, plugin.command.as_ref()?);
            Some((Files::of(&config.state_dir, name), launch))
        })
        .collect();
    let state_dir = config.state_dir.clone();
    let unclaimed = move || Ok(hand_out(&state_dir, &supervised));
    let strays = blocking("looking for running plugins", LIMIT, unclaimed).await;
    end_all(strays.unwrap_or_default()).await;
}

/// Ends what was set aside, once it serves nothing.
pub async fn sweep_strays(state_dir: PathBuf) -> Infallible {
    loop {
        sleep(SWEEP).await;
        let state_dir = state_dir.clone();
        let aside = move || {
            Ok(Files::all(&state_dir)
                .into_iter()
                .filter(Files::is_aside)
                .collect())
        };
        let strays = blocking("looking for running plugins", LIMIT, aside).await;
        end_all(strays.unwrap_or_default()).await;
    }
}

/// Returns those that are nobody's.
fn hand_out(state_dir: &Path, supervised: &[(Files, Launch)]) -> Vec<Files> {
    let mut strays = Files::all(state_dir);
    strays.retain(|files| {
        let is_supervised = supervised.iter().any(|(it, _)| it == files);
        let Ok(Some(
            run @ Run {
                leader: Some(leader),
                ..
            },
        )) = files.find()
        else {
            return !is_supervised;
        };
        // Not left to its supervisor, which waits for the ledger.
        keeper::rescue(files, leader);
        !is_supervised && !heir(files, &run, supervised).is_some_and(|heir| bequeath(files, heir))
    });
    strays
}

/// The plugin that has the run's endpoint, command or name, and no run of its own.
fn heir<'a>(files: &Files, run: &Run, supervised: &'a [(Files, Launch)]) -> Option<&'a Files> {
    let (endpoint, command) = (run.endpoint(), run.launch.as_ref().map(|it| it.command));
    let likeness = |(heir, launch): &(Files, Launch)| {
        [
            endpoint.as_ref() == Some(&launch.endpoint),
            command == Some(launch.command),
            files.plugin() == heir.plugin(),
        ]
    };
    (supervised.iter())
        .filter(|it| likeness(it).contains(&true))
        .filter(|(heir, _)| matches!(heir.find(), Ok(None)))
        .max_by_key(|it| likeness(it))
        .map(|(heir, _)| heir)
}

fn bequeath(files: &Files, heir: &Files) -> bool {
    let (from, to) = (files.plugin(), heir.plugin());
    tracing::info!(from, to, "a running plugin goes on under its present name");
    files.move_to(heir).is_ok()
}

async fn end_all(strays: Vec<Files>) {
    let end = |files: Files| async move {
        let plugin = files.plugin();
        if let Err(why) = blocking("ending the plugin", LIMIT, move || end(&files)).await {
            tracing::warn!(plugin, %why, "cannot end a plugin that we used to supervise");
        }
    };
    strays
        .into_iter()
        .map(end)
        .collect::<JoinSet<()>>()
        .join_all()
        .await;
}

fn end(files: &Files) -> Result<(), String> {
    let plugin = files.plugin();
    match files.find()?.filter(|run| serves(run.group)) {
        Some(_) if files.is_aside() => Ok(()),
        Some(run) => {
            tracing::warn!(
                plugin,
                pid = run.group,
                "a plugin that we no longer supervise serves mounts, and is left running until they are gone"
            );
            files.move_to(&files.aside(run.group))
        }
        None => {
            files.retire()?;
            let _ = fs::remove_file(files.spool());
            tracing::info!(
                plugin,
                "cleared up after a plugin that we no longer supervise"
            );
            Ok(())
        }
    }
}
