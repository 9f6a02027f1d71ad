//! The control commands.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use jiff::SignedDuration;
use serde::Serialize;

use super::parse_size;
use crate::{Access, Capability, Control, Error, Rpc, rpc::parse_name};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print what the storage system really holds
    State,
    /// Print the call log
    Calls {
        /// Only the calls of this method
        #[arg(long, value_parser = parse_name::<Rpc>)]
        rpc: Option<Rpc>,
    },
    /// Wait until the plugin serves
    WaitReady(Patience),
    /// Add one fault, given as lines of TOML: 'rpc="Probe"' 'before=["hang"]'
    Inject {
        #[arg(required = true)]
        lines: Vec<String>,
    },
    /// Add the faults and apply the settings of a script file
    Load { file: PathBuf },
    /// Print the faults in force, and how often each has fired
    Faults,
    /// Remove every fault; held calls stay held
    Clear,
    /// Remove every fault, release every call and undo changes to the settings
    Reset,
    /// Print the settings
    Settings,
    /// Change settings, given as lines of TOML: 'snapshot_polls=3'
    Set {
        #[arg(required = true)]
        lines: Vec<String>,
    },
    /// Switch a capability off
    Disable {
        #[arg(value_parser = parse_name::<Capability>)]
        capability: Capability,
    },
    /// Switch a capability back on
    Enable {
        #[arg(value_parser = parse_name::<Capability>)]
        capability: Capability,
    },
    /// Print how many calls wait at each gate
    Held,
    /// Wait until calls are held at a gate
    WaitHeld {
        gate: String,
        /// How many calls to wait for
        #[arg(long, default_value_t = 1)]
        count: usize,
        #[command(flatten)]
        patience: Patience,
    },
    /// Open a gate
    Release {
        gate: String,
        /// Let only the oldest call go, and leave the gate closed
        #[arg(long)]
        one: bool,
    },
    /// Create a volume behind the host's back
    CreateVolume {
        name: String,
        #[arg(long, default_value = "1GiB", value_parser = parse_size)]
        size: i64,
        #[arg(long)]
        block: bool,
    },
    /// Create a snapshot behind the host's back
    CreateSnapshot { name: String, volume_id: String },
    /// Create many volumes, whose ids are the prefix and a number from 0
    Seed {
        count: u64,
        #[arg(long, default_value = "seed-")]
        prefix: String,
        #[arg(long, default_value = "1GiB", value_parser = parse_size)]
        size: i64,
    },
    /// Make a volume or snapshot vanish, keeping its data
    Remove { id: String },
    /// Bring back a removed or deleted volume or snapshot
    Restore { id: String },
    /// Change the size of a volume or snapshot
    Resize {
        id: String,
        #[arg(value_parser = parse_size)]
        size: i64,
    },
    /// Drop mounts and loop devices, as a reboot does
    Reboot {
        /// Only this node's
        #[arg(long)]
        node: Option<String>,
        /// Drop attachments too
        #[arg(long)]
        detach: bool,
    },
    /// Unmount a volume behind the host's back, and keep its records
    LoseMounts {
        id: String,
        /// Only on this node
        #[arg(long)]
        node: Option<String>,
    },
    /// Detach a volume behind the host's back, and drop its mounts
    Detach {
        id: String,
        /// Only from this node
        #[arg(long)]
        node: Option<String>,
    },
    /// Give a node another id from the next start on
    RenameNode { old: String, new: String },
}

#[derive(clap::Args)]
pub(super) struct Patience {
    /// How long to wait
    #[arg(long, default_value = "30s")]
    timeout: SignedDuration,
}

impl Patience {
    fn apply(&self, control: Control) -> Result<Control, Error> {
        let timeout = Duration::try_from(self.timeout).map_err(Error::refused)?;
        Ok(control.with_timeout(timeout))
    }
}

fn print(value: impl Serialize) -> Result<(), Error> {
    let json = serde_json::to_string_pretty(&value).map_err(Error::refused)?;
    match writeln!(io::stdout(), "{json}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.map_err(Error::at("standard output")),
    }
}

pub(super) fn run(command: Command, dir: PathBuf) -> Result<(), Error> {
    let control = Control::new(dir);
    match command {
        Command::State => print(control.state()?),
        Command::Calls { rpc } => {
            let mut log = control.calls()?;
            log.calls
                .retain(|call| rpc.is_none_or(|rpc| rpc == call.rpc));
            print(log)
        }
        Command::WaitReady(patience) => patience.apply(control)?.wait_ready(),
        Command::Inject { lines } => control.load(&format!("[[fault]]\n{}", lines.join("\n"))),
        Command::Load { file } => {
            control.load(&fs::read_to_string(&file).map_err(Error::at(file))?)
        }
        Command::Faults => print(control.faults()?),
        Command::Clear => control.clear_faults(),
        Command::Reset => control.reset(),
        Command::Settings => print(control.settings()?),
        Command::Set { lines } => control.load(&format!("[settings]\n{}", lines.join("\n"))),
        Command::Disable { capability } => control.disable(capability),
        Command::Enable { capability } => control.enable(capability),
        Command::Held => print(control.held()?),
        Command::WaitHeld {
            gate,
            count,
            patience,
        } => patience.apply(control)?.wait_held(&gate, count),
        Command::Release { gate, one: false } => control.release(&gate),
        Command::Release { gate, one: true } => control.release_one(&gate),
        Command::CreateVolume { name, size, block } => {
            let access = if block { Access::Block } else { Access::Mount };
            print(control.create_volume(&name, size, access)?)
        }
        Command::CreateSnapshot { name, volume_id } => {
            print(control.create_snapshot(&name, &volume_id)?)
        }
        Command::Seed {
            count,
            prefix,
            size,
        } => control.seed(&prefix, count, size),
        Command::Remove { id } => control.remove(&id),
        Command::Restore { id } => control.restore(&id),
        Command::Resize { id, size } => control.resize(&id, size),
        Command::Reboot { node, detach } => control.reboot_node(node.as_deref(), detach),
        Command::LoseMounts { id, node } => control.lose_mounts(&id, node.as_deref()),
        Command::Detach { id, node } => control.detach(&id, node.as_deref()),
        Command::RenameNode { old, new } => control.rename_node(&old, &new),
    }
}
