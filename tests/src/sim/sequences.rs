//! Sequences: an owner that starts them and takes their results, the driver, and the audit.

use std::{collections::BTreeMap, rc::Rc};

use diskward::{
    model::{
        Action, Alias, Asset, AssetKind, Caller, CreateDisk, Error, Map, Operation, OperationId,
        OperationKey, OperationState, Publication, Read, Record, Release, Request, Sequence,
        SequenceState, SequenceStep, Submission, Text,
    },
    rules::{
        procedure,
        sequence::{self, Progress},
        worker::Event,
    },
};

use super::{
    Guarantee, Mutant, World, create_disk, gibibytes, name, publish, scenario::one_of,
    store::Change, unpublish, workload::destroy_disk, world::trace,
};

/// What was asked for and what happened, kept apart from the records under test.
#[derive(Default)]
pub struct Sequences {
    plans: BTreeMap<OperationId, Vec<SequenceStep>>,
    finished: BTreeMap<OperationId, Rc<Operation>>,
    joined: BTreeMap<OperationId, OperationId>,
}

impl Sequences {
    fn is_done(&self, step: &SequenceStep) -> bool {
        let id = &step.action.id;
        (self.finished).contains_key(self.joined.get(id).unwrap_or(id))
            || (step.if_unsupported.as_ref()).is_some_and(|it| it.iter().all(|it| self.is_done(it)))
    }
}

impl World {
    /// Its names are those that other callers use, so they get in its way.
    fn plan_sequence(&mut self, id: &OperationId) -> Vec<SequenceStep> {
        let action = |step: &str, request| Action {
            id: Sequence::step_id(id, step).expect("the id is short"),
            request,
        };
        let step = |step: &str, request, undo: Option<Request>| SequenceStep {
            undo: undo.map(|undo| action(&format!("undo-{step}"), undo)),
            ..action(step, request).into()
        };
        let destroy = |name| destroy_disk(name, true);
        let [new, copy] = [(); 2].map(|()| one_of(&mut self.rng, ["a", "b", "c", "d"]));
        let create = |request| {
            step(
                "create",
                Request::CreateDisk(request),
                Some(destroy(name(new))),
            )
        };
        let snapshot = |disk| {
            let (name, parameters) = (name(copy), Map::new());
            let undo = Request::DestroySnapshot {
                name: self::name(copy),
            };
            step(
                "snapshot",
                Request::CreateSnapshot {
                    name,
                    disk,
                    parameters,
                },
                Some(undo),
            )
        };
        match self.any_disk().filter(|_| self.rng.bool()) {
            Some(old) => vec![
                snapshot(old.clone()),
                create(CreateDisk {
                    size: None,
                    source: Some((AssetKind::Snapshot, name(copy))),
                    ..create_disk(new)
                }),
                step("destroy", destroy(old), None),
            ],
            None => vec![
                create(create_disk(new)),
                step(
                    "publish",
                    Request::PublishDisk(publish(new, id.as_str())),
                    Some(unpublish(new, id.as_str(), Release::All)),
                ),
                SequenceStep {
                    if_unsupported: Some(vec![snapshot(name(new))]),
                    ..step(
                        "expand",
                        Request::ExpandDisk {
                            is_relative: false,
                            name: name(new),
                            size: gibibytes(2),
                        },
                        None,
                    )
                },
            ],
        }
    }

    pub(super) fn start_sequence(&mut self, node: usize) {
        let id: OperationId = name(format!("seq{}", self.next_serial()));
        let caller = match self.chance(self.scenario.framework_share) {
            true => Caller::Framework(self.scheduler.leader()),
            false => Caller::Operator,
        };
        let steps = self.plan_sequence(&id);
        self.sequences.plans.insert(id.clone(), steps.clone());
        trace!(self, "node-{node} is asked for sequence {id}");
        drop(self.transact(node, |tx, env| {
            sequence::start(tx, env, &caller, &id, |_| Ok(steps))
        }));
        self.advance_soon(node, caller.key(id));
    }

    /// Wakes the node's sequences: those that wait for `ended`, or all of them.
    pub(super) fn wake_sequences(&mut self, node: usize, ended: Option<&OperationKey>) {
        let woken = self.store.rows().filter(|it: &&Sequence| {
            (it.member == self.machines[node].name || it.procedure.is_some())
                && (ended.is_none() || it.awaited.as_ref() == ended)
        });
        for key in woken.map(Sequence::operation_key).collect::<Vec<_>>() {
            self.advance_soon(node, key);
        }
    }

    pub(super) fn advance_soon(&mut self, node: usize, key: OperationKey) {
        let delay = self.any_pause();
        self.in_process(node, delay, move |world| world.advance(node, key));
    }

