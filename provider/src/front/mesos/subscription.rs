//! One subscription, without its I/O: what each event means, and what to send next.
//!
//! The caller must make the state durable between [`Subscription::poll`] and sending its calls,
//! and must send them one at a time, in order.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::Value;

use super::{
    id::{Id, MesosUuid},
    resource::Resource,
    state::{Identity, Operation, ProviderState, Resync},
    wire::{Acknowledge, Apply, Call, Info, Listed, OperationState, Status},
};
use crate::support::backoff::{Doubling, doubling};

const FIRST_RESEND: Duration = Duration::from_secs(2);
const LONGEST_RESEND: Duration = Duration::from_mins(1);

pub struct Subscription {
    identity: Identity,
    /// Absent while a snapshot is due, which makes every operation stale.
    version: Option<MesosUuid>,
    /// The statuses that were sent and not acknowledged.
    sent: BTreeMap<MesosUuid, Resend>,
    /// Answers that are given once.
    replies: Vec<Call>,
}

struct Resend {
    due: Instant,
    pauses: Doubling,
}

impl Subscription {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            version: None,
            sent: BTreeMap::new(),
            replies: Vec::new(),
        }
    }

    pub fn note(&mut self, resync: Resync) {
        if resync == Resync::Needed {
            self.version = None;
        }
    }

    pub fn apply(&mut self, state: &mut ProviderState, apply: Apply) {
        let uuid = apply.operation_uuid;
        if state.operations.contains_key(&uuid) {
            return;
        }
        let info = match self.listable(&apply.info) {
            Ok(info) => info,
            // It cannot be listed without aborting the agent, so it cannot be acknowledged.
            Err(why) => {
                let status = Status {
                    operation_id: Id::deserialize(&apply.info["id"]).ok(),
                    message: Some(why),
                    ..self.status(OperationState::Failed)
                };
                self.reply(uuid, apply.framework_id, status);
                return self.note(Resync::Needed);
            }
        };
        let operation = Operation {
            framework: apply.framework_id,
            info,
            final_status: None,
            inherited: false,
        };
        let is_current = self.version.map(Id::from) == Some(apply.resource_version_uuid);
        self.note(match is_current {
            true => state.accept(uuid, operation),
            false => state.drop_stale(uuid, operation),
        });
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

    pub fn acknowledge(&mut self, state: &mut ProviderState, acknowledge: &Acknowledge) {
        let uuid = acknowledge.operation_uuid;
        let ended = (state.operations.get(&uuid)).is_some_and(|it| !it.is_pending());
        if ended && acknowledge.status_uuid == status_uuid(uuid) {
            state.operations.remove(&uuid);
            self.sent.remove(&uuid);
        }
    }

    pub fn reconcile(&mut self, state: &ProviderState, uuids: &[Value]) {
        for uuid in uuids.iter().flat_map(MesosUuid::deserialize) {
            if !state.operations.contains_key(&uuid) {
                self.reply(uuid, None, self.status(OperationState::Dropped));
            }
        }
    }

    pub fn published(&mut self, uuid: MesosUuid, ok: bool) {
        let status = if ok { "OK" } else { "FAILED" };
        (self.replies).push(Call::UpdatePublishResourcesStatus { uuid, status });
    }

    /// Everything that is due. `version` is used if a snapshot is.
    pub fn poll(
        &mut self,
        state: &mut ProviderState,
        now: Instant,
        version: MesosUuid,
    ) -> Vec<Call> {
        let mut calls = Vec::new();
        if self.version.is_none() {
            // The master would count the volume of a pending DESTROY as in use, for ever.
            state.finish_destroys(|_, _| true);
            self.version = Some(version);
            calls.push(self.snapshot(state, version));
        }
        for (uuid, operation) in state.operations.iter().filter(|(_, it)| !it.is_pending()) {
            let resend = self.sent.entry(*uuid).or_insert_with(|| Resend {
                due: now,
                pauses: doubling(FIRST_RESEND, LONGEST_RESEND),
            });
            if resend.due > now {
                continue;
            }
            resend.due = now + resend.pauses.pause();
            calls.push(Call::UpdateOperationStatus {
                framework_id: operation.framework.clone(),
                operation_uuid: *uuid,
                status: self.status_of(*uuid, operation),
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

    fn snapshot(&self, state: &ProviderState, version: MesosUuid) -> Call {
        let listed = |(uuid, operation): (&MesosUuid, &Operation)| {
            let status = self.status_of(*uuid, operation);
            Listed {
                uuid: *uuid,
                framework_id: operation.framework.clone(),
                agent_id: self.identity.agent.clone(),
                info: operation.info.clone(),
                statuses: Vec::from_iter((!operation.is_pending()).then(|| status.clone())),
                latest_status: status,
            }
        };
        let known = state.operations.iter().filter(|(_, it)| !it.inherited);
        Call::UpdateState {
            resource_version_uuid: version,
            resources: state.totals(&self.identity.provider),
            operations: known.map(listed).collect(),
        }
    }

    fn status_of(&self, uuid: MesosUuid, operation: &Operation) -> Status {
        let pending = Status {
            operation_id: operation.info.id.clone(),
            ..self.status(OperationState::Pending)
        };
        match operation.final_status.clone() {
            None => pending,
            Some(final_status) => Status {
                state: final_status.state,
                uuid: Some(status_uuid(uuid)),
                message: final_status.message,
                converted_resources: final_status.converted,
                ..pending
            },
        }
    }

    fn status(&self, state: OperationState) -> Status {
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

    fn reply(&mut self, operation_uuid: MesosUuid, framework_id: Option<Id>, status: Status) {
        self.replies.push(Call::UpdateOperationStatus {
            framework_id,
            operation_uuid,
            status,
        });
    }
}

/// An operation has one status that is acknowledged.
fn status_uuid(operation: MesosUuid) -> MesosUuid {
    operation.derive("status")
}
