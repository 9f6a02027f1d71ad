//! What callers ask for. They look at the records to pick likely subjects, and
//! pay no heed to whether the moment is a good one.

use std::{fmt::Debug, str::FromStr, sync::Arc};

use diskward::{
    model::{
        AdoptDisk, AdoptSnapshot, Asset, AssetKind, AssetName, BackendId, Caller, Choice,
        CreateDisk, Error, HoldKind, Intent, IntentId, Leader, Map, Member, MemberName,
        MemberState, Operation, OperationId, OperationKey, Publication, PublishDisk, Record,
        Release, Request, Result, Size, Submission, Terms, Text, Untracked,
    },
    rules,
};
use fastrand::Rng;

use super::{
    Guarantee, Mutant, World,
    scenario::{LEASE, one_of},
    scheduler::{FRAMEWORK, Message},
    sidecar::{MODES, plugin},
    world::trace,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Create,
    Destroy,
    Cancel,
    Retry,
    Publish,
    Unpublish,
    Force,
    Snapshot,
    Copy,
    Expand,
    Modify,
    Label,
    Fill,
    Protect,
    Adopt,
    Forget,
    Untracked,
    Leftover,
    Pause,
    Retire,
    Scratch,
    Detach,
    Remove,
    Sequence,
    Rename,
    Restore,
    Move,
    Export,
    Import,
    Trash,
    Group,
}

impl RequestKind {
    /// Some of the themes, with each kind as often as it should come up.
    pub fn mix(rng: &mut Rng) -> Vec<Self> {
        use RequestKind::*;
        let themes: [(u8, &[Self]); 16] = [
            (70, &[Cancel, Cancel, Cancel, Retry]),
            (50, &[Publish, Publish, Publish, Publish, Publish]),
            (50, &[Publish, Publish, Unpublish, Unpublish, Unpublish]),
            (20, &[Publish, Force]),
            (40, &[Snapshot, Snapshot, Copy, Copy, Destroy]),
            (40, &[Expand, Expand, Modify]),
            (
                35,
                &[Adopt, Adopt, Forget, Protect, Untracked, Leftover, Leftover],
            ),
            (15, &[Pause, Pause, Retire]),
            (15, &[Scratch, Scratch]),
            (30, &[Publish, Publish, Detach, Detach, Detach, Remove]),
            (25, &[Sequence, Sequence, Cancel]),
            (20, &[Publish, Publish, Fill, Fill, Fill, Label]),
            (25, &[Rename, Rename, Trash, Trash]),
            (25, &[Snapshot, Snapshot, Restore, Restore, Restore, Trash]),
            (25, &[Move, Move, Export, Export, Import]),
            (15, &[Create, Group, Group, Restore]),
        ];
        let chosen = themes
            .into_iter()
            .filter(|(share, _)| rng.u8(..100) < *share);
        let mut kinds = vec![Create, Create, Destroy, Destroy];
        kinds.extend(chosen.flat_map(|(_, kinds)| kinds));
        kinds
    }
}

/// A name that is known to be well formed.
pub fn name<N: FromStr<Err: Debug>>(text: impl ToString) -> N {
    text.to_string().parse().expect("the name is well formed")
}

pub fn gibibytes(count: u64) -> Size {
    Size::from_bytes(count << 30).expect("the count is positive")
}

pub fn create_disk(disk: &str) -> CreateDisk {
    CreateDisk {
        size: Some(gibibytes(1)),
        ..CreateDisk::named(name(disk))
    }
}

pub fn destroy_disk(name: AssetName, now: bool) -> Request {
    Request::DestroyDisk {
        name,
        if_volume_id: None,
        now,
    }
}

pub fn publish(disk: &str, holder: &str) -> PublishDisk {
    PublishDisk {
        name: name(disk),
        holder: name(holder),
        read_only: false,
        hold_kind: HoldKind::Lasting,
        dir: None,
        terms: Terms::default(),
    }
}

pub fn unpublish(disk: &str, holder: &str, release: Release) -> Request {
    Request::UnpublishDisk {
        name: name(disk),
        holder: name(holder),
        release,
        member: None,
    }
}

