use std::{io, sync::Arc};

use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::block_in_place,
};

use super::{Command, meddle};
use crate::{Error, plugin::Plugin, server::accept};

pub(crate) async fn serve(listener: UnixListener, plugin: Arc<Plugin>) {
    loop {
        tokio::spawn(converse(accept(&listener).await, Arc::clone(&plugin)));
    }
}

async fn converse(mut stream: UnixStream, plugin: Arc<Plugin>) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new(&mut stream).read_line(&mut line).await?;
    let mut answer = block_in_place(|| answer(&plugin, &line))?;
    answer.push(b'\n');
    stream.write_all(&answer).await
}

/// Carries out one command. The answer is `{"Ok": value}` or `{"Err": text}`.
pub(super) fn answer(plugin: &Plugin, line: &str) -> serde_json::Result<Vec<u8>> {
    fn json(result: Result<impl Serialize, Error>) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&result.map_err(|error| error.to_string()))
    }
    let command = match serde_json::from_str(line) {
        Ok(command) => command,
        Err(error) => return json(Err::<(), _>(Error::refused(error))),
    };
    match command {
        Command::State => {
            let state = plugin.backend().state();
            json(Ok(state))
        }
        Command::Count => json(Ok(plugin.backend().volumes.live.len())),
        Command::Settings => json(Ok(plugin.script().settings())),
        Command::Faults => json(Ok(plugin.script().faults())),
        Command::Held => json(Ok(plugin.script().gates.held())),
        Command::Load(file) => json(plugin.script().load(file)),
        Command::ClearFaults => json(plugin.script().clear_faults()),
        Command::Reset => json(plugin.script().reset()),
        Command::Release(gate) => json(plugin.script().open_gate(&gate)),
        Command::ReleaseOne(gate) => {
            let released = plugin.script().gates.release_one(&gate).then_some(());
            json(released.ok_or_else(|| Error::Refused(format!("no call is held at {gate}"))))
        }
        Command::CreateVolume {
            name,
            bytes,
            access,
        } => json(meddle::create_volume(plugin, name, bytes, access)),
        Command::CreateSnapshot { name, volume_id } => {
            json(meddle::create_snapshot(plugin, name, &volume_id))
        }
        Command::Seed {
            prefix,
            count,
            bytes,
        } => json(meddle::seed(plugin, &prefix, count, bytes)),
        Command::Remove(id) => json(meddle::remove(plugin, id)),
        Command::Restore(id) => json(meddle::restore(plugin, &id)),
        Command::Resize { id, bytes } => json(meddle::resize(plugin, &id, bytes)),
        Command::Reboot { node, detach } => json(meddle::reboot(plugin, node.as_deref(), detach)),
        Command::LoseMounts { id, node } => json(meddle::lose_mounts(plugin, &id, node.as_deref())),
        Command::Detach { id, node } => json(meddle::detach(plugin, &id, node.as_deref())),
        Command::RenameNode { old, new } => json(meddle::rename_node(plugin, old, new)),
    }
}
