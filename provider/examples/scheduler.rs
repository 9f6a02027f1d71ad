//! A scheduler that wants one disk, and has exactly one however often its leader changes.
//!
//! ```text
//! cargo run --example scheduler -- SOCKET EPOCH
//! ```
//!
//! Kill it at any moment, or leave it running, and start another with a higher epoch. It stores
//! nothing, and each leader would give the disk another name, so only the protocol prevents a
//! second disk.

use std::{env, error::Error, process::ExitCode, time::Duration};

use diskward::{
    client::{self, Client, Connection},
    proto::{
        CreateDisk, Leader, Operation, OperationState, SubmitRequest, submit_request::Request,
    },
};

const FRAMEWORK: &str = "example";
const PAUSE: Duration = Duration::from_secs(1);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = run().await;
    eprintln!("stopping: {error}");
    ExitCode::FAILURE
}

async fn run() -> Result<std::convert::Infallible, Box<dyn Error>> {
    let args: Vec<_> = env::args().skip(1).collect();
    let [socket, epoch] = &args[..] else {
        return Err("usage: scheduler SOCKET EPOCH".into());
    };
    let client = Client::unix(socket)?
        .patience(Duration::MAX)
        .on_connection(|change| {
            if let Connection::Retrying { cause, .. } = change {
                eprintln!("waiting: {cause}");
            }
        });
    let leader = Leader {
        framework: FRAMEWORK.into(),
        epoch: epoch.parse()?,
    };

    // This deposes every earlier leader before it reads, so whatever they ordered is either in
    // the answer or will be refused.
    let known = loop {
        match client.reconcile_operations(&leader, &[]).await {
            // The client's own retries begin once the sidecar has answered for the first time.
            Err(error) if error.is_transient() => eprintln!("waiting: {error}"),
            answer => break answer?,
        }
        tokio::time::sleep(PAUSE).await;
    };
    let mut orders = 0;
    let mut create = match known.into_iter().find(has_or_will_have_a_disk) {
        Some(inherited) => inherited,
        None => order(&client, &leader, orders).await?,
    };
    report(&create);

    // Ends with `stale_epoch` once there is a newer leader.
    let mut updates = client.subscribe(leader.clone());
    loop {
        let update = updates.next().await?;
        // An update can come twice, and one from before our time can come late.
        let is_news = update.operation == create.id
            && create.state() == OperationState::Pending
            && update.state() != OperationState::Pending;
        if let Some(ended) = update.latest.filter(|_| is_news) {
            create = ended;
            report(&create);
        }
        // Only now that it has been acted on.
        client.acknowledge(&leader, &update.update_id).await?;
        if !has_or_will_have_a_disk(&create) {
            tokio::time::sleep(PAUSE).await;
            orders += 1;
            create = order(&client, &leader, orders).await?;
            report(&create);
        }
    }
}

/// After any other state, the sidecar cleans up whatever the attempts made.
fn has_or_will_have_a_disk(operation: &Operation) -> bool {
    use OperationState::{Finished, Pending};
    operation.kind == "CREATE_DISK" && matches!(operation.state(), Pending | Finished)
}

/// The client resends under this id until it has an answer.
async fn order(client: &Client, leader: &Leader, nth: u32) -> Result<Operation, client::Error> {
    let name = format!("data-{}-{nth}", leader.epoch);
    let submission = SubmitRequest {
        id: format!("create-{name}"),
        leader: Some(leader.clone()),
        request: Some(Request::CreateDisk(CreateDisk {
            name,
            size_bytes: 1 << 30,
            ..Default::default()
        })),
        ..Default::default()
    };
    client.submit(submission).await
}

fn report(create: &Operation) {
    match create.state() {
        OperationState::Pending => println!("waiting for {}", create.id),
        OperationState::Finished => println!("{} is volume {}", create.disk(), create.volume_id()),
        _ => println!("{} made no disk: {}", create.id, create.message()),
    }
}