impl World {
    pub(super) fn make_a_request(&mut self) {
        let kind = match self.rng.choice(&self.scenario.kinds) {
            Some(kind) if self.store.rows::<Asset>().next().is_some() || self.rng.bool() => *kind,
            _ => RequestKind::Create,
        };
        self.act_on(kind);
    }

    /// An operator who detaches disks at all does so when a member has gone.
    pub(super) fn notice_absence(&mut self) {
        if self.scenario.kinds.contains(&RequestKind::Detach) {
            let delay = self.up_to(LEASE);
            self.after(delay, |world| world.act_on(RequestKind::Detach));
        }
    }

    fn act_on(&mut self, kind: RequestKind) {
        let Some(node) = self.any_running() else {
            return;
        };
        if let RequestKind::Cancel | RequestKind::Retry = kind {
            let pending = self.any(|op: &Operation| op.is_pending().then(|| op.key.clone()));
            match (pending, kind) {
                (Some(key), RequestKind::Cancel) if key.framework.is_some() => {
                    self.post(Message::Cancel(key.id));
                }
                (Some(key), RequestKind::Cancel) => {
                    drop(self.cancel(node, &Caller::Operator, &key.id))
                }
                (Some(key), _) => self.retry_now(node, &key),
                (None, _) => {}
            }
        } else if kind == RequestKind::Fill {
            self.fill_a_disk(node);
        } else if kind == RequestKind::Sequence {
            self.start_sequence(node);
        } else if let Some(request) = self.request_for(node, kind) {
            if !request.is_repair() && self.chance(self.scenario.framework_share) {
                self.order(request);
            } else {
                self.ask(node, request);
            }
        }
    }

    pub(super) fn any<R: Record, T>(&mut self, pick: impl FnMut(&R) -> Option<T>) -> Option<T> {
        let candidates: Vec<T> = self.store.rows().filter_map(pick).collect();
        self.rng.choice(candidates)
    }

    pub(super) fn any_asset(&mut self) -> Option<(AssetKind, AssetName)> {
        self.any(|asset: &Asset| Some((asset.at.kind.for_users(), asset.at.name.clone())))
    }

    pub(super) fn any_disk(&mut self) -> Option<AssetName> {
        self.any(|asset: &Asset| (asset.at.kind == AssetKind::Disk).then(|| asset.at.name.clone()))
    }

    fn any_absent_member(&mut self) -> Option<MemberName> {
        self.any(|it: &Member| (it.state != MemberState::Active).then(|| it.name.clone()))
    }

    /// Anything in the node's plugin, whether or not it is ours.
    pub(super) fn any_object(&mut self, node: usize) -> Option<(AssetKind, BackendId)> {
        let (id, made) = self.rng.choice(Vec::from_iter(
            self.backend
                .seen_from(node)
                .filter(|(_, it)| it.kind != AssetKind::Group && it.group.is_none()),
        ))?;
        Some((made.kind, id.clone()))
    }

