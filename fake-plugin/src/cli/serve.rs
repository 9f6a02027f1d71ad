//! Starting and stopping the plugin.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
};

use super::{imitate::Driver, parse_size};
use crate::{
    Capability, Error, Quirk, Settings,
    backend::Mounter,
    call_log::Event,
    control::{self, SocketPath},
    node::{DEFAULT_NODE_ID, Node, Services, parse_endpoint, parse_pair},
    plugin::{Plugin, StateDir},
    rpc::parse_name,
    script::ScriptFile,
    server,
};

/// Long enough for a killed predecessor or a control command to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The socket to serve: unix:///path, unix:/path or a bare path
    #[arg(long, env = "CSI_ENDPOINT")]
    endpoint: Option<String>,
    /// Store nothing and log no calls; --state-dir then holds only the control socket
    #[arg(long)]
    in_memory: bool,
    /// A TOML file of faults and settings
    #[arg(long, visible_alias = "faults", value_name = "FILE")]
    script: Option<PathBuf>,
    /// The id that NodeGetInfo gives
    #[arg(long, default_value = DEFAULT_NODE_ID, value_name = "ID")]
    node_id: String,
    /// A segment of the node's topology (repeatable)
    #[arg(long, value_parser = parse_pair, value_name = "KEY=VALUE")]
    topology: Vec<(String, String)>,
    /// What the endpoint serves beside Identity
    #[arg(long, value_enum, default_value_t)]
    services: Services,
    /// Another socket over the same volumes (repeatable):
    /// ENDPOINT,node=ID,services=node,topology.KEY=VALUE
    #[arg(long, value_name = "SPEC")]
    extra_endpoint: Vec<Node>,
    /// Publish as symbolic links even with the right to mount
    #[arg(long)]
    symlinks: bool,
    /// Take the name, the quirks and the missing look-ups of a real driver
    #[arg(long, value_enum, value_name = "DRIVER")]
    imitate: Option<Driver>,
    /// The name that GetPluginInfo gives [default: fake.csi.diskward]
    #[arg(long, value_name = "NAME", overrides_with = "driver_name")]
    driver_name: Option<String>,
    /// The most that all volumes together may take [default: 1EiB]
    #[arg(long, value_parser = parse_size, value_name = "SIZE")]
    pool_size: Option<i64>,
    /// A secret that calls must carry (repeatable)
    #[arg(long, value_parser = parse_pair, value_name = "KEY=VALUE")]
    require_secret: Vec<(String, String)>,
    /// Capabilities to switch off, such as LIST_VOLUMES
    #[arg(long, value_delimiter = ',', value_name = "CAPABILITY")]
    #[arg(value_parser = parse_name::<Capability>)]
    disable: Vec<Capability>,
    /// Quirks for every call, such as no-token or page-size=100
    #[arg(long, value_parser = parse_quirk, value_delimiter = ',')]
    quirk: Vec<Quirk>,
    /// How many answers call a new snapshot not ready to use [default: 0]
    #[arg(long, value_name = "N")]
    snapshot_polls: Option<u32>,
}

fn parse_quirk(text: &str) -> serde_json::Result<Quirk> {
    use serde_json::{from_value, json};
    let Some((name, value)) = text.split_once('=') else {
        return from_value(json!(text));
    };
    let number = value.parse::<i64>().ok();
    let numeric = number.and_then(|number| from_value(json!({ name: number })).ok());
    numeric.map_or_else(|| from_value(json!({ name: value })), Ok)
}

impl Args {
    fn settings(&self, file: &ScriptFile) -> Result<Settings, Error> {
        let mut settings = Settings::default().patched(&file.settings)?;
        // The first quirk of a kind gives the value, so these come before the driver's.
        settings.quirks.extend(self.quirk.clone());
        if let Some(driver) = self.imitate {
            driver.apply(&mut settings);
        }
        settings.driver_name = self.driver_name.clone().unwrap_or(settings.driver_name);
        settings.pool_bytes = self.pool_size.unwrap_or(settings.pool_bytes);
        settings.snapshot_polls = self.snapshot_polls.unwrap_or(settings.snapshot_polls);
        settings.secrets.extend(self.require_secret.clone());
        settings.disabled.extend(&self.disable);
        Ok(settings)
    }

