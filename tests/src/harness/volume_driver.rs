//! Speaks the volume plugin protocol to a sidecar, as a container engine would.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
};

use serde_json::{Value, json};

use super::{Fields, PATIENCE, Sidecar};

pub struct VolumeDriver {
    pub socket: PathBuf,
}

impl VolumeDriver {
    /// Gives the sidecar a `[docker]` table, with these lines in it.
    pub fn configure(sidecar: &mut Sidecar, settings: &str) -> Self {
        let socket = sidecar.socket().with_file_name("volumes.sock");
        sidecar.configure(format!("[docker]\nsocket = {socket:?}\n{settings}"));
        Self { socket }
    }

    /// Restarts the sidecar so that a mount which nothing uses is stale almost at once.
    pub fn restart_releasing_soon(sidecar: &mut Sidecar) {
        sidecar
            .configure("docker.release_after = '100ms'")
            .restart();
    }

    /// Sends a request. Dropping the connection abandons it.
    pub fn send(&self, path: &str, body: impl ToString) -> UnixStream {
        let mut stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let body = body.to_string();
        let length = body.len();
        let request = format!(
            "POST /{path} HTTP/1.1\r\nHost: plugin\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// The reply, or its `Err`, which the status must agree with.
    #[track_caller]
    pub fn receive(mut stream: UnixStream) -> Result<Value, String> {
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        let body: Value = serde_json::from_str(body).unwrap();
        let error = body["Err"].as_str().unwrap_or_default().to_owned();
        assert_eq!(
            head.starts_with("HTTP/1.1 200"),
            error.is_empty(),
            "{response}"
        );
        if error.is_empty() {
            Ok(body)
        } else {
            Err(error)
        }
    }

    #[track_caller]
    pub fn call(&self, method: &str, body: Value) -> Result<Value, String> {
        Self::receive(self.send(&format!("VolumeDriver.{method}"), body))
    }

    #[track_caller]
    pub fn create(&self, name: &str, options: Value) -> Result<Value, String> {
        self.call("Create", json!({ "Name": name, "Opts": options }))
    }

    #[track_caller]
    pub fn remove(&self, name: &str) -> Result<Value, String> {
        self.call("Remove", json!({ "Name": name }))
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Result<Value, String> {
        let reply = self.call("Get", json!({ "Name": name }))?;
        Ok(reply.field("Volume").clone())
    }

    #[track_caller]
    pub fn names(&self) -> Vec<String> {
        self.call("List", json!({})).unwrap()["Volumes"].column("Name")
    }

    #[track_caller]
    pub fn mount(&self, name: &str, id: &str) -> Result<PathBuf, String> {
        let reply = self.call("Mount", json!({ "Name": name, "ID": id }))?;
        Ok(reply.text("Mountpoint").into())
    }

    #[track_caller]
    pub fn unmount(&self, name: &str, id: &str) {
        self.call("Unmount", json!({ "Name": name, "ID": id }))
            .unwrap();
    }
}
