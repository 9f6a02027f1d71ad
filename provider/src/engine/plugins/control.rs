//! Stopping and starting a supervised plugin's process, and reading its output.
//!
//! These are not operations: they change no record, concern only this member, and work while the
//! ledger is away.

use std::{io, sync::Arc, time::SystemTime};

use tokio::time::timeout;

use crate::{
    engine::{Engine, Notice, shutting_down},
    host,
    model::{AssetName, Error, EventKind, PluginName, Reason, Refusal, Result, Text},
    plugin::{LogLine, Plugin},
    rules::listed,
};

#[derive(Clone, Copy, PartialEq)]
pub enum PluginAction {
    Start,
    Stop,
    Restart,
}

impl Engine {
    /// Returns the plugin's disks whose mounts are broken, and wait for it.
    pub async fn control_plugin(
        self: &Arc<Self>,
        name: PluginName,
        action: PluginAction,
        requested_by: Text,
    ) -> Result<Vec<AssetName>> {
        let engine = self.clone();
        // A caller who hangs up must not leave a restart half done.
        let done = tokio::spawn(async move {
            let broken = engine.control(&name, action).await?;
            let (kind, verb) = match action {
                PluginAction::Start => (EventKind::PluginRestart, "started"),
                PluginAction::Stop => (EventKind::PluginDown, "stopped"),
                PluginAction::Restart => (EventKind::PluginRestart, "restarted"),
            };
            let text = format!("{requested_by} {verb} plugin {name}");
            engine.add_event(kind, &name, text, |it| it.requested_by = Some(requested_by));
            Ok(broken)
        });
        done.await.map_err(|_| shutting_down())?
    }

    async fn control(
        self: &Arc<Self>,
        name: &PluginName,
        action: PluginAction,
    ) -> Result<Vec<AssetName>> {
        let plugin = self.configured_plugin(name)?;
        let control = plugin.control().await.ok_or_else(|| unsupervised(name))?;
        let unchanged = |why: io::Error| -> Error {
            (Reason::WrongState.because(format!("plugin {name} is left as it was: {why}"))).into()
        };
        if action == PluginAction::Restart {
            control.prepare().await.map_err(unchanged)?;
        }
        let is_stop = action == PluginAction::Stop;
        control.keep_stopped(is_stop).await.map_err(unchanged)?;
        if action != PluginAction::Start {
            if control.serves_mounts().await {
                let _ = timeout(host::TIMEOUT, self.flush_mounts_of(name)).await;
            }
            // A restart goes on, and its new process then shows what is in the way.
            if let (Err(why), true) = (control.halt().await, is_stop) {
                return Err(Reason::WrongState
                    .because(format!("plugin {name}: {why}"))
                    .into());
            }
        }
        let broken = timeout(host::TIMEOUT, async {
            self.check_mounts_of(name).await;
            self.mount_notices().await.unwrap_or_default()
        });
        let broken = broken.await.unwrap_or_default().into_iter();
        if !is_stop {
            control.start();
        }
        let mut disks = Vec::from_iter(
            broken
                .filter(|it| it.plugin == *name && it.kind == Notice::BROKEN_MOUNT)
                .flat_map(|it| it.disk),
        );
        disks.sort();
        disks.dedup();
        Ok(disks)
    }

    pub fn plugin_log(&self, name: &PluginName, after: Option<SystemTime>) -> Result<Vec<LogLine>> {
        let plugin = self.configured_plugin(name)?;
        match plugin.config().command {
            Some(_) => Ok(plugin.log(after)),
            None => Err(unsupervised(name).into()),
        }
    }

    fn configured_plugin(&self, name: &PluginName) -> Result<Arc<Plugin>, Refusal> {
        let setup = self.setup();
        let hosted = setup.plugins.get(name).ok_or_else(|| {
            Reason::InvalidArgument.because(format!(
                "there is no plugin {name}; the configuration has: {}",
                listed(setup.plugins.keys())
            ))
        });
        Ok(hosted?.plugin.clone())
    }
}

fn unsupervised(name: &PluginName) -> Refusal {
    Reason::Unsupported.because(format!(
        "diskward does not run plugin {name}, which has no command or image; use whatever does"
    ))
}
