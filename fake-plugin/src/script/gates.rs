use std::collections::{BTreeMap, VecDeque};

use tokio::sync::oneshot;

/// The calls that wait at each gate, oldest first.
#[derive(Default)]
pub(crate) struct Gates(BTreeMap<String, VecDeque<oneshot::Sender<()>>>);

impl Gates {
    /// The receiver completes when the call may go on.
    pub fn join(&mut self, gate: &str) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.0.entry(gate.into()).or_default().push_back(sender);
        receiver
    }

    pub fn held(&self) -> BTreeMap<String, usize> {
        let gates = self.0.iter().filter(|(_, calls)| !calls.is_empty());
        gates
            .map(|(gate, calls)| (gate.clone(), calls.len()))
            .collect()
    }

    /// Returns whether a call was waiting.
    pub fn release_one(&mut self, gate: &str) -> bool {
        self.0.get_mut(gate).and_then(VecDeque::pop_front).is_some()
    }

    pub fn release_all(&mut self, gate: &str) {
        self.0.remove(gate);
    }
}
