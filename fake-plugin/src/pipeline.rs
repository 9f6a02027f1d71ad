//! The way of every call: log, arrival steps, lock, steps, effect, steps, reply.

use std::sync::Arc;

use jiff::Timestamp;
use prost::{bytes::Bytes, encoding};
use rustix::process::{Signal, getpid, kill_process};
use tokio::{sync::mpsc, task::block_in_place};
use tonic::{Code, Status};

use crate::{
    Call, Fault, Outcome, Quirk, Rpc, Step,
    backend::{Data, Mounter},
    call_log::{Event, digest},
    csi::{Context, Notes, Request, Subject},
    node::Node,
    plugin::{Claim, Plugin},
    script::{HANG, Quirks, quirk_value},
    state::Map,
};

/// A field number that CSI will never use.
const PADDING_FIELD: u32 = 99_999;

/// One client's connection to one endpoint.
pub(crate) struct Connection {
    pub plugin: Arc<Plugin>,
    pub node: Node,
    /// A message closes the connection, and then the channel.
    pub hang_up: mpsc::Sender<()>,
}

struct Arrival {
    connection: Arc<Connection>,
    request: Request,
    secrets: Option<Map>,
    subject: Subject,
}

pub(crate) async fn handle(
    connection: Arc<Connection>,
    rpc: Rpc,
    message: Bytes,
) -> Result<Vec<u8>, Status> {
    let plugin = Arc::clone(&connection.plugin);
    let mut request = Request::decode(rpc, message)?;
    let secrets = request.take_secrets();
    let mut subject = request.subject(&connection.node);
    let quiet = plugin.is_in_memory() && plugin.script().faults().is_empty();
    if !quiet {
        subject.complete(&plugin.backend());
    }
    let arrival = Arrival {
        connection,
        request,
        secrets,
        subject,
    };
    if quiet {
        // Nothing here can wait, so nothing can be cut short.
        return arrival.run(None, &mut Notes::default()).await;
    }

    let entry = plugin.log(&Event::Arrived(Box::new(arrival.to_call())))?;
    let mut caller = Caller { plugin, entry };
    // The server drops this future when the caller gives up; the work goes on.
    let work = tokio::spawn(arrival.run_logged(entry)).await;
    caller.entry = None;
    work.map_err(|error| Status::internal(error.to_string()))?
}

/// Logs that the caller left, if dropped while it still has an entry.
struct Caller {
    plugin: Arc<Plugin>,
    entry: Option<u64>,
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(entry) = self.entry {
            // There is nobody left to tell of a failure.
            let _ = self.plugin.log(&Event::Abandoned(entry));
        }
    }
}

impl Arrival {
    fn plugin(&self) -> &Plugin {
        &self.connection.plugin
    }

    fn to_call(&self) -> Call {
        let secrets = self.secrets.iter().flatten();
        Call {
            seq: 0,
            at: Timestamp::now(),
            rpc: self.subject.rpc,
            node: self.subject.node.clone(),
            name: self.subject.name.clone(),
            id: self.subject.id.clone(),
            parameters: self.subject.parameters.clone(),
            request: self.request.describe(),
            request_digest: digest(self.request.encode()),
            secrets: secrets.map(|(k, v)| (k.clone(), digest(v))).collect(),
            faulted: false,
            abandoned: false,
            overlap: 0,
            outcome: None,
        }
    }

    async fn run_logged(self, entry: Option<u64>) -> Result<Vec<u8>, Status> {
        let mut notes = Notes::default();
        let result = self.run(entry, &mut notes).await;
        if let Some(entry) = entry {
            let error = result.as_ref().err();
            let outcome = Outcome {
                code: error.map_or(Code::Ok, Status::code),
                message: error.map_or("", Status::message).into(),
                out_of_order: notes.out_of_order,
            };
            self.plugin().log(&Event::Ended(entry, outcome))?;
        }
        result
    }

