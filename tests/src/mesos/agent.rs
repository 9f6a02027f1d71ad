//! What a test does with the stand-in, as a framework or an operator.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Conduct, Model,
    model::text,
    server::{State, serve},
    totals::conversion,
};
use crate::harness::eventually_some;

/// Every method, and dropping it, fails the test if Mesos would have aborted.
pub struct Agent {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

fn uuid() -> Value {
    json!({ "value": BASE64_STANDARD.encode(Uuid::new_v4()) })
}

impl Agent {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let agent = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::default(),
        };
        agent.restart_with_new_id();
        let state = Arc::downgrade(&agent.state);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(state) = state.upgrade() else { break };
                thread::spawn(move || serve(&state, socket));
            }
        });
        agent
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    #[track_caller]
    fn state(&self) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        assert_eq!(state.abort, None, "after {:#?}", state.calls.last());
        state
    }

    pub fn behave(&self, change: impl FnOnce(&mut Conduct)) {
        let mut state = self.state();
        change(&mut state.conduct);
        state.notice_closed_streams();
    }

    /// Breaks every stream, and forgets all but the providers' ids.
    pub fn restart(&self) {
        let mut state = self.state();
        state.streams.clear();
        state.model = Model::default();
    }

    pub fn restart_with_new_id(&self) {
        let mut state = self.state();
        state.agent_id = Uuid::new_v4().to_string();
        state.admitted.clear();
        state.streams.clear();
        state.model = Model::default();
    }

    /// As when an operator marks a provider gone.
    pub fn remove(&self, provider: &str) {
        let mut state = self.state();
        state.admitted.remove(provider);
        state.streams.remove(provider);
        state.model.disconnect(provider);
    }

    /// The ids of the providers that it has admitted, subscribed or not.
    pub fn providers(&self) -> Vec<String> {
        self.state().admitted.keys().cloned().collect()
    }

    /// The payloads of all calls of one type.
    pub fn calls(&self, kind: &str) -> Vec<Value> {
        let state = self.state();
        let calls = state.calls.iter().filter(|call| call["type"] == kind);
        calls
            .map(|call| call[kind.to_lowercase()].clone())
            .collect()
    }

    /// What the master would offer.
    pub fn resources(&self) -> Vec<Value> {
        let state = self.state();
        let providers = state.model.providers.values();
        providers.flat_map(|it| it.totals.0.clone()).collect()
    }

    #[track_caller]
    pub fn wait_offer(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually_some("an offer", || self.resources().into_iter().find(&wanted))
    }

    /// Waits until no provider is subscribed.
    #[track_caller]
    pub fn wait_deserted(&self) {
        eventually_some("the streams to close", || {
            self.state().streams.is_empty().then_some(())
        });
    }

    /// The present resource version of a resource's provider.
    pub fn version(&self, resource: &Value) -> Value {
        let state = self.state();
        let provider = &state.model.providers[&text(&resource["provider_id"])];
        provider.versions.last().unwrap().clone()
    }

    /// Sends a framework's operation, and returns its UUID.
    pub fn apply(&self, kind: &str, payload: Value) -> String {
        self.apply_with(kind, payload, |_| {})
    }

    /// `alter` may change the event before it is sent.
    pub fn apply_with(
        &self,
        kind: &str,
        mut payload: Value,
        alter: impl FnOnce(&mut Value),
    ) -> String {
        allocate(&mut payload);
        let uuid = uuid();
        let info = json!({ "type": kind, "id": uuid, kind.to_lowercase(): payload });
        let resource = conversion(&info).unwrap().0.remove(0);
        let mut event = json!({
            "framework_id": { "value": "framework" },
            "operation_uuid": uuid,
            "resource_version_uuid": self.version(&resource),
            "info": info,
        });
        alter(&mut event);
        self.send(&text(&resource["provider_id"]), "APPLY_OPERATION", event);
        text(&uuid)
    }

    pub fn send(&self, provider: &str, kind: &str, payload: Value) {
        self.state().send(provider, kind, payload);
    }

    /// As when a snapshot that lacks an operation has crossed it on the wire.
    pub fn forget(&self, uuid: &str) {
        for provider in self.state().model.providers.values_mut() {
            provider.operations.remove(uuid);
        }
    }

    pub fn acknowledge(&self, provider: &str, uuid: &str) {
        self.state().acknowledge(provider, uuid);
    }

    /// Every status of an operation that has reached its framework.
    pub fn statuses(&self, uuid: &str) -> Vec<Value> {
        self.state().statuses.get(uuid).cloned().unwrap_or_default()
    }

    /// Waits for an operation's status, which must be `OPERATION_{state}`.
    #[track_caller]
    pub fn wait_status(&self, uuid: &str, state: &str) -> Value {
        let status = eventually_some("a status", || self.statuses(uuid).pop());
        assert_eq!(status["state"], format!("OPERATION_{state}"), "{status:#}");
        status
    }

    /// Applies an operation that must finish, and returns the first resource of its result.
    #[track_caller]
    pub fn run(&self, kind: &str, payload: Value) -> Value {
        self.wait_status(&self.apply(kind, payload), "FINISHED")["converted_resources"][0].clone()
    }

    /// Asks for a resource as before a launch, and returns the request's UUID.
    pub fn begin_publish(&self, resource: &Value) -> Value {
        let uuid = uuid();
        let payload = json!({ "uuid": uuid, "resources": [resource] });
        self.send(
            &text(&resource["provider_id"]),
            "PUBLISH_RESOURCES",
            payload,
        );
        uuid
    }

    /// Whether a launch could go ahead.
    #[track_caller]
    pub fn wait_published(&self, uuid: &Value) -> bool {
        let answer = eventually_some("an answer to a publish", || {
            let mut answers = self.calls("UPDATE_PUBLISH_RESOURCES_STATUS").into_iter();
            answers.find(|answer| answer["uuid"] == *uuid)
        });
        answer["status"] == "OK"
    }

    #[track_caller]
    pub fn publish(&self, resource: &Value) -> bool {
        self.wait_published(&self.begin_publish(resource))
    }
}

/// The master marks every resource of a framework's operation with its role.
fn allocate(value: &mut Value) {
    match value {
        Value::Object(resource) if resource.contains_key("scalar") => {
            resource.insert("allocation_info".into(), json!({ "role": "db" }));
        }
        Value::Object(object) => object.values_mut().for_each(allocate),
        Value::Array(array) => array.iter_mut().for_each(allocate),
        _ => {}
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.restart();
        }
        // The listener ends at its next connection, once nothing holds the state.
        self.state = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}
