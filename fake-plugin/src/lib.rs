//! Drives `fake-csi-plugin`, a conforming CSI plugin with scripted faults, from
//! a test. The plugin runs as its own process; [`Control`] finds it by its state
//! directory.
//!
//! These Rust items carry no compatibility promise. The program's flags and its
//! script format do.
//!
//! ```no_run
//! use fake_plugin::{Control, Fault, Rpc, Step};
//!
//! let plugin = Control::new("/tmp/fake");
//! plugin.wait_ready()?;
//! plugin.inject(Fault::on(Rpc::CreateVolume).times(1).after(Step::hold("made")))?;
//! // Ask the host under test for a volume here.
//! plugin.wait_held("made", 1)?;
//! // The volume exists and the host does not know: kill the host here.
//! plugin.release("made")?;
//! assert_eq!(plugin.state()?.volumes.len(), 1);
//! # Ok::<(), fake_plugin::Error>(())
//! ```

mod backend;
mod call_log;
mod cli;
mod control;
mod csi;
mod error;
mod json_lines;
mod node;
mod pipeline;
mod plugin;
mod rpc;
mod script;
mod server;
mod state;

pub use tonic::Code;

#[doc(hidden)]
pub use self::cli::main;
pub use self::{
    call_log::{Call, CallLog, Outcome, digest},
    control::Control,
    error::Error,
    rpc::{Capability, Rpc},
    script::{ActiveFault, Fault, HANG, Quirk, Settings, Step},
    state::{
        Access, Attachment, Deleted, Deleter, Layout, Publication, Snapshot, Source, Staging,
        State, Volume,
    },
};
