//! What the agent and the master know of their providers, and what makes them abort.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::totals::{Totals, conversion, list, mib};

/// Each has been seen to kill a real agent or master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Abort {
    InvalidOperationUuid,
    LatestStatusWithoutProvider,
    LegacyField,
    UnlistableOperation,
    SourceMissing,
    UnusableVolume,
    OperationWithoutAgent,
    OperationWithoutFramework,
    InventedOperation,
    AllocationMissing,
    SizeChanged,
    SubscribedTwice,
    EventAfterDisconnect,
}

#[derive(Default)]
pub struct Model {
    /// The subscribed providers, by id.
    pub(super) providers: BTreeMap<String, Provider>,
}

#[derive(Default)]
pub(super) struct Provider {
    pub totals: Totals,
    /// One for each snapshot.
    pub versions: Vec<Value>,
    /// What the agent knows, by UUID.
    pub operations: BTreeMap<String, Operation>,
    /// The UUIDs that the master knows.
    sent: BTreeSet<String>,
    publishes: BTreeMap<String, Value>,
    /// The end of an older stream has erased it.
    erased: bool,
}

pub(super) struct Operation {
    info: Value,
    pending: bool,
}

pub(super) fn text(id: &Value) -> String {
    id["value"].as_str().unwrap_or_default().to_owned()
}

fn require(condition: bool, abort: Abort) -> Result<(), Abort> {
    condition.then_some(()).ok_or(abort)
}

pub(super) fn is_uuid(uuid: &Value) -> bool {
    let bytes = BASE64_STANDARD.decode(text(uuid)).unwrap_or_default();
    bytes.len() == 16 && (1..=5).contains(&(bytes[6] >> 4))
}

fn is_pending(status: &Value) -> bool {
    status["state"] == "OPERATION_PENDING"
}

fn is_allocated(resource: &Value) -> bool {
    resource["allocation_info"]["role"].is_string()
}

/// Searches a whole message for a resource with `role` or `reservation`.
fn has_legacy_field(value: &Value) -> bool {
    match value {
        Value::Object(it) if it.contains_key("scalar") => {
            it.contains_key("role") || it.contains_key("reservation")
        }
        Value::Object(it) => it.values().any(has_legacy_field),
        _ => list(value).iter().any(has_legacy_field),
    }
}

impl Model {
    pub fn disconnect(&mut self, provider: &str) {
        self.providers.remove(provider);
    }

    /// An event that the agent sends, or tries to.
    pub fn event(&mut self, provider: &str, event: &Value) -> Result<(), Abort> {
        let kind = event["type"].as_str().unwrap();
        if kind == "SUBSCRIBED" {
            let fresh = Provider {
                erased: self.providers.contains_key(provider),
                ..Provider::default()
            };
            self.providers.insert(provider.to_owned(), fresh);
            return Ok(());
        }
        let provider = (self.providers.get_mut(provider)).ok_or(Abort::EventAfterDisconnect)?;
        let payload = &event[kind.to_lowercase()];
        let uuid = text(&payload["operation_uuid"]);
        match kind {
            "APPLY_OPERATION" => {
                let info = payload["info"].clone();
                if let Some((from, Some(to))) = conversion(&info) {
                    provider.totals.convert(&from, &to);
                }
                provider.sent.insert(uuid.clone());
                let pending = true;
                provider
                    .operations
                    .insert(uuid, Operation { info, pending });
            }
            "ACKNOWLEDGE_OPERATION_STATUS" => {
                provider
                    .operations
                    .retain(|key, it| *key != uuid || it.pending);
            }
            "PUBLISH_RESOURCES" => {
                let resources = payload["resources"].clone();
                provider.publishes.insert(text(&payload["uuid"]), resources);
            }
            _ => {}
        }
        Ok(())
    }

    /// A call from a subscribed provider.
    pub fn call(&mut self, call: &Value) -> Result<(), Abort> {
        require(!has_legacy_field(call), Abort::LegacyField)?;
        let id = text(&call["resource_provider_id"]);
        let provider = self.providers.get_mut(&id).unwrap();
        let kind = call["type"].as_str().unwrap();
        let payload = &call[kind.to_lowercase()];
        match kind {
            "UPDATE_STATE" => provider.update_state(&id, payload),
            "UPDATE_OPERATION_STATUS" => provider.update_status(&id, payload),
            _ => provider.published(payload),
        }
    }
}

impl Provider {
    fn update_state(&mut self, id: &str, state: &Value) -> Result<(), Abort> {
        require(!self.erased, Abort::SubscribedTwice)?;
        let mut known = std::mem::take(&mut self.operations);
        for listed in list(&state["operations"]) {
            let (uuid, info) = (text(&listed["uuid"]), listed["info"].clone());
            let (from, to) = conversion(&info).ok_or(Abort::UnlistableOperation)?;
            let ours = from.iter().all(|it| text(&it["provider_id"]) == id);
            require(ours && !from.is_empty(), Abort::UnlistableOperation)?;
            require(listed["agent_id"].is_object(), Abort::OperationWithoutAgent)?;
            let pending = is_pending(&listed["latest_status"]);
            if pending {
                let has_framework = listed["framework_id"].is_object();
                require(
                    has_framework || to.is_some(),
                    Abort::OperationWithoutFramework,
                )?;
                require(from.iter().all(is_allocated), Abort::AllocationMissing)?;
                let is_new = self.sent.insert(uuid.clone());
                require(
                    !is_new || self.versions.is_empty(),
                    Abort::InventedOperation,
                )?;
            }
            let pending = pending && known.remove(&uuid).is_none_or(|it| it.pending);
            self.operations.insert(uuid, Operation { info, pending });
        }
        self.totals = Totals::default();
        (list(&state["resources"]).iter()).for_each(|resource| self.totals.add(resource));
        self.versions.push(state["resource_version_uuid"].clone());
        Ok(())
    }

    fn update_status(&mut self, id: &str, update: &Value) -> Result<(), Abort> {
        require(
            is_uuid(&update["operation_uuid"]),
            Abort::InvalidOperationUuid,
        )?;
        let is_ours = |status: &Value| text(&status["resource_provider_id"]) == id;
        let latest = update.get("latest_status");
        require(
            latest.is_none_or(is_ours),
            Abort::LatestStatusWithoutProvider,
        )?;
        let (status, uuid) = (&update["status"], text(&update["operation_uuid"]));
        let Some(operation) = self.operations.get_mut(&uuid).filter(|it| it.pending) else {
            return Ok(());
        };
        operation.pending = is_pending(status);
        if let Some((from, None)) = conversion(&operation.info)
            && status["state"] == "OPERATION_FINISHED"
        {
            let to = list(&status["converted_resources"]);
            require(self.totals.convert(&from, to), Abort::SourceMissing)?;
            require(to.iter().all(is_allocated), Abort::AllocationMissing)?;
            // Growing does not abort the real master, but it does corrupt its sums.
            let size: f64 = to.iter().map(mib).sum();
            require(size == 0.0 || size == mib(&from[0]), Abort::SizeChanged)?;
        }
        Ok(())
    }

    fn published(&mut self, answer: &Value) -> Result<(), Abort> {
        let resources = self.publishes.remove(&text(&answer["uuid"]));
        let usable = |resource: &Value| {
            let disk = &resource["disk"];
            disk["persistence"].is_null()
                || disk["source"]["type"] == "MOUNT" && disk["source"]["mount"]["root"].is_string()
        };
        let all_usable = list(&resources.unwrap_or_default()).iter().all(usable);
        require(
            all_usable || answer["status"] != "OK",
            Abort::UnusableVolume,
        )
    }
}
