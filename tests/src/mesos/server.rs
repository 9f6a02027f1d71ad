//! The stand-in's HTTP endpoints.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpStream},
    sync::Mutex,
};

use serde_json::{Value, json};
use uuid::Uuid;

use super::model::{Abort, Model, is_uuid, text};

/// How the agent behaves. A test may change it at any time.
#[derive(Default)]
pub struct Conduct {
    /// Answers every request with this status.
    pub refusal: Option<u16>,
    /// The `Authorization` header that the operator API wants.
    pub authorization: Option<String>,
    /// Discards statuses, as it does while it has no master.
    pub cut_off: bool,
    /// Leaves acknowledging to the test.
    pub holds_acknowledgements: bool,
    /// Does not notice that a stream has closed.
    pub inattentive: bool,
}

#[derive(Default)]
pub struct State {
    pub conduct: Conduct,
    pub model: Model,
    pub abort: Option<Abort>,
    pub agent_id: String,
    /// The info of every provider that it has admitted, by id.
    pub admitted: BTreeMap<String, Value>,
    pub streams: BTreeMap<String, Stream>,
    /// Every call that was taken, with those that were discarded.
    pub calls: Vec<Value>,
    /// What frameworks have been told of each operation, by UUID.
    pub statuses: BTreeMap<String, Vec<Value>>,
}

pub struct Stream {
    id: String,
    socket: TcpStream,
    pub closed: bool,
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

type Headers = BTreeMap<String, String>;

pub fn serve(state: &Mutex<State>, mut socket: TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(socket.try_clone()?);
    let mut lines = reader.by_ref().lines().map_while(Result::ok);
    let request = lines.next().unwrap_or_default();
    let header = |line: String| {
        let (name, value) = line.split_once(": ")?;
        Some((name.to_lowercase(), value.to_owned()))
    };
    let headers: Headers = lines.map_while(header).collect();
    let length = headers.get("content-length").and_then(|it| it.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let call: Value = serde_json::from_slice(&body)?;

    let mut locked = state.lock().unwrap();
    let is_json = headers
        .get("content-type")
        .is_some_and(|it| it == "application/json");
    let (status, answer) = match (locked.conduct.refusal, &*request) {
        (Some(status), _) => (status, String::new()),
        _ if !is_json => (415, String::new()),
        (_, "POST /api/v1 HTTP/1.1") => locked.operator_call(&headers, &call),
        (_, "POST /api/v1/resource_provider HTTP/1.1") if call["type"] == "SUBSCRIBE" => {
            let stream_id = locked.subscribe(&call, socket)?;
            drop(locked);
            let _ = reader.read(&mut [0]);
            let mut locked = state.lock().unwrap();
            (locked.streams.values_mut()).for_each(|it| it.closed |= it.id == stream_id);
            locked.notice_closed_streams();
            return Ok(());
        }
        (_, "POST /api/v1/resource_provider HTTP/1.1") => {
            (locked.provider_call(&headers, call), String::new())
        }
        _ => (404, String::new()),
    };
    let length = answer.len();
    write!(
        socket,
        "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\n\r\n{answer}"
    )
}

impl State {
    fn operator_call(&self, headers: &Headers, call: &Value) -> (u16, String) {
        let wanted = self.conduct.authorization.as_ref();
        if wanted.is_some() && wanted != headers.get("authorization") {
            return (401, String::new());
        }
        let answer = if call["type"] == "GET_AGENT" {
            json!({ "get_agent": { "agent_info": { "id": { "value": self.agent_id } } } })
        } else {
            let listed = |id| json!({ "resource_provider_info": self.admitted[id] });
            let all: Vec<_> = self.streams.keys().map(listed).collect();
            json!({ "get_resource_providers": { "resource_providers": all } })
        };
        (200, answer.to_string())
    }

    fn subscribe(&mut self, call: &Value, mut socket: TcpStream) -> io::Result<String> {
        self.calls.push(call.clone());
        let id = Uuid::new_v4().to_string();
        let head = format!("Transfer-Encoding: chunked\r\nMesos-Stream-Id: {id}");
        write!(socket, "HTTP/1.1 200 OK\r\n{head}\r\n\r\n")?;
        let mut info = call["subscribe"]["resource_provider_info"].clone();
        if info["id"].is_null() {
            info["id"] = json!({ "value": Uuid::new_v4().to_string() });
            self.admitted.insert(text(&info["id"]), info.clone());
        }
        let provider = text(&info["id"]);
        if self.admitted.get(&provider) != Some(&info) {
            return socket.write_all(b"0\r\n\r\n").map(|()| id);
        }
        let stream = Stream {
            id: id.clone(),
            socket,
            closed: false,
        };
        self.streams.insert(provider.clone(), stream);
        self.send(
            &provider,
            "SUBSCRIBED",
            json!({ "provider_id": info["id"] }),
        );
        Ok(id)
    }

    fn provider_call(&mut self, headers: &Headers, call: Value) -> u16 {
        let provider = text(&call["resource_provider_id"]);
        let stream = self.streams.get(&provider).map(|stream| &stream.id);
        if stream.is_none() || stream != headers.get("mesos-stream-id") {
            return 400;
        }
        self.abort = self.abort.or(self.model.call(&call).err());
        if let Some(update) = call
            .get("update_operation_status")
            .filter(|_| !self.conduct.cut_off)
        {
            let uuid = text(&update["operation_uuid"]);
            let statuses = self.statuses.entry(uuid.clone()).or_default();
            statuses.push(update["status"].clone());
            // The acknowledgement of an operation that the agent has forgotten goes nowhere.
            let known = self.model.providers[&provider]
                .operations
                .contains_key(&uuid);
            if known && is_uuid(&update["status"]["uuid"]) && !self.conduct.holds_acknowledgements {
                self.acknowledge(&provider, &uuid);
            }
        }
        self.calls.push(call);
        202
    }

    pub fn acknowledge(&mut self, provider: &str, uuid: &str) {
        let status = &self.statuses[uuid].last().unwrap()["uuid"];
        let payload = json!({ "operation_uuid": { "value": uuid }, "status_uuid": status });
        self.send(provider, "ACKNOWLEDGE_OPERATION_STATUS", payload);
    }

    pub fn send(&mut self, provider: &str, kind: &str, payload: Value) {
        let event = json!({ "type": kind, kind.to_lowercase(): payload });
        self.abort = self.abort.or(self.model.event(provider, &event).err());
        let event = event.to_string();
        let record = format!("{}\n{event}", event.len());
        // Chunks have nothing to do with records.
        for chunk in record.as_bytes().chunks(200) {
            let framed = [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
            let _ = (self.streams.get_mut(provider)).map(|it| it.socket.write_all(&framed));
        }
    }

    pub fn notice_closed_streams(&mut self) {
        if !self.conduct.inattentive {
            for (provider, _) in self.streams.extract_if(.., |_, stream| stream.closed) {
                self.model.disconnect(&provider);
            }
        }
    }
}
