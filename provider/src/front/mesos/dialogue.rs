//! One subscription, without its I/O: what each event means, and what to send next.
//!
//! The caller must make the books durable between [`Dialogue::poll`] and sending its calls,
//! and must send them one at a time, in order.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::Value;

use super::{
    books::{Agreement, Books, Entry, Identity},
    id::{Id, Token},
    resource::{Kind, Resource},
    wire::{Acknowledge, Apply, Call, Info, Listed, State, Status},
};
use crate::support::backoff::{Doubling, doubling};

const FIRST_RESEND: Duration = Duration::from_secs(2);
const LONGEST_RESEND: Duration = Duration::from_mins(1);

pub struct Dialogue {
    identity: Identity,
    /// Absent while a snapshot is due, which makes every operation stale.
    version: Option<Token>,
    /// The statuses that were sent and not acknowledged.
    sent: BTreeMap<Token, Resend>,
    /// Answers that are given once.
    replies: Vec<Call>,
}

struct Resend {
    due: Instant,
    pauses: Doubling,
}

impl Dialogue {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            version: None,
            sent: BTreeMap::new(),
            replies: Vec::new(),
        }
    }

    pub fn note(&mut self, agreement: Agreement) {
        if agreement == Agreement::Lost {
            self.version = None;
        }
    }

    pub fn apply(&mut self, books: &mut Books, apply: Apply) {
        let uuid = apply.operation_uuid;
        if books.operations.contains_key(&uuid) {
            return;
        }
        let info = match self.listable(&apply.info) {
            Ok(info) => info,
            // It cannot be listed without aborting the agent, so it cannot be acknowledged.
            Err(why) => {
                let status = Status {
                    operation_id: Id::deserialize(&apply.info["id"]).ok(),
                    message: Some(why),
                    ..self.status(State::Failed)
                };
                self.reply(uuid, apply.framework_id, status);
                return self.note(Agreement::Lost);
            }
        };
        let entry = Entry {
            framework: apply.framework_id,
            info,
            ending: None,
            inherited: false,
        };
        self.note(
            if self.version.map(Id::from) == Some(apply.resource_version_uuid) {
                books.accept(uuid, entry)
            } else {
                books.drop_stale(uuid, entry)
            },
        );
    }

    fn listable(&self, info: &Value) -> Result<Info, String> {
        let info = Info::deserialize(info)
            .map_err(|error| format!("the provider does not support this operation: {error}"))?;
        let resources = info.action.resources();
        let ours = |it: &Resource| it.provider_id.as_ref() == Some(&self.identity.provider);
        if resources.is_empty() || !resources.iter().all(ours) {
            return Err("the operation is not on this provider's resources".into());
        }
        Ok(info)
    }

    pub fn acknowledge(&mut self, books: &mut Books, acknowledge: &Acknowledge) {
        let uuid = acknowledge.operation_uuid;
        let ended = (books.operations.get(&uuid)).is_some_and(|entry| entry.ending.is_some());
        if ended && acknowledge.status_uuid == status_uuid(uuid) {
            books.operations.remove(&uuid);
            self.sent.remove(&uuid);
        }
    }

    pub fn reconcile(&mut self, books: &Books, uuids: &[Value]) {
        for uuid in uuids.iter().filter_map(|it| Token::deserialize(it).ok()) {
            if !books.operations.contains_key(&uuid) {
                self.reply(uuid, None, self.status(State::Dropped));
            }
        }
    }

    pub fn published(&mut self, uuid: Token, ok: bool) {
        let status = if ok { "OK" } else { "FAILED" };
        (self.replies).push(Call::UpdatePublishResourcesStatus { uuid, status });
    }

    /// Everything that is due. `version` is used if a snapshot is.
    pub fn poll(&mut self, books: &mut Books, now: Instant, version: Token) -> Vec<Call> {
        let mut calls = Vec::new();
        if self.version.is_none() {
            // The master would count the volume of a pending DESTROY as in use, for ever.
            books.finish_destroys(|_, _| true);
            self.version = Some(version);
            calls.push(self.snapshot(books, version));
        }
        for (uuid, entry) in books
            .operations
            .iter()
            .filter(|(_, it)| it.ending.is_some())
        {
            let resend = self.sent.entry(*uuid).or_insert_with(|| Resend {
                due: now,
                pauses: doubling(FIRST_RESEND, LONGEST_RESEND),
            });
            if resend.due > now {
                continue;
            }
            resend.due = now + resend.pauses.pause();
            calls.push(Call::UpdateOperationStatus {
                framework_id: entry.framework.clone(),
                operation_uuid: *uuid,
                status: self.status_of(*uuid, entry),
            });
        }
        calls.append(&mut self.replies);
        calls
    }

    /// Only what no acknowledgement follows, for when the stream is about to close.
    pub fn poll_replies(&mut self) -> Vec<Call> {
        std::mem::take(&mut self.replies)
    }

    /// When a status is next sent again. `None` means that no acknowledgement is owed.
    pub fn next_resend(&self) -> Option<Instant> {
        self.sent.values().map(|resend| resend.due).min()
    }

    fn snapshot(&self, books: &Books, version: Token) -> Call {
        let listed = |(uuid, entry): (&Token, &Entry)| {
            let status = self.status_of(*uuid, entry);
            Listed {
                uuid: *uuid,
                framework_id: entry.framework.clone(),
                agent_id: self.identity.agent.clone(),
                info: entry.info.clone(),
                statuses: entry.ending.iter().map(|_| status.clone()).collect(),
                latest_status: status,
            }
        };
        let known = books.operations.iter().filter(|(_, it)| !it.inherited);
        Call::UpdateState {
            resource_version_uuid: version,
            resources: books.totals(&self.identity.provider),
            operations: known.map(listed).collect(),
        }
    }

    fn status_of(&self, uuid: Token, entry: &Entry) -> Status {
        let pending = Status {
            operation_id: entry.info.id.clone(),
            ..self.status(State::Pending)
        };
        match entry.ending.clone() {
            None => pending,
            Some(ending) => Status {
                state: ending.state,
                uuid: Some(status_uuid(uuid)),
                message: ending.message,
                converted_resources: ending.converted,
                ..pending
            },
        }
    }

    fn status(&self, state: State) -> Status {
        Status {
            state,
            uuid: None,
            operation_id: None,
            agent_id: self.identity.agent.clone(),
            resource_provider_id: self.identity.provider.clone(),
            message: None,
            converted_resources: Vec::new(),
        }
    }

    fn reply(&mut self, operation_uuid: Token, framework_id: Option<Id>, status: Status) {
        self.replies.push(Call::UpdateOperationStatus {
            framework_id,
            operation_uuid,
            status,
        });
    }
}

/// An operation has one status that is acknowledged.
fn status_uuid(operation: Token) -> Token {
    operation.derive("status")
}

/// The volume ids of the resources that a task needs. A persistent volume that we refused
/// may be among them, and would abort the agent if it were let through.
pub fn to_publish(books: &Books, resources: &[Value]) -> Result<Vec<String>, String> {
    let volume_id = |resource: &Value| {
        let wanted = Resource::deserialize(resource)
            .map_err(|error| format!("a resource is not one of our disks: {error}"))?;
        let matches = |held: &Resource| {
            held.kind() != Kind::Raw
                && held.disk.source == wanted.disk.source
                && held.persistence_id() == wanted.persistence_id()
        };
        let known = |id: &&str| (books.disks.get(*id)).is_some_and(|it| matches(&it.resource));
        (wanted.id().filter(known).map(str::to_owned))
            .ok_or_else(|| format!("{wanted} is not a MOUNT or BLOCK disk that the provider has"))
    };
    let mut ids = resources
        .iter()
        .map(volume_id)
        .collect::<Result<Vec<_>, _>>()?;
    ids.sort();
    ids.dedup();
    Ok(ids)
}
