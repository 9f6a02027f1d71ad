//! A call's way to the plugin and back, and all that can go wrong on it.

use std::{sync::Arc, time::Duration};

use diskward::model::{
    Asset, AssetKind, AssetState, BackendId, Call, Code, Description, Failure, Flight, Intent,
    Order, Outcome, Reply, Size, Step, Text,
};
use strum::VariantArray;

use super::{
    Guarantee, Mutant, World,
    backend::{failure, subject},
    scenario::{POLICY, RPC_TIMEOUT, one_of},
    world::trace,
};

/// The codes that a plugin may give although it did the work. Any other is a refusal.
const UNSURE: [Code; 8] = [
    Code::DeadlineExceeded,
    Code::Cancelled,
    Code::Unavailable,
    Code::Aborted,
    Code::Internal,
    Code::Unknown,
    Code::DataLoss,
    Code::AlreadyExists,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Fate {
    Answered,
    /// The plugin does nothing, and gives this code.
    Refused(Code),
    /// The plugin does the work, and gives this code.
    Botched(Code),
    /// The plugin does the work, and the transport gives this code.
    ReplyLost(Code),
    /// The call times out, and never arrives.
    RequestLost,
    /// The call times out and lands this much later. Until then, others get ABORTED.
    Slow(Duration),
    /// As `Slow`, but other calls overtake it. Only for creates, deletes and attaches.
    Stalled(Duration),
    /// The plugin does the work, and its OK has no id.
    Unusable,
    /// A create makes its volume, and reports it as too small.
    Undersized,
    /// A create makes nothing, and answers with an id that a record holds.
    Aliased,
}

/// A call that has yet to land, to be answered, or both.
pub struct Exchange {
    node: usize,
    call: Call,
    fate: Fate,
    landed: bool,
    /// Who waits for the answer, unless they have timed out or died.
    caller: Option<(Arc<Intent>, Flight)>,
    /// Its sender froze just before sending it, and has lost its lease.
    is_stale: bool,
    /// How many changes to mounts its sender could have known of.
    knew: u64,
}

fn transport(code: Code) -> Outcome {
    Err(Failure::Transport(code, Text::new("says the transport")))
}

impl World {
    /// `thawed` means that the member froze after it had checked its lease.
    pub(super) fn send(
        &mut self,
        node: usize,
        intent: Arc<Intent>,
        flight: Flight,
        call: Call,
        thawed: bool,
    ) {
        let (id, method) = (intent.id, flight.step.method().name());
        let is_stale = thawed && !self.may_call(node, &intent);
        if let (true, Call::Create(order)) = (is_stale, &call) {
            // No check of a lease can prevent this call, so only its consequences are judged.
            self.reach("create", "sent after its lease");
            self.oracle.once_stale.insert(order.csi_name.clone());
            self.oracle
                .stale_creates
                .insert((node, id), order.csi_name.clone());
        } else {
            self.audit_discipline(&intent, flight, &call);
        }
        self.audit_binds(node, &call);
        self.reach("call", method);
        if !self.backend.is_up {
            trace!(self, "node-{node} cannot send {method}");
            self.reach("call", "not sent");
            let outcome = Err(Failure::NotSent(Text::new("the plugin is down")));
            return self.answered(node, intent, flight, outcome);
        }

        let locks = |other: &Exchange| {
            !other.landed
                && !matches!(other.fate, Fate::Stalled(_) | Fate::Refused(_))
                && self.overlap(&other.call, &call)
        };
        let fate = if self.exchanges.values().any(locks) {
            self.reach("call", "met one still under way");
            Fate::Refused(Code::Aborted)
        } else {
            self.draw_fate(&call)
        };
        trace!(
            self,
            "node-{node} sends {method} {} for {:.8}: {fate:?}",
            about(&call),
            id.to_string()
        );
        self.reach("fate", fate.into());
        let serial = self.next_serial();
        let landing = match fate {
            Fate::Slow(late) | Fate::Stalled(late) => RPC_TIMEOUT + late,
            _ => self.a_moment(),
        };
        if let Fate::Slow(_) | Fate::Stalled(_) | Fate::RequestLost = fate {
            self.after(RPC_TIMEOUT, move |world| {
                world.answer(serial, transport(Code::DeadlineExceeded));
            });
        }
        self.abandon_at_lease_end(node, serial, intent.clone());
        self.after(landing, move |world| world.land(serial));
        let exchange = Exchange {
            knew: self.knowledge(node, &call),
            node,
            call,
            fate,
            landed: false,
            caller: Some((intent, flight)),
            is_stale,
        };
        self.exchanges.insert(serial, exchange);
    }

    fn audit_discipline(&mut self, sent: &Intent, flight: Flight, call: &Call) {
        let (id, method) = (sent.id, flight.step.method());
        let stored = self.store.row::<Intent>(&id.to_string());
        if !stored.is_some_and(|it| it.progress.flight == Some(flight) && it.owner == sent.owner) {
            let detail = format!("{method} was sent for {id} without a checkpoint");
            self.violate(Guarantee::CallDiscipline, detail);
        }
        // The stated limit: an eviction does not hold up the disk's work on other members, or its copies.
        let is_apart = |other: &Intent| {
            [sent, other].iter().any(|it| it.work.is_evict())
                && (other.pinned_to != sent.pinned_to
                    || sent.work.order().or(other.work.order()).is_some())
        };
        let awaited = |other: &Exchange| {
            other
                .caller
                .as_ref()
                .is_some_and(|(intent, _)| !is_apart(intent))
                && !other.is_stale
                && self.overlap(&other.call, call)
        };
        if self.exchanges.values().any(awaited) {
            let detail = format!("{method} overlaps another call for {}", about(call));
            self.violate(Guarantee::CallDiscipline, detail);
        }
        self.audit_call(call);
    }

    fn abandon_at_lease_end(&mut self, node: usize, serial: u64, sent: Arc<Intent>) {
        let process = self.machines[node]
            .process
            .as_ref()
            .filter(|_| self.is_cluster());
        let left = process.map(|process| process.usable_until.since(self.now));
        if let Some(left) = left.filter(|left| *left < RPC_TIMEOUT * 2) {
            self.after(left, move |world| {
                if !world.may_call(node, &sent) {
                    world.answer(serial, transport(Code::Cancelled));
                }
            });
        }
    }

    /// Whether two calls change one volume, as far as the host could know.
    fn overlap(&self, a: &Call, b: &Call) -> bool {
        match (a, b) {
            (Call::Validate { .. }, _) | (_, Call::Validate { .. }) => false,
            (Call::Create(a), Call::Create(b)) if a.csi_name == b.csi_name => true,
            // A disk that has been forgotten has no record to take turns by.
            _ if (sources(a).chain(sources(b))).any(|id| {
                !self.oracle.is_spared(id)
                    && [a, b]
                        .iter()
                        .all(|it| sources(it).chain(subject(it)).any(|it| it == id))
            }) =>
            {
                true
            }
            (Call::Create(_), Call::Create(_)) => false,
            (Call::Create(order), other) | (other, Call::Create(order)) => {
                let name = subject(other).and_then(|id| self.backend.names.get(id));
                name == Some(&order.csi_name) && !self.oracle.is_excused(&order.csi_name)
            }
            _ => subject(a) == subject(b),
        }
    }

    fn draw_fate(&mut self, call: &Call) -> Fate {
        if let Some(fate) = self.script.pop_front() {
            return fate;
        }
        if !self.chance(self.scenario.call_faults) {
            return Fate::Answered;
        }
        let any = Code::VARIANTS[self.rng.usize(..Code::VARIANTS.len())];
        let can_be_overtaken = matches!(
            call,
            Call::Create(_) | Call::Delete { .. } | Call::Attach { .. }
        );
        let is_create = matches!(call, Call::Create(_));
        match self.rng.u8(..20) {
            0..=5 if any == Code::NotFound && self.backend.is_loose(call) => Fate::Answered,
            0..=5 => Fate::Refused(any),
            // Drivers mount, and then find something to refuse.
            6 if matches!(call, Call::Stage { .. } | Call::Publish { .. }) => {
                Fate::Botched(Code::FailedPrecondition)
            }
            6..=8 => Fate::Botched(one_of(&mut self.rng, UNSURE)),
            9 => Fate::RequestLost,
            10 | 11 => Fate::Slow(self.up_to(2 * RPC_TIMEOUT)),
            // The window runs from the attempt's end, which a crash can bring forward.
            12..=15 if can_be_overtaken => {
                Fate::Stalled(self.up_to(POLICY.settle_window - 2 * RPC_TIMEOUT))
            }
            16 => Fate::Unusable,
            17 if is_create && self.rng.bool() => Fate::Undersized,
            17 if is_create => Fate::Aliased,
            _ => Fate::ReplyLost(any),
        }
    }

    fn land(&mut self, serial: u64) {
        let Some(mut exchange) = self.exchanges.remove(&serial) else {
            return;
        };
        let outcome = match exchange.fate {
            Fate::RequestLost => None,
            Fate::Refused(code) => Some(failure(code)),
            Fate::Aliased => self
                .alias(exchange.node, &exchange.call)
                .or_else(|| Some(self.take_effect(&exchange))),
            fate => Some(match (fate, self.take_effect(&exchange)) {
                (Fate::Botched(code), _) => failure(code),
                (Fate::ReplyLost(code), _) => transport(code),
                (Fate::Unusable, _) => Err(Failure::Unusable(Text::new("it is empty"))),
                (Fate::Undersized, Ok(Reply::Exists(made))) if made.size.is_some() => {
                    let size = Size::from_bytes(1);
                    Ok(Reply::Exists(Description { size, ..made }))
                }
                (_, outcome) => outcome,
            }),
        };
        exchange.landed = true;
        if exchange.caller.is_some() {
            self.exchanges.insert(serial, exchange);
            if let Some(outcome) = outcome {
                let delay = self.a_moment();
                self.after(delay, move |world| world.answer(serial, outcome));
            }
        }
    }

    fn alias(&mut self, node: usize, call: &Call) -> Option<Outcome> {
        let Call::Create(Order { csi_name, .. }) = call else {
            return None;
        };
        let is_other = |asset: &&Asset| {
            asset.state == AssetState::Ready
                && asset.group.is_none()
                && asset.site == self.machines[node].site
                && matches!(call, Call::Create(order) if order.kind() == asset.at.kind)
        };
        let id = self.store.rows().find(is_other)?.backend_id.clone()?;
        // A plugin with two answers for one name is beyond the first promise.
        self.oracle.excuse(csi_name);
        self.reach("create", "answered with a held id");
        Some(Ok(Reply::Exists(Description::of(id))))
    }

    fn take_effect(&mut self, exchange: &Exchange) -> Outcome {
        let Exchange { node, call, .. } = exchange;
        let is_late = exchange.caller.is_none();
        let forced = subject(call).is_some_and(|id| self.oracle.is_overridden(id));
        let is_overtaken = matches!(
            (exchange.fate, call),
            (Fate::Stalled(_), Call::Attach { .. })
        );
        let is_current = self.is_current(*node, call, exchange.knew);
        let objection = self.backend.objection(*node, call, is_current);
        if let Some(why) = objection.filter(|_| !forced && !is_overtaken) {
            let guarantee = match call {
                Call::Detach { .. } => Guarantee::UsersKeepTheirDisks,
                _ => Guarantee::CallDiscipline,
            };
            self.violate(guarantee, format!("{call:?}, but {why}"));
        }
        if is_overtaken {
            self.reach("attach", "landed late");
        }
        self.audit_users(*node, call);
        match call {
            Call::Create(Order { csi_name, .. }) if is_late => {
                let was_made = self.backend.names.values().any(|name| name == csi_name);
                if was_made && self.backend.id_of(csi_name).is_none() {
                    self.reach("create", "landed after its delete");
                }
            }
            Call::Delete { id, .. } if is_late => self.oracle.vanish(id),
            _ => {}
        }
        if let Call::Delete { id, .. } = call
            && self.backend.would_replace_archive(id)
            && !is_late
            && !self.oracle.has_vanished(id)
            && !(self.backend.names.get(id)).is_some_and(|name| self.oracle.is_excused(name))
        {
            self.violate(
                Guarantee::NoLoss,
                format!("the archive of {id} is replaced"),
            );
        }
        let outcome = self.backend.apply(*node, call, self.now, is_overtaken);
        self.guard_path(*node, call, &outcome);
        if is_late {
            trace!(self, "a late call for {} lands", about(call));
        }
        self.audit_backend();
        outcome
    }

    fn answer(&mut self, serial: u64, mut outcome: Outcome) {
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        let (node, caller) = (exchange.node, exchange.caller.take());
        if exchange.landed {
            self.exchanges.remove(&serial);
        }
        let Some((intent, flight)) = caller else {
            return;
        };
        if self.is_mutant(Mutant::TimeoutIsFinal)
            && let Err(Failure::Transport(Code::DeadlineExceeded, _)) = outcome
        {
            outcome = failure(Code::ResourceExhausted);
        }
        if self.is_mutant(Mutant::RefusedStageIsDown)
            && flight.step == Step::Stage
            && let Err(Failure::Plugin(Code::FailedPrecondition, _)) = outcome
        {
            outcome = failure(Code::Unimplemented);
        }
        trace!(
            self,
            "node-{node} hears for {:.8}: {}",
            intent.id.to_string(),
            said(&outcome)
        );
        self.answered(node, intent, flight, outcome);
    }

    /// The node's process has died. The plugin carries on with its calls.
    pub(super) fn hang_up(&mut self, node: usize) {
        let mut was_calling = false;
        self.exchanges.retain(|_, exchange| {
            was_calling |= exchange.node == node && exchange.caller.take().is_some();
            exchange.caller.is_some() || !exchange.landed
        });
        if was_calling {
            self.reach("crash", "during a call");
        }
    }

    /// The node has rebooted, and its half of the plugin with it.
    pub(super) fn drop_node_calls(&mut self, node: usize) {
        self.exchanges.retain(|_, exchange| {
            let on_node = matches!(
                exchange.call,
                Call::Stage { .. }
                    | Call::Publish { .. }
                    | Call::Unpublish { .. }
                    | Call::Unstage { .. }
                    | Call::NodeExpand { .. }
            );
            !(on_node && exchange.node == node)
        });
    }
}

/// The volumes that a snapshot, a group or a clone reads.
fn sources(call: &Call) -> impl Iterator<Item = &BackendId> {
    let all = match call {
        Call::Create(order) => order.sources(),
        _ => &[],
    };
    all.iter()
        .filter(|it| it.asset.kind == AssetKind::Disk)
        .map(|it| &it.id)
}

fn about(call: &Call) -> String {
    match call {
        Call::Create(order) => format!("{:.9}", order.csi_name),
        _ => subject(call).map(ToString::to_string).unwrap_or_default(),
    }
}

fn said(outcome: &Outcome) -> String {
    match outcome {
        Ok(Reply::Exists(made)) if made.ready => format!("OK, {}", made.id),
        Ok(Reply::Exists(made)) => format!("OK, {}, not ready", made.id),
        Ok(_) => "OK".to_owned(),
        Err(failure) => failure.to_string(),
    }
}
