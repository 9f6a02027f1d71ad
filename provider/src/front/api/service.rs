//! The calls of `diskward.v1`. Each checks its message, asks the engine and words the answer.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tonic::{Request, Response, Status};
use uuid::Uuid;

use super::{
    access::{self, Confined, Role},
    errors,
    generated::diskward_server::Diskward,
    lister::Lister,
    live_mounts::LiveMounts,
    places::{Place, Places},
    replies,
    requests::{self, optional},
    streams::{self, Stream},
};
use crate::{
    engine::{Engine, Mode, Recovery},
    front::gate::{Gate, Shared},
    model::{
        Asset, AssetName, FrameworkName, Operation, OperationId, OperationKey, Page, PluginName,
        Reason, Refusal, Result, Submission, refuse,
    },
    proto::{self, MAX_RECONCILED_IDS},
};

pub struct Service {
    gate: Arc<Gate>,
    calls: Places,
    streams: Places,
    status: Shared<proto::Status>,
}

type Answer<T> = Result<Response<T>, Status>;

impl Service {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            calls: Places::new("calls"),
            streams: Places::new("streams"),
            status: Shared::default(),
        }
    }

    /// Answers a call that takes an operator, as every call does until it is opened to frameworks.
    async fn answer<M, T, F>(
        &self,
        call: &str,
        request: Request<M>,
        handle: impl FnOnce(Arc<Engine>, M) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.admit(call, access::operator(request), handle).await
    }

    /// Answers a call that a framework's certificate may make, about what is its own.
    async fn answer_confined<M: Confined, T, F>(
        &self,
        call: &str,
        request: Request<M>,
        handle: impl FnOnce(Arc<Engine>, M) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.admit(call, access::confined(request), handle).await
    }

    /// The one way in, so that no refusal goes untyped or unlogged.
    async fn admit<M, T, F>(
        &self,
        call: &str,
        allowed: Result<M, Refusal>,
        handle: impl FnOnce(Arc<Engine>, M) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T>>,
    {
        let answer = async {
            let (message, engine) = (allowed?, self.gate.engine()?);
            let _place = self.calls.reserve(engine.config().catalog.limits.calls)?;
            handle(engine, message).await
        };
        (answer.await.map(Response::new)).map_err(|error| self.refuse(call, &error.into()))
    }

    /// A wait takes a stream's place, and is cut short before it can crowd out the calls that
    /// would end it.
    fn mode(&self, dry_run: bool, wait_ms: u32, limit: u64) -> (Mode, Option<Place>) {
        if dry_run {
            return (Mode::DryRun, None);
        }
        if wait_ms > 0
            && let Ok(place) = self.streams.reserve(limit)
        {
            return (
                Mode::Wait(Duration::from_millis(wait_ms.into())),
                Some(place),
            );
        }
        (Mode::Wait(Duration::ZERO), None)
    }

    fn refuse(&self, call: &str, refusal: &Refusal) -> Status {
        self.gate.refused(call, refusal);
        errors::status(refusal)
    }
}

fn key(reference: &proto::OperationRef) -> Result<OperationKey> {
    Ok(requests::caller(reference.leader.as_ref())?.key(reference.id.parse()?))
}

fn split<T, U>(page: Page<T>, convert: impl FnMut(T) -> U) -> (Vec<U>, String) {
    (
        page.items.into_iter().map(convert).collect(),
        page.next.unwrap_or_default(),
    )
}

fn asset_filter(request: &proto::ListRequest) -> Result<impl Fn(&Asset) -> bool + Clone + use<>> {
    let (plugin, framework) = (
        optional::<PluginName>(&request.plugin)?,
        optional::<FrameworkName>(&request.framework)?,
    );
    let state = request.state();
    Ok(move |asset: &Asset| {
        plugin
            .as_ref()
            .is_none_or(|plugin| *plugin == asset.site.plugin)
            && (framework.is_none() || framework.as_ref() == asset.framework())
            && [
                proto::AssetState::Unspecified,
                replies::asset_state(asset.state),
            ]
            .contains(&state)
    })
}

