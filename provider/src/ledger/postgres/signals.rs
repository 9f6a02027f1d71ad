//! Signals between members, over `NOTIFY`. They are hints: whoever may have missed one
//! is told so, and looks at everything again.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use uuid::Uuid;

use super::dial::Dialler;
use crate::{
    ledger::SignalBatch,
    model::{OperationKey, Signal},
};

pub const CHANNEL: &str = "diskward";
/// PostgreSQL's limit is 8000.
const MAX_PAYLOAD: usize = 7900;

/// Each payload is the sender and then a line for each signal. No name holds a space.
pub fn encode(sender: Uuid, signals: &[Signal]) -> Vec<String> {
    let line = |signal: &Signal| {
        Some(match signal {
            Signal::Intent(id) => format!("intent {id}"),
            Signal::Offered(plugin, id) => format!("offered {plugin} {id}"),
            Signal::Operation(key) => format!("operation {}", key.key()),
            Signal::Ended(operation) => format!("operation {}", operation.key.key()),
            Signal::Framework(name) => format!("framework {name}"),
            Signal::Plugin(name) => format!("plugin {name}"),
            Signal::Members => "members".to_owned(),
            Signal::TakenOver(..) => return None,
        })
    };
    let mut payloads = Vec::<String>::new();
    for line in signals.iter().filter_map(line).collect::<BTreeSet<_>>() {
        match payloads.last_mut() {
            Some(last) if last.len() + line.len() < MAX_PAYLOAD => last.extend(["\n", &line]),
            _ => payloads.push(format!("{sender}\n{line}")),
        }
    }
    payloads
}

/// `None` for what this version does not know.
fn decode(line: &str) -> Option<Signal> {
    Some(match line.split(' ').collect::<Vec<_>>()[..] {
        ["intent", id] => Signal::Intent(id.parse().ok()?),
        ["offered", plugin, id] => Signal::Offered(plugin.parse().ok()?, id.parse().ok()?),
        ["operation", key] => {
            let (framework, id) = key.split_once('/')?;
            let (framework, id) = (framework.parse().ok(), id.parse().ok()?);
            Signal::Operation(OperationKey { framework, id })
        }
        ["framework", name] => Signal::Framework(name.parse().ok()?),
        ["plugin", name] => Signal::Plugin(name.parse().ok()?),
        ["members"] => Signal::Members,
        _ => return None,
    })
}

/// Runs for as long as anybody takes the signals. The writers report an outage, so this does not.
pub async fn listen(dialler: Arc<Dialler>, sender: mpsc::UnboundedSender<SignalBatch>) {
    let relay_always = async {
        loop {
            relay(&dialler, &sender).await;
            sleep((dialler.lease / 10).min(Duration::from_secs(1))).await;
        }
    };
    tokio::select! { () = relay_always => {}, () = sender.closed() => {} }
}

/// Returns when the connection fails.
async fn relay(dialler: &Dialler, sender: &mpsc::UnboundedSender<SignalBatch>) -> Option<()> {
    let (client, mut notifications) = dialler.dial(dialler.patience()).await.ok()?;
    let ask = async |sql: &str| {
        let answer = timeout(dialler.patience(), client.batch_execute(sql)).await;
        answer.ok()?.ok()
    };
    ask(&format!("LISTEN {CHANNEL}")).await?;
    sender.send(SignalBatch::Missed).ok()?;
    let me = dialler.sender.to_string();
    loop {
        // A link that is cut is as quiet as a cluster that is idle.
        let Ok(notification) = timeout(dialler.lease, notifications.recv()).await else {
            ask("SELECT 1").await?;
            continue;
        };
        let notification = notification?;
        let mut lines = notification.payload().lines();
        if lines.next() != Some(&me) {
            sender
                .send(SignalBatch::Theirs(lines.filter_map(decode).collect()))
                .ok()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_signal() -> impl Strategy<Value = Signal> {
        let (name, id) = ("[a-z0-9][a-z._-]{0,127}", "[a-z0-9][a-z._:@/=+-]{0,127}");
        (0..7, name, id, any::<u128>()).prop_map(|(kind, name, id, number)| {
            let intent = Uuid::from_u128(number).to_string().parse().unwrap();
            match kind {
                0 => Signal::Intent(intent),
                1 => Signal::Offered(name.parse().unwrap(), intent),
                2 | 3 => Signal::Operation(OperationKey {
                    framework: name.parse().ok().filter(|_| kind == 2),
                    id: id.parse().unwrap(),
                }),
                4 => Signal::Framework(name.parse().unwrap()),
                5 => Signal::Plugin(name.parse().unwrap()),
                _ => Signal::Members,
            }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn signals_arrive_whole_in_payloads_that_fit(
            sent in prop::collection::vec(any_signal(), 0..300),
        ) {
            let (sender, mut received) = (Uuid::max().to_string(), BTreeSet::new());
            for payload in encode(Uuid::max(), &sent) {
                prop_assert!(payload.len() <= MAX_PAYLOAD);
                let mut lines = payload.lines();
                prop_assert_eq!(lines.next(), Some(sender.as_str()));
                received.extend(lines.map(|line| format!("{:?}", decode(line).unwrap())));
            }
            let sent: BTreeSet<_> = sent.iter().map(|signal| format!("{signal:?}")).collect();
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn a_line_from_a_later_version_is_ignored(line in "(later|members|plugin a) .{0,20}") {
            prop_assert!(decode(&line).is_none());
        }
    }
}