    fn request_for(&mut self, node: usize, kind: RequestKind) -> Option<Request> {
        let new_name = one_of(&mut self.rng, ["a", "b", "c"]);
        let holder = one_of(&mut self.rng, ["x", "y"]);
        let heads = self.rng.bool();
        Some(match kind {
            RequestKind::Create => {
                let mut request = create_disk(new_name);
                request.choice.profile = heads.then(|| name(one_of(&mut self.rng, MODES)));
                Request::CreateDisk(request)
            }
            RequestKind::Scratch => Request::CreateScratchDisk(create_disk(new_name)),
            RequestKind::Detach => {
                let member = self.any_absent_member()?;
                let name = self.any(|p: &Publication| (p.member == member).then_some(p.disk))?;
                let name = rules::name(&self.store, name).name;
                let force = self.chance(20);
                Request::DetachDisk {
                    name,
                    member,
                    force,
                }
            }
            RequestKind::Remove => Request::RemoveMember {
                name: self.any_absent_member()?,
            },
            RequestKind::Copy => Request::CreateDisk(CreateDisk {
                size: None,
                source: Some(self.any_asset()?),
                ..create_disk(new_name)
            }),
            RequestKind::Snapshot => Request::CreateSnapshot {
                name: name(new_name),
                disk: self.any_disk()?,
                parameters: Map::new(),
            },
            RequestKind::Destroy => match self.any_asset()? {
                (AssetKind::Disk, name) => destroy_disk(name, self.chance(25)),
                (_, name) => Request::DestroySnapshot { name },
            },
            RequestKind::Forget => match self.any_asset()? {
                (AssetKind::Disk, name) => Request::ForgetDisk { name },
                (_, name) => Request::ForgetSnapshot { name },
            },
            RequestKind::Publish => Request::PublishDisk(PublishDisk {
                read_only: self.chance(15),
                terms: Terms {
                    at: self.chance(35).then(|| name(format!("/srv/{new_name}"))),
                    ..Terms::default()
                },
                hold_kind: if heads {
                    HoldKind::Lasting
                } else {
                    HoldKind::Counted
                },
                ..publish(self.any_disk()?.as_str(), holder)
            }),
            RequestKind::Unpublish | RequestKind::Force => {
                let (disk, member) =
                    self.any(|p: &Publication| Some((p.disk, p.member.clone())))?;
                if self.scenario.interferences > 0 && self.rng.bool() {
                    self.keep_open(&disk);
                }
                let disk = rules::name(&self.store, disk).name;
                let release = match (kind, heads) {
                    (RequestKind::Force, _) => Release::Force,
                    (_, true) => Release::Once,
                    (_, false) => Release::All,
                };
                Request::UnpublishDisk {
                    name: disk,
                    holder: name(holder),
                    release,
                    member: Some(member).filter(|_| self.chance(70)),
                }
            }
            RequestKind::Expand => Request::ExpandDisk {
                name: self.any_disk()?,
                size: gibibytes(self.rng.u64(1..6)),
                is_relative: self.chance(25),
            },
            RequestKind::Label => Request::LabelDisk {
                name: self.any_disk()?,
                set: [(holder.to_owned(), new_name.to_owned())].into(),
                remove: heads.then(|| "x".to_owned()).into_iter().collect(),
            },
            RequestKind::Modify => Request::ModifyDisk {
                name: self.any_disk()?,
                parameters: [("tier".to_owned(), new_name.to_owned())].into(),
            },
            RequestKind::Protect => match (self.any_asset()?, self.chance(25)) {
                ((AssetKind::Disk, name), true) => Request::ProtectDisk { name },
                ((AssetKind::Disk, name), false) => Request::UnprotectDisk { name },
                ((_, name), true) => Request::ProtectSnapshot { name },
                ((_, name), false) => Request::UnprotectSnapshot { name },
            },
            RequestKind::Adopt => {
                let (kind, volume_id) = self.any_object(node)?;
                let site = self.machines[node].site.clone();
                let is_here = |it: &&Asset| it.at.kind == AssetKind::Disk && it.site == site;
                match kind {
                    AssetKind::Disk => Request::AdoptDisk(AdoptDisk::new(
                        name(new_name),
                        volume_id,
                        Choice::default(),
                    )),
                    AssetKind::Snapshot | AssetKind::Group => {
                        Request::AdoptSnapshot(AdoptSnapshot {
                            disk: self.any(|it: &Asset| {
                                (heads && is_here(&it)).then(|| it.at.name.clone())
                            }),
                            name: name(new_name),
                            snapshot_id: volume_id,
                            choice: Choice::default(),
                            size: None,
                        })
                    }
                }
            }
            RequestKind::Untracked => {
                let ((kind, id), plugin) = (self.any_object(node)?, None);
                match (Untracked { plugin, kind, id }, self.chance(75)) {
                    (untracked, true) => Request::DeleteUntracked(untracked),
                    (untracked, false) => Request::IgnoreUntracked(untracked),
                }
            }
            RequestKind::Leftover => self.leftover_repair()?,
            RequestKind::Rename
            | RequestKind::Restore
            | RequestKind::Move
            | RequestKind::Export
            | RequestKind::Import
            | RequestKind::Trash
            | RequestKind::Group => self.data_request(kind, new_name)?,
            RequestKind::Pause if heads => Request::PausePlugin { name: plugin() },
            RequestKind::Pause => Request::ResumePlugin { name: plugin() },
            RequestKind::Retire => Request::RetireFramework {
                name: name(FRAMEWORK),
            },
            RequestKind::Cancel
            | RequestKind::Retry
            | RequestKind::Sequence
            | RequestKind::Fill => return None,
        })
    }

