//! Passes the signals of each commit on to whoever waits for them.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex},
};

use tracing::field::display;

use super::operations::Change;
use crate::{
    engine::Engine,
    ledger::{SignalBatch, Signals},
    model::{AssetKind, Operation, OperationState, Request, Signal},
    support::sync::lock,
};

/// The operations whose end has yet to be logged, and the signals that may name more.
struct Unlogged {
    commits: Signals,
    ended: Vec<Arc<Operation>>,
}

impl Unlogged {
    fn log(&mut self) {
        self.ended.drain(..).for_each(|ended| log_end(&ended));
    }

    fn log_the_rest(&mut self) {
        while let Ok(batch) = self.commits.try_recv() {
            let SignalBatch::Ours(signals) = batch else {
                continue;
            };
            for signal in signals {
                if let Signal::Ended(operation) = signal {
                    self.ended.push(operation);
                }
            }
        }
        self.log();
    }
}

impl Engine {
    pub(in crate::engine) async fn dispatch(self: Arc<Self>, commits: Signals) {
        let ended = Vec::new();
        let unlogged = Arc::new(Mutex::new(Unlogged { commits, ended }));
        // A stop ends this task at once, and then commits whatever is queued.
        let rest = unlogged.clone();
        self.ledger.after_close(move || lock(&rest).log_the_rest());
        while let Some(batch) = poll_fn(|cx| lock(&unlogged).commits.poll_recv(cx)).await {
            self.inventory.listen(&batch);
            let (signals, is_ours) = match batch {
                SignalBatch::Ours(signals) => (signals, true),
                SignalBatch::Theirs(signals) => (signals, false),
                SignalBatch::Missed => {
                    self.operations.tell_all();
                    self.frameworks.tell_all();
                    (vec![Signal::Members], false)
                }
            };
            for signal in signals {
                match signal {
                    Signal::Intent(id) => self.wake(id),
                    Signal::Offered(plugin, id) if self.setup().proposes_me(&plugin, id) => {
                        self.peer_news.offer(id)
                    }
                    Signal::Offered(..) => {}
                    Signal::TakenOver(intent, from) => {
                        self.metrics.took_over();
                        tracing::info!(%intent, %from, "took over");
                    }
                    Signal::Operation(key) if is_ours => {
                        self.operations.tell(&key, Change::StillPending)
                    }
                    Signal::Operation(key) if self.operations.is_watched(&key) => {
                        self.peer_news.change(key)
                    }
                    Signal::Operation(_) => {}
                    Signal::Ended(operation) => {
                        self.gauges.notice(&operation);
                        self.review_trash(&operation);
                        self.operations
                            .tell(&operation.key, Change::Ended(operation.clone()));
                        self.metrics
                            .operation(operation.kind(), operation.state.into());
                        // A publish that ends like this takes its hold back.
                        if matches!(operation.request, Some(Request::PublishDisk(_)))
                            && operation.state != OperationState::Finished
                            && let Some(disk) = operation.asset.clone()
                        {
                            let engine = self.clone();
                            self.spawn(async move { engine.refresh_note(disk.id, None).await });
                        }
                        lock(&unlogged).ended.push(operation);
                    }
                    Signal::Framework(name) => self.frameworks.tell(&name, ()),
                    Signal::Plugin(name) => self.spawn(self.clone().wake_all(Some(name))),
                    Signal::Members => self.members_changed.notify_one(),
                }
            }
            if !lock(&unlogged).ended.is_empty() {
                // Callers are answered first, since writing the log takes longer than that.
                tokio::task::yield_now().await;
                lock(&unlogged).log();
            }
        }
    }
}

fn log_end(ended: &Operation) {
    let name_of = |kind| ended.asset.as_ref()?.name_if(kind).map(display);
    macro_rules! log {
        ($level:ident) => {
            tracing::$level!(
                operation = %ended.key.id,
                framework = ended.key.framework.as_ref().map(display),
                disk = name_of(AssetKind::Disk),
                snapshot = name_of(AssetKind::Snapshot),
                plugin = ended.site.as_ref().map(|site| display(&site.plugin)),
                detail = ended.message.as_ref().map(display),
                "{} {}",
                ended.kind(),
                ended.state
            )
        };
    }
    if ended.state == OperationState::Failed {
        log!(warn)
    } else {
        log!(info)
    }
}