    fn advance(&mut self, node: usize, key: OperationKey) {
        if self.is_mutant(Mutant::UndoSkipped) {
            self.store.hidden = Some(Asset::TABLE);
        }
        let delay = self.a_moment();
        let advanced = self.transact(node, |tx, env| {
            let stored = tx
                .get::<Sequence>(&key.key())?
                .filter(|it| it.procedure.is_some());
            match stored {
                Some(it) if !procedure::is_mine(tx, env, &it)? => Ok(Progress::Wait(key.clone())),
                _ => sequence::advance(tx, env, &key),
            }
        });
        match advanced {
            Ok(Progress::Copy(step)) => self.start_copy(node, *step),
            Ok(Progress::Ended(ended)) if ended.procedure.is_some() => {}
            Ok(Progress::Submit(step)) => {
                self.in_process(node, delay, move |world| {
                    world.submit_step(node, key, &step)
                });
            }
            Ok(Progress::Ended(ended)) => {
                self.in_process(node, delay, move |world| world.take_result(node, &ended));
            }
            Ok(Progress::Wait(_)) | Err(Error::Refused(_)) => {}
            Err(_) => self.advance_soon(node, key),
        }
    }

    fn submit_step(&mut self, node: usize, key: OperationKey, step: &Submission) {
        trace!(self, "node-{node} submits {}", step.id);
        match self.transact(node, |tx, env| sequence::accept(tx, env, &key, step)) {
            Ok(accepted) => {
                if let Some(next) = accepted.next {
                    let id = next.intent.id;
                    self.report_to_worker(node, id, Event::Committed(Ok(Some(next))));
                }
            }
            Err(Error::Refused(refusal)) if refusal.reason.retry_after().is_none() => {
                trace!(self, "  refused: {refusal}");
                drop(self.transact(node, |tx, _| sequence::refused(tx, &key, step, &refusal)));
            }
            Err(_) => {}
        }
        self.advance_soon(node, key);
    }

    fn take_result(&mut self, node: usize, ended: &Sequence) {
        let key = ended.operation_key();
        let rejects = ended.state == SequenceState::Finished && self.chance(30);
        drop(self.transact(node, |tx, _| match rejects {
            true => sequence::undo(tx, &key, Text::new("its owner rejected the result")),
            false => sequence::remove(tx, &key),
        }));
        self.advance_soon(node, key);
    }

    pub(super) fn audit_sequences(&mut self, changes: &[Change]) {
        for (_, alias) in self.store.revisions::<Alias>(changes) {
            let pair = alias.map(|it| (it.key.id.clone(), it.joined.id.clone()));
            self.sequences.joined.extend(pair);
        }
        for revision in self.store.revisions::<Operation>(changes) {
            match revision {
                (None, Some(new)) if new.part_of.is_none() && !self.undoes_only_its_own(&new) => {
                    let detail = format!("{} undoes what its sequence did not do", new.key);
                    self.violate(Guarantee::NoLoss, detail);
                }
                (_, Some(it)) if it.state == OperationState::Finished => {
                    self.sequences.finished.insert(it.key.id.clone(), it);
                }
                (Some(pruned), None)
                    if (self.store.rows())
                        .any(|it: &Sequence| it.awaited.as_ref() == Some(&pruned.key)) =>
                {
                    let detail = format!("{} was pruned before its sequence read it", pruned.key);
                    self.violate(Guarantee::NoLostAnswer, detail);
                }
                _ => {}
            }
        }
        for (before, after) in self.store.revisions::<Sequence>(changes) {
            match (before, after) {
                (Some(it), _) if it.procedure.is_some() => {}
                (Some(before), Some(after)) if before.state != after.state => {
                    trace!(self, "  sequence {} is {:?}", after.id, after.state);
                    self.reach("sequence", (&after.state).into());
                    if let Some(detail) = self.half_done(&after) {
                        self.violate(Guarantee::AllOrNothing, detail);
                    }
                }
                (Some(removed), None) if !removed.has_ended() => {
                    let detail = format!("sequence {} was dropped before it ended", removed.id);
                    self.violate(Guarantee::NoLostAnswer, detail);
                }
                _ => {}
            }
        }
    }

    fn undoes_only_its_own(&self, operation: &Operation) -> bool {
        let Some((sequence, step)) = operation.key.id.as_str().split_once("/undo-") else {
            return true;
        };
        let done = self
            .sequences
            .finished
            .get(&name(format!("{sequence}/{step}")));
        done.is_some_and(|done| done.asset == operation.asset)
    }

    fn half_done(&self, sequence: &Sequence) -> Option<String> {
        let plan = &self.sequences.plans[&sequence.id];
        let admitted = match sequence.state {
            SequenceState::Running | SequenceState::Undoing { .. } => return None,
            SequenceState::Finished => {
                let step = plan.iter().find(|step| !self.sequences.is_done(step))?;
                return Some(format!("its sequence finished without {}", step.action.id));
            }
            SequenceState::Undone { .. } => &[][..],
            SequenceState::UndoFailed { .. } => &sequence.finished,
        };
        let remains =
            |id: &OperationId| match self.sequences.finished.get(id).map(|it| &it.request) {
                Some(Some(Request::PublishDisk(request))) => (self.store.rows())
                    .any(|it: &Publication| it.holds.contains_key(&request.holder)),
                Some(_) => self.store.rows().any(|it: &Asset| it.created_by.id == *id),
                None => false,
            };
        let others = plan
            .iter()
            .flat_map(|step| step.if_unsupported.iter().flatten());
        let mut ids = plan.iter().chain(others).map(|step| &step.action.id);
        let left = ids.find(|id| remains(id) && admitted.iter().all(|it| it.id != **id))?;
        Some(format!("its sequence has ended, and {left} was not undone"))
    }
}