    fn nodes(&self) -> Result<Vec<Node>, Error> {
        let endpoint = self.endpoint.as_deref();
        let endpoint =
            endpoint.ok_or_else(|| Error::refused("give --endpoint, or set CSI_ENDPOINT"))?;
        let first = Node {
            socket: parse_endpoint(endpoint)
                .map_err(|e| Error::Refused(format!("{endpoint}: {e}")))?,
            id: self.node_id.clone(),
            services: self.services,
            topology: self.topology.iter().cloned().collect(),
        };
        Ok([first]
            .into_iter()
            .chain(self.extra_endpoint.clone())
            .collect())
    }

    fn mounter(&self) -> Mounter {
        match (self.in_memory, self.symlinks) {
            (true, _) => Mounter::Inert,
            (false, true) => Mounter::Symlink,
            (false, false) => Mounter::detect(),
        }
    }
}

fn lock_patiently(dir: &Path) -> Result<StateDir, Error> {
    fs::create_dir_all(dir).map_err(Error::at(dir))?;
    let start = Instant::now();
    loop {
        match StateDir::lock(dir) {
            Err(Error::InUse(_)) if start.elapsed() < LOCK_PATIENCE => {
                thread::sleep(Duration::from_millis(1));
            }
            result => return result,
        }
    }
}

pub(super) fn run(args: Args, dir: Option<PathBuf>) -> Result<(), Error> {
    let nodes = args.nodes()?;
    if dir.is_none() && !args.in_memory {
        return Err(Error::refused("give --state-dir, or --in-memory"));
    }
    let file = args.script.as_deref().map(ScriptFile::read).transpose()?;
    let file = file.unwrap_or_default();
    let dir = dir.as_deref().map(lock_patiently).transpose()?;

    let storage = dir.as_ref().filter(|_| !args.in_memory);
    let plugin = Plugin::open(storage, args.settings(&file)?, nodes, args.mounter())?;
    plugin.script().use_file(file.faults)?;
    plugin.data.sweep(&plugin.backend().data_paths())?;
    plugin.log(&Event::Started)?;

    let runtime = runtime::Builder::new_multi_thread().enable_all().build();
    let runtime = runtime.map_err(Error::refused)?;
    runtime.block_on(serve(Arc::new(plugin), dir.as_ref()))?;
    // Calls may be held for ever, and the state is safe at any moment. Exiting
    // here also keeps the lock until no thread can write.
    std::process::exit(0)
}

async fn serve(plugin: Arc<Plugin>, dir: Option<&StateDir>) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::refused)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::refused)?;
    let mut sockets = Vec::new();
    for node in &plugin.nodes {
        let listener = server::bind(&node.socket)?;
        sockets.push(node.socket.clone());
        tokio::spawn(server::serve(listener, Arc::clone(&plugin), node.clone()));
        // The reader of standard error may be gone, which is no reason to die.
        let (id, socket) = (&node.id, node.socket.display());
        let _ = writeln!(io::stderr(), "serving node {id} on {socket}");
    }
    // Last, so that its answering means that every endpoint listens.
    if let Some(dir) = dir {
        let listener = server::bind(&SocketPath::new(&dir.path)?.path)?;
        sockets.push(dir.path.join(control::SOCKET));
        tokio::spawn(control::serve(listener, Arc::clone(&plugin)));
    }
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    for socket in sockets {
        // The next start replaces a socket that is left.
        let _ = fs::remove_file(socket);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_quirk_takes_its_value_as_its_own_type(number: i64, id in "0?[0-9]{1,5}|(=|.){0,8}") {
            let parse = |text: String| parse_quirk(&text).ok();
            assert_eq!(parse(format!("capacity={number}")), Some(Quirk::Capacity(number)));
            assert_eq!(parse(format!("garble={id}")), None);
            assert_eq!(parse(format!("new-id={id}")), Some(Quirk::NewId(id)));
        }
    }
}