    async fn run(&self, entry: Option<u64>, notes: &mut Notes) -> Result<Vec<u8>, Status> {
        let plugin = self.plugin();
        let mut claim = self.claim();
        let (fault, settings) = {
            let mut script = plugin.script();
            let settings = script.settings();
            // A call that takes no lock still holds its claim for a moment.
            let is_locked_out = claim.is_err() && !settings.quirks.contains(&Quirk::NoLock);
            (script.select(&self.subject, is_locked_out)?, settings)
        };
        if let (Some(entry), Some(_)) = (entry, &fault) {
            plugin.log(&Event::Faulted(entry))?;
        }
        let no_fault = Fault::default();
        let fault = fault.as_deref().unwrap_or(&no_fault);

        let mut own_quirks = fault.quirks.clone();
        let unlocked = Quirks([&own_quirks, &settings.quirks]).has(&Quirk::NoLock);
        if unlocked {
            claim = Ok(None);
            if self.subject.is_new_name(&plugin.backend()) {
                own_quirks.push(Quirk::Duplicate);
            }
        }
        let quirks = Quirks([&own_quirks, &settings.quirks]);
        if !fault.on_arrival.is_empty() {
            drop(claim);
            self.take_steps(&fault.on_arrival, fault).await?;
            claim = if unlocked { Ok(None) } else { self.claim() };
        }
        let _claim = claim?;
        let _node_claim = (quirks.has(&Quirk::LockNode) && self.subject.rpc.mutates())
            .then(|| self.claim_key(format!("node {}", self.subject.node)))
            .transpose()?;

        self.take_steps(&fault.before, fault).await?;
        let result = if plugin.is_in_memory() {
            self.effect(quirks, notes)
        } else {
            block_in_place(|| self.effect(quirks, notes))
        };
        if let (Some(entry), Some(id)) = (entry, notes.made.take()) {
            plugin.log(&Event::Made(entry, id))?;
        }
        self.take_steps(&fault.after, fault).await?;
        result.map(|reply| distort(reply, quirks))
    }

    fn claim(&self) -> Result<Option<Claim<'_>>, Status> {
        let locks = self.subject.rpc.mutates();
        (locks.then(|| self.claim_key(self.subject.key.clone()))).transpose()
    }

    fn claim_key(&self, key: String) -> Result<Claim<'_>, Status> {
        (self.plugin().claim(key.clone()))
            .ok_or_else(|| Status::aborted(format!("an operation on {key} is already in progress")))
    }

    fn effect(&self, quirks: Quirks<'_>, notes: &mut Notes) -> Result<Vec<u8>, Status> {
        let plugin = self.plugin();
        // Read afresh: the call may have been held while the settings changed.
        let settings = plugin.script().settings();
        let no_data = Data::default();
        let (data, mounter) = if quirks.has(&Quirk::SkipWork) {
            (&no_data, Mounter::Inert)
        } else {
            (&plugin.data, plugin.mounter.with(quirks))
        };
        let mut context = Context {
            backend: &mut plugin.backend(),
            node: &self.connection.node,
            nodes: &plugin.nodes,
            settings: &settings,
            secrets: self.secrets.as_ref(),
            data,
            mounter,
            quirks,
            notes,
        };
        context.admit(self.subject.rpc)?;
        self.request.execute(&mut context)
    }

    async fn take_steps(&self, steps: &[Step], fault: &Fault) -> Result<(), Status> {
        for step in steps {
            match step {
                Step::Delay(duration) => tokio::time::sleep(*duration).await,
                Step::Fail(code) => {
                    let message = fault.message.as_deref().unwrap_or("scripted failure");
                    return Err(Status::new(*code, message));
                }
                Step::Hold(gate) => self.wait_at(gate).await,
                Step::Hang => self.wait_at(HANG).await,
                Step::Crash => kill_process(getpid(), Signal::KILL)
                    .map_err(|error| Status::internal(format!("cannot crash: {error}")))?,
                Step::Disconnect => {
                    let _ = self.connection.hang_up.try_send(());
                    // Or the reply could still slip out.
                    self.connection.hang_up.closed().await;
                }
            }
        }
        Ok(())
    }

    async fn wait_at(&self, gate: &str) {
        let waiting = self.plugin().script().arrive_at(gate);
        if let Some(released) = waiting {
            // Dropping the sender is the release.
            let _ = released.await;
        }
    }
}

fn distort(mut reply: Vec<u8>, quirks: Quirks<'_>) -> Vec<u8> {
    if let Some(bytes) = quirk_value!(quirks, Pad) {
        encoding::bytes::encode(PADDING_FIELD, &vec![0_u8; bytes as usize], &mut reply);
    }
    if quirks.has(&Quirk::Garble) {
        // Field number zero is never valid.
        reply.insert(0, 0);
    }
    reply
}