async fn status(gate: Arc<Gate>) -> proto::Status {
    let mut status = proto::Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        started_at: replies::timestamp(gate.started_at()),
        front_ends: (gate.front_ends().into_iter())
            .map(replies::front_end)
            .collect(),
        ..Default::default()
    };
    match gate.engine() {
        Ok(engine) => {
            let ((plugins, readable), format) = tokio::join!(engine.status(), engine.format());
            status.plugins = plugins.into_iter().map(replies::plugin).collect();
            status.ledger = engine.ledger_location();
            let (format, older) = format.unwrap_or_default();
            status.ledger_format = format;
            status.members_to_upgrade = older.iter().map(ToString::to_string).collect();
            status.member = engine.member().to_string();
            let unwritable = engine
                .ledger_fault()
                .map(|fault| format!("the ledger cannot be written: {fault}"));
            status.not_ready = unwritable.or(readable
                .err()
                .map(|error| format!("the ledger cannot be read: {error}")));
        }
        Err(refusal) => status.not_ready = Some(refusal.to_string()),
    }
    status.healthy = status.not_ready.is_none() && status.plugins.iter().all(|plugin| plugin.up);
    status
}

#[tonic::async_trait]
impl Diskward for Service {
    type FollowOperationStream = Stream<proto::Operation>;
    type SubscribeStream = Stream<proto::Event>;

    async fn submit(&self, request: Request<proto::SubmitRequest>) -> Answer<proto::Operation> {
        let live_mounts = LiveMounts::asked_by(&request);
        let answer = self.answer_confined("Submit", request, async |engine, message| {
            let submission = Submission {
                caller: requests::caller(message.leader.as_ref())?,
                id: optional(&message.id)?
                    .unwrap_or_else(|| OperationId::generated(Uuid::now_v7())),
                request: requests::request(message.request)?,
            };
            let limit = engine.config().catalog.limits.streams;
            let (mode, _place) = self.mode(message.dry_run, message.wait_ms, limit);
            Ok(replies::operation(engine.submit(submission, mode).await?))
        });
        match (answer.await, live_mounts) {
            (Err(status), Some(live_mounts)) => {
                Box::pin(live_mounts.answer(&self.gate, status)).await
            }
            (answer, _) => answer,
        }
    }

