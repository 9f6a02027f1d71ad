//! What a scheduler relies on: status updates, epochs, readiness and remote access.

mod bounds;
mod example;
mod pipelining;
mod readiness;
mod remote;
mod stories;
mod updates;

use std::sync::LazyLock;

use diskward::{
    client::{Client, Error},
    proto::{
        CreateDisk, Event, Leader, Operation, SubmitRequest, SubscribeRequest,
        diskward_client::DiskwardClient, event, submit_request::Request,
    },
};
use diskward_tests::harness::*;
use tokio::runtime::Runtime;
use tonic::{Status, Streaming, transport::Channel};

#[track_caller]
fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let limited = async { tokio::time::timeout(PATIENCE, future).await };
    RUNTIME.block_on(limited).expect("the sidecar to answer")
}

/// The options of a leader of the framework `web`.
fn web(epoch: u64) -> String {
    format!("--framework web --epoch {epoch}")
}

fn leader(epoch: u64) -> Leader {
    Leader {
        framework: "web".into(),
        epoch,
    }
}

fn client(sidecar: &Sidecar) -> Client {
    block_on(async { Client::unix(sidecar.socket()) }).unwrap()
}

/// A connection that retries nothing.
fn stub(sidecar: &Sidecar) -> DiskwardClient<Channel> {
    let address = format!("unix://{}", sidecar.socket().display());
    block_on(DiskwardClient::connect(address)).unwrap()
}

fn create(name: &str, leader: Leader) -> SubmitRequest {
    SubmitRequest {
        id: name.into(),
        leader: Some(leader),
        request: Some(Request::CreateDisk(CreateDisk {
            name: name.into(),
            size_bytes: 1 << 30,
            ..Default::default()
        })),
        ..Default::default()
    }
}

fn reconcile(sidecar: &Sidecar, epoch: u64, ids: &[&str]) -> Result<Vec<Operation>, Error> {
    let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
    block_on(client(sidecar).reconcile_operations(&leader(epoch), &ids))
}

#[track_caller]
fn ack(sidecar: &Sidecar, epoch: u64, update: &str) -> Output {
    sidecar.run(format!("ack {update} {}", web(epoch)))
}

#[track_caller]
fn unacknowledged(sidecar: &Sidecar) -> u64 {
    sidecar.run("framework list").ok()[0].number("unacknowledged")
}

/// The word of a refusal.
#[track_caller]
fn word(status: &Status) -> &str {
    let word = status.metadata().get("diskward-code");
    let word = word.unwrap_or_else(|| panic!("untyped: {status:?}"));
    word.to_str().unwrap()
}

/// An update as `OPERATION STATE`, and its id.
#[derive(Clone, Debug, PartialEq)]
struct Heard {
    what: String,
    id: String,
}

/// One subscription's stream, exactly as the sidecar sends it.
struct Feed(Streaming<Event>);

impl Feed {
    fn try_open(sidecar: &Sidecar, epoch: u64) -> Result<Self, Status> {
        let request = SubscribeRequest {
            leader: Some(leader(epoch)),
        };
        let mut feed = Self(block_on(stub(sidecar).subscribe(request))?.into_inner());
        assert!(matches!(feed.event()?, event::Event::Subscribed(_)));
        Ok(feed)
    }

    #[track_caller]
    fn open(sidecar: &Sidecar, epoch: u64) -> Self {
        Self::try_open(sidecar, epoch).unwrap()
    }

    fn event(&mut self) -> Result<event::Event, Status> {
        let message = block_on(self.0.message())?;
        Ok(message.expect("a reason for the end").event.unwrap())
    }

    /// The next update, which may be a repeat.
    #[track_caller]
    fn update(&mut self) -> Heard {
        eventually_some("an update", || match self.event().unwrap() {
            event::Event::Update(update) => Some(Heard {
                what: format!("{} {:?}", update.operation, update.state()),
                id: update.update_id,
            }),
            _ => None,
        })
    }

    /// The next distinct updates, which must be these.
    #[track_caller]
    fn expect<const N: usize>(&mut self, expected: [&str; N]) -> [Heard; N] {
        let mut heard = Vec::new();
        eventually(&format!("{expected:?}"), || {
            let update = self.update();
            if !heard.contains(&update) {
                heard.push(update);
            }
            heard.len() == N
        });
        let what: Vec<_> = heard.iter().map(|update| &update.what).collect();
        assert_eq!(what, expected);
        heard.try_into().unwrap()
    }

    /// Why the stream ends.
    #[track_caller]
    fn end(mut self) -> Status {
        eventually_some("the stream to end", || self.event().err())
    }
}

/// Keeps the ledger from opening, for as long as a test likes: reading a pipe blocks.
struct StuckLedger(std::path::PathBuf);

impl StuckLedger {
    fn new(sidecar: &Sidecar) -> Self {
        let ledger = sidecar.ledger();
        std::fs::rename(&ledger, ledger.with_extension("aside")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &ledger, rustix::fs::Mode::RUSR).unwrap();
        Self(ledger)
    }

    /// The sidecar must have been killed.
    fn mend(self) {
        std::fs::rename(self.0.with_extension("aside"), &self.0).unwrap();
    }
}

#[track_caller]
fn wait_listening(sidecar: &Sidecar) {
    eventually("the socket", || {
        std::os::unix::net::UnixStream::connect(sidecar.socket()).is_ok()
    });
}

#[track_caller]
fn wait_logged(sidecar: &Sidecar, parts: &[&str]) {
    eventually(&format!("a log line with {parts:?}"), || {
        is_logged(sidecar, parts)
    });
}

fn is_logged(sidecar: &Sidecar, parts: &[&str]) -> bool {
    let log = sidecar.log();
    (log.lines()).any(|line| parts.iter().all(|part| line.contains(part)))
}
