//! A session: the connections to one accepted run of a plugin. It is never repaired, only replaced.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::Instant;

use csi_proto::volume_capability::AccessType;

use super::{
    Plugin, QUERY_TIMEOUT,
    connection::{Connection, Rpc},
};
use crate::{
    config::secrets::Secrets,
    host::blocking_for,
    model::{
        Access, AssetKind, BackendId, Capability, Code, Facts, Failure, Map, SecretFiles, Stage,
        Text,
    },
};

pub(super) struct Session {
    pub controller: Connection,
    /// Only if the Node service has a socket of its own.
    pub node: Option<Connection>,
    pub facts: Arc<Facts>,
    pub extras: Extras,
    /// Whether it refuses to confirm a decoy, once we have asked: for volumes, and for snapshots.
    pub tells_apart: [OnceLock<bool>; 2],
}

/// Capabilities of the node that no rule needs, and that are therefore not stored.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    /// It has CSI 1.13's call for a volume's health, which replaces the condition in other replies.
    pub reports_health: bool,
    pub takes_mount_group: bool,
}

impl Session {
    pub fn tells_apart(&self, kind: AssetKind) -> &OnceLock<bool> {
        let [volumes, snapshots] = &self.tells_apart;
        match kind {
            AssetKind::Disk => volumes,
            AssetKind::Snapshot | AssetKind::Group => snapshots,
        }
    }

    pub fn is_unreliable(&self, kind: AssetKind) -> bool {
        self.facts.quirks().look_ups_mean_nothing || self.tells_apart(kind).get() == Some(&false)
    }

    /// The failure, as NOT_FOUND if that is what this driver means by it.
    pub fn normalize(&self, failure: Failure) -> Failure {
        match failure {
            Failure::Plugin(code, why)
                if self.facts.quirks().means_not_found(code, why.as_str()) =>
            {
                Failure::Plugin(Code::NotFound, why)
            }
            other => other,
        }
    }

    /// The context, with whatever it lacks of the directory that the id names. Such a driver
    /// would otherwise mount the whole share.
    pub fn context(&self, id: &BackendId, known: &Map) -> Map {
        let layout = self.facts.quirks().layout;
        let layout = layout.filter(|layout| layout.subdirectory(id).is_some());
        let mut context = layout.map_or_else(Map::new, |layout| layout.context(id));
        context.retain(|key, _| !known.keys().any(|it| it.eq_ignore_ascii_case(key)));
        context.extend(known.clone());
        context
    }

    pub fn node(&self) -> &Connection {
        self.node.as_ref().unwrap_or(&self.controller)
    }

    pub async fn closed(&self) {
        tokio::select! {
            () = self.controller.closed() => {}
            () = self.node().closed() => {}
        }
    }
}

impl Plugin {
    /// The processes behind its sockets, while it is up.
    pub fn pids(&self) -> Vec<u32> {
        let peers = |it: Arc<Session>| [it.controller.peer, it.node().peer];
        Vec::from_iter(self.session().into_iter().flat_map(peers).flatten())
    }

    pub(super) fn session(&self) -> Result<Arc<Session>, Failure> {
        let session = self.session.borrow().clone();
        session.ok_or_else(|| {
            let why = self.health.borrow().facts.clone().err().map(|it| it.why);
            Failure::NotSent(why.unwrap_or_else(|| Text::new("the connection has closed")))
        })
    }

    /// Fails while the plugin is down.
    pub(super) fn caller<'a>(&'a self, files: &'a SecretFiles) -> Result<Caller<'a>, Failure> {
        Ok(Caller {
            plugin: self,
            session: self.session()?,
            files,
        })
    }