    fn leftover_repair(&mut self) -> Option<Request> {
        let (id, csi_name): (IntentId, _) = self
            .any(|intent: &Intent| Some((intent.id, intent.leftover()?.order.csi_name.clone())))?;
        Some(match (self.rng.u8(..3), self.backend.id_of(&csi_name)) {
            (0, Some(found)) => Request::SettleLeftover { id, found },
            (1, _) => Request::DismissLeftover { id },
            _ => Request::RetryLeftover { id },
        })
    }

    /// An operator's request, under a new id. `None` if it was not accepted.
    pub fn ask(&mut self, node: usize, request: Request) -> Option<Arc<Operation>> {
        let submission = Submission {
            requested_by: Text::new("the operator"),
            caller: Caller::Operator,
            id: name(format!("op{}", self.next_serial())),
            request,
        };
        self.submit(node, &submission).ok()
    }

    pub fn submit(&mut self, node: usize, submission: &Submission) -> Result<Arc<Operation>> {
        trace!(
            self,
            "node-{node} is asked {}: {}",
            submission.id,
            json(&submission.request)
        );
        if self.is_mutant(Mutant::DestroyIgnoresHolders)
            && matches!(submission.request, Request::DestroyDisk { .. })
        {
            self.store.hidden = Some(Publication::TABLE);
        }
        let mut uncommitted = None;
        let accepted = self.transact(node, |tx, env| {
            let accepted = rules::accept(tx, env, submission)?;
            uncommitted = Some(accepted.operation.clone());
            Ok(accepted)
        });
        let operation = match (accepted, uncommitted) {
            (Ok(accepted), _) => {
                if let Some(next) = accepted.next {
                    let (id, begun) = (next.intent.id, Ok(Some(next)));
                    self.report_to_worker(node, id, rules::worker::Event::Committed(begun));
                }
                if submission.request.has_steps() {
                    self.advance_soon(node, accepted.operation.key.clone());
                }
                accepted.operation
            }
            (Err(_), Some(operation)) if self.is_mutant(Mutant::AcceptsBeforeCommit) => operation,
            (Err(error), _) => return self.refused(error),
        };
        if self.store.row::<Operation>(&operation.key()).is_none() {
            let detail = format!("{} was accepted, and is not on record", operation.key);
            self.violate(Guarantee::NoLostAnswer, detail);
        }
        let (id, answer) = (&submission.id, &operation.key.id);
        if id != answer {
            self.reach("request", "joined another");
            if let Request::DetachDisk { force: true, .. } = submission.request {
                self.oracle.force(operation.backend_id.clone());
            }
        }
        let earlier = self.oracle.bound.insert(id.clone(), answer.clone());
        if let Some(earlier) = earlier.filter(|earlier| earlier != answer) {
            let detail = format!("id {id} stood for {earlier}, and now for {answer}");
            self.violate(Guarantee::NoLostAnswer, detail);
        }
        Ok(operation)
    }

    pub fn cancel(&mut self, node: usize, caller: &Caller, id: &OperationId) -> Result<Operation> {
        trace!(self, "node-{node} is asked to cancel {id}");
        self.transact(node, |tx, env| rules::cancel(tx, env, caller, id))
            .or_else(|error| self.refused(error))
    }

    pub fn retry_now(&mut self, node: usize, key: &OperationKey) {
        trace!(self, "node-{node} is asked to retry {key}");
        let caller = key.framework.clone().map_or(Caller::Operator, |framework| {
            Caller::Framework(Leader {
                framework,
                epoch: 0,
            })
        });
        let retried = self.transact(node, |tx, env| rules::retry(tx, env, &caller, &key.id));
        drop(retried.or_else(|error| self.refused(error)));
    }

    pub(super) fn refused<T>(&mut self, error: Error) -> Result<T> {
        if let Error::Refused(refusal) = &error {
            trace!(self, "  refused: {refusal}");
            self.reach("refusal", refusal.reason.into());
        }
        Err(error)
    }
}

fn json(request: &Request) -> String {
    serde_json::to_string(request)
        .unwrap_or_default()
        .replace('"', "")
}