    async fn get_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        self.answer_confined("GetOperation", request, async |engine, message| {
            Ok(replies::operation(engine.operation(key(&message)?).await?))
        })
        .await
    }

    async fn follow_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<Self::FollowOperationStream> {
        self.answer_confined("FollowOperation", request, async |engine, message| {
            let place = self
                .streams
                .reserve(engine.config().catalog.limits.streams)?;
            // The id may be an alias, and changes are told under the operation's own.
            let key = engine
                .operation(key(&message)?)
                .await?
                .operation
                .key
                .clone();
            let follower = engine.follow(key.clone());
            let first = replies::operation(engine.operation(key).await?);
            Ok(streams::open(self.gate.clone(), place, first, follower))
        })
        .await
    }

    async fn list_operations(
        &self,
        request: Request<proto::ListOperationsRequest>,
    ) -> Answer<proto::ListOperationsResponse> {
        let lister = Lister::of(&request)?;
        self.answer_confined("ListOperations", request, async |engine, message| {
            let (framework, disk) = (
                optional::<FrameworkName>(&message.framework)?,
                optional::<AssetName>(&message.disk)?,
            );
            let state = message.state();
            let wanted = move |operation: &Operation| {
                (framework.is_none() || framework == operation.key.framework)
                    && (disk.is_none() || disk.as_ref() == operation.disk())
                    && [
                        proto::OperationState::Unspecified,
                        replies::operation_state(operation.state),
                    ]
                    .contains(&state)
            };
            let page = lister
                .page(requests::paging(message.page)?, |at| {
                    engine.operations(None, at, wanted.clone())
                })
                .await?;
            let (operations, next_page_token) = split(page, replies::summary);
            Ok(proto::ListOperationsResponse {
                operations,
                next_page_token,
            })
        })
        .await
    }

    async fn cancel_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        let role = Role::of(&request);
        self.answer_confined("CancelOperation", request, async |engine, message| {
            // Only an operator may cancel for a framework that is retired.
            if role != Role::Operator {
                engine
                    .lead(requests::leader(message.leader.as_ref())?)
                    .await?;
            }
            let caller = requests::caller(message.leader.as_ref())?;
            Ok(replies::operation(
                engine.cancel(caller, message.id.parse()?).await?,
            ))
        })
        .await
    }

    async fn retry_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        self.answer_confined("RetryOperation", request, async |engine, message| {
            let caller = requests::caller(message.leader.as_ref())?;
            Ok(replies::operation(
                engine.retry(caller, message.id.parse()?).await?,
            ))
        })
        .await
    }

    async fn get_disk(&self, request: Request<proto::GetDiskRequest>) -> Answer<proto::Disk> {
        let role = Role::of(&request);
        self.answer_confined("GetDisk", request, async |engine, message| {
            let mut view = engine.disk(message.name.parse()?).await?;
            role.check_sees(&view.disk)?;
            if !view.publications.is_empty() && engine.check_paths(view.disk.at.id).await? {
                view = engine.disk(view.disk.at.name).await?;
            }
            let usage = engine.usage(&view).await.map(replies::usage);
            Ok(proto::Disk {
                usage,
                ..replies::disk(view, &engine.config().catalog)
            })
        })
        .await
    }

    async fn list_disks(
        &self,
        request: Request<proto::ListRequest>,
    ) -> Answer<proto::ListDisksResponse> {
        let lister = Lister::of(&request)?;
        self.answer_confined("ListDisks", request, async |engine, message| {
            let wanted = asset_filter(&message)?;
            let page = lister
                .page(requests::paging(message.page)?, |at| {
                    engine.disks(at, wanted.clone())
                })
                .await?;
            let config = engine.config();
            let (disks, next_page_token) = split(page, |it| replies::disk(it, &config.catalog));
            Ok(proto::ListDisksResponse {
                disks,
                next_page_token,
            })
        })
        .await
    }

    async fn list_snapshots(
        &self,
        request: Request<proto::ListRequest>,
    ) -> Answer<proto::ListSnapshotsResponse> {
        let lister = Lister::of(&request)?;
        self.answer_confined("ListSnapshots", request, async |engine, message| {
            let wanted = asset_filter(&message)?;
            let page = lister
                .page(requests::paging(message.page)?, |at| {
                    engine.snapshots(at, wanted.clone())
                })
                .await?;
            let (snapshots, next_page_token) = split(page, replies::snapshot);
            Ok(proto::ListSnapshotsResponse {
                snapshots,
                next_page_token,
            })
        })
        .await
    }

    async fn list_leftovers(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListLeftoversResponse> {
        let lister = Lister::of(&request)?;
        self.answer("ListLeftovers", request, async |engine, page| {
            let paging = requests::paging(Some(page))?;
            let page = lister.page(paging, |at| engine.leftovers(at)).await?;
            let (leftovers, next_page_token) = split(page, replies::leftover);
            Ok(proto::ListLeftoversResponse {
                leftovers,
                next_page_token,
            })
        })
        .await
    }

    async fn list_pools(
        &self,
        request: Request<proto::ListPoolsRequest>,
    ) -> Answer<proto::ListPoolsResponse> {
        self.answer_confined("ListPools", request, async |engine, _| {
            Ok(proto::ListPoolsResponse {
                pools: engine
                    .pools(None)
                    .await
                    .into_iter()
                    .map(replies::pool)
                    .collect(),
            })
        })
        .await
    }

    async fn get_status(&self, request: Request<proto::GetStatusRequest>) -> Answer<proto::Status> {
        let role = Role::of(&request);
        let confined = role
            .confinement()
            .map_err(|refusal| self.refuse("GetStatus", &refusal))?;
        let gate = self.gate.clone();
        let crashed = || Status::internal("finding the status crashed; this is a bug in diskward");
        let status = (self.status.get(|| status(gate)).await).ok_or_else(crashed)?;
        Ok(Response::new(match confined {
            Some(_) => replies::health_only(status),
            None => status,
        }))
    }

    async fn reconcile(
        &self,
        request: Request<proto::ReconcileRequest>,
    ) -> Answer<proto::ReconcileResponse> {
        self.answer("Reconcile", request, async |engine, message| {
            let reports = engine
                .reconcile(optional(&message.plugin)?.as_ref())
                .await?;
            Ok(proto::ReconcileResponse {
                plugins: reports.into_iter().map(replies::listing).collect(),
            })
        })
        .await
    }

    async fn list_findings(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListFindingsResponse> {
        let lister = Lister::of(&request)?;
        self.answer("ListFindings", request, async |engine, page| {
            let paging = requests::paging(Some(page))?;
            let page = lister.page(paging, |at| engine.problems(at)).await?;
            let mut advice = engine.advice_on(&page.items).await?.into_iter();
            let (findings, next_page_token) = split(page, |problem| {
                replies::advised(replies::problem(problem), advice.next().flatten())
            });
            Ok(proto::ListFindingsResponse {
                findings,
                next_page_token,
            })
        })
        .await
    }

    async fn recover(
        &self,
        request: Request<proto::RecoverRequest>,
    ) -> Answer<proto::RecoverResponse> {
        self.answer("Recover", request, async |engine, message| {
            let how = Recovery {
                dry_run: message.dry_run,
                afresh: message.afresh,
            };
            let (page, waiting) = engine.recover_records(how, &message.page_token).await?;
            let (items, next_page_token) = split(page, replies::recovered);
            Ok(proto::RecoverResponse {
                items,
                next_page_token,
                waiting,
            })
        })
        .await
    }

    async fn identify_mount(
        &self,
        request: Request<proto::IdentifyMountRequest>,
    ) -> Answer<proto::IdentifyMountResponse> {
        self.answer("IdentifyMount", request, async |engine, message| {
            let (dir, disk) = (message.dir.into(), message.disk.parse()?);
            engine.identify_mount(dir, disk, message.dry_run).await?;
            Ok(proto::IdentifyMountResponse {})
        })
        .await
    }

    async fn backup(
        &self,
        request: Request<proto::BackupRequest>,
    ) -> Answer<proto::BackupResponse> {
        self.answer("Backup", request, async |engine, message| {
            let path = message.path;
            let to = PathBuf::from(&path);
            if !to.is_absolute() {
                refuse!(
                    Reason::InvalidArgument,
                    "{path:?} is relative, and the sidecar has another working directory; \
                     give an absolute path"
                );
            }
            let size_bytes = engine.back_up(to).await?;
            Ok(proto::BackupResponse { size_bytes, path })
        })
        .await
    }

    async fn reload(
        &self,
        request: Request<proto::ReloadRequest>,
    ) -> Answer<proto::ReloadResponse> {
        // It takes no place among the calls, since it may be what raises their limit.
        let reloaded = async {
            access::operator(request)?;
            self.gate.engine()?;
            self.gate.reload().await
        };
        (reloaded.await).map_err(|refusal| self.refuse("Reload", &refusal))?;
        Ok(Response::new(proto::ReloadResponse {}))
    }

    async fn move_records(
        &self,
        request: Request<proto::MoveRecordsRequest>,
    ) -> Answer<proto::MoveRecordsResponse> {
        self.answer("MoveRecords", request, async |engine, message| {
            let (plugin, from) = (message.plugin.parse()?, optional(&message.from)?);
            let moved = engine.move_records(plugin, from, message.dry_run).await?;
            Ok(proto::MoveRecordsResponse {
                disks: moved.disks,
                snapshots: moved.snapshots,
                unfinished: moved.unfinished,
                scope: moved.scope.to_owned(),
            })
        })
        .await
    }

    async fn subscribe(
        &self,
        request: Request<proto::SubscribeRequest>,
    ) -> Answer<Self::SubscribeStream> {
        self.answer_confined("Subscribe", request, async |engine, message| {
            let place = self
                .streams
                .reserve(engine.config().catalog.limits.streams)?;
            let subscription = engine
                .subscribe(requests::leader(message.leader.as_ref())?)
                .await?;
            Ok(streams::open(
                self.gate.clone(),
                place,
                streams::subscribed(),
                subscription,
            ))
        })
        .await
    }

    async fn acknowledge(
        &self,
        request: Request<proto::AcknowledgeRequest>,
    ) -> Answer<proto::AcknowledgeResponse> {
        self.answer_confined("Acknowledge", request, async |engine, message| {
            engine
                .acknowledge(
                    requests::leader(message.leader.as_ref())?,
                    message.update_id.parse()?,
                )
                .await?;
            Ok(proto::AcknowledgeResponse {})
        })
        .await
    }

    async fn reconcile_operations(
        &self,
        request: Request<proto::ReconcileOperationsRequest>,
    ) -> Answer<proto::ListOperationsResponse> {
        let lister = Lister::of(&request)?;
        self.answer_confined("ReconcileOperations", request, async |engine, message| {
            let leader = requests::leader(message.leader.as_ref())?;
            if message.ids.len() > MAX_RECONCILED_IDS {
                refuse!(
                    Reason::InvalidArgument,
                    "{} ids were given; ask about at most {MAX_RECONCILED_IDS} at a time",
                    message.ids.len()
                );
            }
            let page = if message.ids.is_empty() {
                engine.lead(leader.clone()).await?;
                let read = |at| engine.operations(Some(leader.framework.clone()), at, |_| true);
                lister.page(requests::paging(message.page)?, read).await?
            } else {
                let ids = message
                    .ids
                    .iter()
                    .map(|id| id.parse())
                    .collect::<Result<_, _>>()?;
                lister.make_way(message.ids.len()).await;
                Page {
                    items: engine.reconcile_operations(leader, ids).await?,
                    next: None,
                }
            };
            let (mut operations, next_page_token) = split(page, replies::summary);
            for (operation, asked) in operations.iter_mut().zip(message.ids) {
                operation.alias = (asked != operation.id).then_some(asked);
            }
            Ok(proto::ListOperationsResponse {
                operations,
                next_page_token,
            })
        })
        .await
    }

    async fn list_members(
        &self,
        request: Request<proto::ListMembersRequest>,
    ) -> Answer<proto::ListMembersResponse> {
        self.answer("ListMembers", request, async |engine, _| {
            let members = engine
                .members()
                .await?
                .into_iter()
                .map(replies::member)
                .collect();
            Ok(proto::ListMembersResponse { members })
        })
        .await
    }

    async fn list_frameworks(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListFrameworksResponse> {
        let lister = Lister::of(&request)?;
        self.answer("ListFrameworks", request, async |engine, page| {
            let paging = requests::paging(Some(page))?;
            let page = lister.page(paging, |at| engine.frameworks(at)).await?;
            let (frameworks, next_page_token) = split(page, replies::framework);
            Ok(proto::ListFrameworksResponse {
                frameworks,
                next_page_token,
            })
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_submission_that_waits_takes_the_place_of_a_stream() {
        let service = Service::new(Arc::new(Gate::new(Arc::default())));
        let _under_way = [service.mode(true, 500, 1), service.mode(false, 0, 1)];
        let waiting = service.mode(false, 500, 1);
        assert!(matches!(waiting, (Mode::Wait(wait), Some(_)) if wait.as_millis() == 500));
        let crowded_out = service.mode(false, 500, 1);
        assert!(matches!(crowded_out, (Mode::Wait(Duration::ZERO), None)));
    }
}