    pub(super) async fn send_within<R: Rpc>(
        &self,
        limit: Duration,
        to: &Connection,
        request: R,
    ) -> Result<R::Reply, Failure> {
        let began = Instant::now();
        // Boxed, or every future that awaits this one would hold and move its state too.
        let result = Box::pin(to.send(request, limit, &self.redactor)).await;
        self.metrics.rpc(
            &self.name,
            R::METHOD,
            result.as_ref().err(),
            began.elapsed(),
        );
        result
    }

    /// Redacts from now on what any call with these files may carry. Says whether all could be read.
    pub(super) async fn learn_secrets(&self, files: &SecretFiles) -> bool {
        let mut are_read = self.secrets(files.general.as_deref()).await.is_ok();
        for file in BTreeSet::from_iter(files.stages.values()) {
            are_read &= self.secrets(Some(file)).await.is_ok();
        }
        are_read
    }

    /// Reads `file`, or else the plugin's own, and from now on redacts what is in it.
    async fn secrets(&self, file: Option<&Path>) -> Result<Map, Failure> {
        let file = file
            .map(Path::to_owned)
            .or_else(|| self.config.borrow().offer.secrets_file.clone());
        let Some(file) = file else {
            return Ok(Map::new());
        };
        let unread = |why| Failure::NotSent(Text::new(why));
        let secrets = (blocking_for(QUERY_TIMEOUT, move || Secrets::read(&file)).await)
            .map_err(|error| unread(format!("cannot read the secrets file: {error}")))?
            .map_err(|error| unread(format!("the secrets file {error}")))?;
        self.redactor.learn_secrets(secrets.expose());
        Ok(secrets.expose().clone())
    }
}

/// For a call that is about no record.
pub(super) static OWN_SECRETS: SecretFiles = SecretFiles {
    general: None,
    stages: BTreeMap::new(),
};

/// Makes the calls of one task, all in one session and with the same secrets.
pub(super) struct Caller<'a> {
    pub plugin: &'a Plugin,
    pub session: Arc<Session>,
    /// Where it has none, the plugin's own is read.
    pub files: &'a SecretFiles,
}

impl Caller<'_> {
    pub fn has(&self, capability: Capability) -> bool {
        self.session.facts.has(capability)
    }

    /// Makes one call, with the timeout configured for its method.
    pub async fn send<R: Rpc>(&self, request: R) -> Result<R::Reply, Failure> {
        self.send_capped(Duration::MAX, request).await
    }

    /// As [`Self::send`], but waits no longer than `cap`.
    pub async fn send_capped<R: Rpc>(
        &self,
        cap: Duration,
        request: R,
    ) -> Result<R::Reply, Failure> {
        let limit = self.plugin.config.borrow().timeout(R::METHOD).min(cap);
        let to = match R::SERVICE {
            "Node" => self.session.node(),
            _ => &self.session.controller,
        };
        self.plugin.send_within(limit, to, request).await
    }

    pub async fn secrets(&self, stage: Stage) -> Result<Map, Failure> {
        self.plugin.secrets(self.files.of(stage)).await
    }

    /// The capability to send, whose mount flags are redacted from now on.
    pub fn capability(&self, access: &Access) -> csi_proto::VolumeCapability {
        if let Some(flags) = access.flags() {
            self.plugin.redactor.learn_flags(flags);
        }
        super::convert::capability(access)
    }

    /// For a stage or a publish. Only a driver that advertises VOLUME_MOUNT_GROUP may be given a group.
    pub fn mount_capability(
        &self,
        access: &Access,
        group: Option<u32>,
    ) -> csi_proto::VolumeCapability {
        let mut capability = self.capability(access);
        if let Some(AccessType::Mount(mount)) = &mut capability.access_type
            && let Some(group) = group.filter(|_| self.session.extras.takes_mount_group)
        {
            mount.volume_mount_group = group.to_string();
        }
        capability
    }
}

/// Turns the plugin's UNIMPLEMENTED into `None`.
pub(super) fn if_implemented<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Err(Failure::Plugin(Code::Unimplemented, _)) => Ok(None),
        other => other.map(Some),
    }
}
