//! The calls of `diskward.v1`. Each checks its message, asks the engine and builds the reply.
//! The router logs whatever they refuse.

use std::{path::PathBuf, sync::Arc};

use tonic::{Request, Response, Status, Streaming};

use super::{
    access::{self, Role},
    filters,
    generated::diskward_server::Diskward,
    identity::Identity,
    pager::Pager,
    replies,
    requests::{self, optional},
    slots::{Slot, Slots},
    status::status,
    streams::{self, Stream},
    submit::{Answers, Submitter},
};
use crate::{
    engine::{Engine, Recovery},
    front::gate::Gate,
    model::{AssetName, OperationKey, Page, Reason, Refusal, Result, refuse},
    proto::{self, MAX_RECONCILED_IDS, OperationState},
    support::shared::Shared,
};

/// Each is a copy of the ledger in `state_dir`, for as long as it is being read.
const MAX_BACKUPS: u64 = 2;

pub struct Service {
    gate: Arc<Gate>,
    calls: Slots,
    streams: Slots,
    backups: Slots,
    status: Shared<proto::Status>,
}

type Answer<T> = Result<Response<T>, Status>;

impl Service {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            calls: Slots::new("calls"),
            streams: Slots::new("streams"),
            backups: Slots::new("backups"),
            status: Shared::default(),
        }
    }

    /// Lets in a call that `access` has allowed. Keep the slot until the call ends.
    fn admit<M>(&self, allowed: Result<M, Refusal>) -> Result<(M, Arc<Engine>, Slot), Refusal> {
        let (message, engine) = (allowed?, self.gate.engine()?);
        let slot = self.calls.reserve(engine.config().catalog.limits.calls)?;
        Ok((message, engine, slot))
    }

    fn admit_stream(&self, engine: &Engine) -> Result<Slot, Refusal> {
        self.streams.reserve(engine.config().catalog.limits.streams)
    }

    fn submitter<M>(&self, request: &Request<M>) -> Submitter {
        Submitter::new(request, &self.gate, &self.calls, &self.streams)
    }
}

async fn key(engine: &Engine, reference: &proto::OperationRef) -> Result<OperationKey> {
    let key = requests::caller(reference.leader.as_ref())?.key(reference.id.parse()?);
    match reference.abbreviated {
        true => engine.complete_id(key).await,
        false => Ok(key),
    }
}

/// A page's converted items, and the token for the next page.
fn split<T, U>(page: Page<T>, convert: impl FnMut(T) -> U) -> (Vec<U>, String) {
    let items = page.items.into_iter().map(convert).collect();
    (items, page.next.unwrap_or_default())
}

#[tonic::async_trait]
impl Diskward for Service {
    type FollowOperationStream = Stream<proto::Operation>;
    type ReadBackupStream = Stream<proto::BackupChunk>;
    type SubmitStreamStream = Answers;
    type SubscribeStream = Stream<proto::Event>;

    async fn submit(&self, request: Request<proto::SubmitRequest>) -> Answer<proto::Operation> {
        let submitter = self.submitter(&request);
        Ok(submitter.submit(request.into_inner()).await?.into())
    }

    async fn submit_stream(
        &self,
        request: Request<Streaming<proto::TaggedRequest>>,
    ) -> Answer<Answers> {
        let role = Role::of(&request);
        role.check_may_change().and(role.confinement())?;
        let peer = request.extensions().get().cloned();
        let peer = peer.ok_or_else(|| Status::internal("the connection is unknown"))?;
        Ok(self
            .submitter(&request)
            .serve(peer, request.into_inner())
            .into())
    }

    async fn get_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        Ok(replies::operation(engine.operation(key(&engine, &message).await?).await?).into())
    }

    async fn follow_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<Self::FollowOperationStream> {
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let slot = self.admit_stream(&engine)?;
        // The id may be an alias, and changes are reported under the operation's own.
        let found = engine
            .operation(key(&engine, &message).await?)
            .await?
            .operation;
        let mut follower = engine.follow(found.key.clone());
        let first = replies::operation(follower.first().await?);
        Ok(streams::open(self.gate.clone(), slot, first, follower).into())
    }

    async fn list_operations(
        &self,
        request: Request<proto::ListOperationsRequest>,
    ) -> Answer<proto::ListOperationsResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let wanted = filters::operations(&message)?;
        let page = match message.state() {
            OperationState::Pending => {
                pager
                    .page(message.page, |at| engine.pending(at, wanted.clone()))
                    .await?
            }
            _ => {
                pager
                    .page(message.page, |at| {
                        engine.operations(None, at, wanted.clone())
                    })
                    .await?
            }
        };
        let (operations, next_page_token) = split(page, replies::summary);
        Ok(Response::new(proto::ListOperationsResponse {
            operations,
            next_page_token,
        }))
    }

    async fn cancel_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        let role = Role::of(&request);
        let (message, engine, _slot) = self.admit(access::confined(request))?;
        let leader = message.leader.as_ref();
        // Only an operator may cancel for a framework that is retired.
        if role != Role::Operator {
            engine.lead(requests::leader(leader)?).await?;
        }
        let (caller, id) = (requests::caller(leader)?, key(&engine, &message).await?.id);
        Ok(replies::operation(engine.cancel(caller, id).await?).into())
    }

    async fn retry_operation(
        &self,
        request: Request<proto::OperationRef>,
    ) -> Answer<proto::Operation> {
        let (message, engine, _slot) = self.admit(access::confined(request))?;
        let caller = requests::caller(message.leader.as_ref())?;
        Ok(replies::operation(
            engine
                .retry(caller, key(&engine, &message).await?.id)
                .await?,
        )
        .into())
    }

    async fn report_copy(
        &self,
        request: Request<proto::ReportCopyRequest>,
    ) -> Answer<proto::ReportCopyResponse> {
        let identity = Identity::of(&request);
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let report = requests::copy_report(&message, identity.copier()?);
        let whole = key(&engine, &message.operation.unwrap_or_default()).await?;
        Ok(replies::copy_place(engine.report_copy(whole, report).await?).into())
    }

    async fn list_trash(
        &self,
        request: Request<proto::ListRequest>,
    ) -> Answer<proto::ListTrashResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let wanted = filters::assets(&message)?;
        let page = pager
            .page(message.page, |at| engine.trash(at, wanted.clone()))
            .await?;
        let (items, next_page_token) = split(page, replies::trashed);
        Ok(proto::ListTrashResponse {
            items,
            next_page_token,
        }
        .into())
    }

    async fn list_schedules(
        &self,
        request: Request<proto::ListSchedulesRequest>,
    ) -> Answer<proto::ListSchedulesResponse> {
        let (_, engine, _slot) = self.admit(access::observer(request))?;
        let schedules = engine
            .schedules()
            .await?
            .into_iter()
            .map(replies::schedule)
            .collect();
        Ok(proto::ListSchedulesResponse { schedules }.into())
    }

    async fn get_disk(&self, request: Request<proto::GetDiskRequest>) -> Answer<proto::Disk> {
        let role = Role::of(&request);
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let mut view = engine.disk(message.name.parse()?).await?;
        role.check_sees(&view.disk)?;
        if !view.publications.is_empty() && engine.check_paths(view.disk.at.id).await? {
            view = engine.disk(view.disk.at.name).await?;
        }
        let reading = engine
            .readings(std::slice::from_ref(&view), true)
            .await
            .pop()
            .flatten();
        let snapshots = match message.with_snapshots {
            true => engine.snapshots_of(&view.disk).await?,
            false => Vec::new(),
        };
        let snapshots = snapshots.iter().map(ToString::to_string).collect();
        let disk = replies::disk(view, reading, &engine.config().catalog);
        Ok(proto::Disk { snapshots, ..disk }.into())
    }

    async fn get_snapshot(&self, request: Request<proto::Named>) -> Answer<proto::Snapshot> {
        let role = Role::of(&request);
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let view = engine.snapshot(message.name.parse()?).await?;
        role.check_sees(&view.snapshot)?;
        Ok(replies::snapshot(view).into())
    }

    async fn list_profiles(
        &self,
        request: Request<proto::ListProfilesRequest>,
    ) -> Answer<proto::ListProfilesResponse> {
        let (_, engine, _slot) = self.admit(access::observer(request))?;
        let profiles = engine
            .config()
            .catalog
            .profiles
            .iter()
            .map(replies::profile)
            .collect();
        Ok(proto::ListProfilesResponse { profiles }.into())
    }

    async fn list_events(
        &self,
        request: Request<proto::ListEventsRequest>,
    ) -> Answer<proto::ListEventsResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::observer(request))?;
        let wanted = filters::events(&message)?;
        let page = pager
            .page(message.page, |at| engine.events(wanted.clone(), at))
            .await?;
        let (events, next_page_token) = split(page, replies::event);
        Ok(proto::ListEventsResponse {
            events,
            next_page_token,
        }
        .into())
    }

    async fn list_disks(
        &self,
        request: Request<proto::ListRequest>,
    ) -> Answer<proto::ListDisksResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let wanted = filters::assets(&message)?;
        let read = |at| engine.disks(at, wanted.clone());
        let page = pager.page(message.page, read).await?;
        let config = engine.config();
        let mut readings = match message.with_usage {
            true => engine.readings(&page.items, false).await.into_iter(),
            false => Default::default(),
        };
        let (disks, next_page_token) = split(page, |it| {
            replies::disk(it, readings.next().flatten(), &config.catalog)
        });
        Ok(Response::new(proto::ListDisksResponse {
            disks,
            next_page_token,
        }))
    }

    async fn list_snapshots(
        &self,
        request: Request<proto::ListRequest>,
    ) -> Answer<proto::ListSnapshotsResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::reader(request))?;
        let wanted = filters::assets(&message)?;
        let read = |at| engine.snapshots(at, wanted.clone());
        let page = pager.page(message.page, read).await?;
        let (mut snapshots, next_page_token) = split(page, replies::snapshot);
        let disk = optional::<AssetName>(&message.disk)?;
        snapshots.retain(|it| disk.as_ref().is_none_or(|disk| disk.as_str() == it.disk));
        Ok(Response::new(proto::ListSnapshotsResponse {
            snapshots,
            next_page_token,
        }))
    }

    async fn list_leftovers(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListLeftoversResponse> {
        let pager = Pager::of(&request)?;
        let (page, engine, _slot) = self.admit(access::observer(request))?;
        let page = pager.page(Some(page), |at| engine.leftovers(at)).await?;
        let (leftovers, next_page_token) = split(page, replies::leftover);
        Ok(Response::new(proto::ListLeftoversResponse {
            leftovers,
            next_page_token,
        }))
    }

    async fn list_pools(
        &self,
        request: Request<proto::ListPoolsRequest>,
    ) -> Answer<proto::ListPoolsResponse> {
        let (_, engine, _slot) = self.admit(access::reader(request))?;
        let pools = engine.pools(None).await;
        let pools = pools.into_iter().map(replies::pool).collect();
        Ok(proto::ListPoolsResponse { pools }.into())
    }

    async fn get_status(&self, request: Request<proto::GetStatusRequest>) -> Answer<proto::Status> {
        let is_framework = Role::of(&request).confinement()?.is_some();
        if request.metadata().contains_key(proto::PING) {
            return Ok(proto::Status::default().into());
        }
        let gate = self.gate.clone();
        let crashed = || Status::internal("finding the status crashed; this is a bug in diskward");
        let status = (self.status.get(|| status(gate)).await).ok_or_else(crashed)?;
        Ok(Response::new(match is_framework {
            true => replies::health_only(status),
            false => status,
        }))
    }

    async fn reconcile(
        &self,
        request: Request<proto::ReconcileRequest>,
    ) -> Answer<proto::ReconcileResponse> {
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let plugin = optional(&message.plugin)?;
        let reports = engine.reconcile(plugin.as_ref()).await?;
        let plugins = reports.into_iter().map(replies::listing).collect();
        Ok(proto::ReconcileResponse { plugins }.into())
    }

    async fn list_findings(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListFindingsResponse> {
        let pager = Pager::of(&request)?;
        let (page, engine, _slot) = self.admit(access::observer(request))?;
        let page = pager.page(Some(page), |at| engine.problems(at)).await?;
        let mut advice = engine.advice_on(&page.items).await?.into_iter();
        let (findings, next_page_token) = split(page, |problem| {
            replies::advised(replies::problem(problem), advice.next().flatten())
        });
        Ok(Response::new(proto::ListFindingsResponse {
            findings,
            next_page_token,
        }))
    }

    async fn recover(
        &self,
        request: Request<proto::RecoverRequest>,
    ) -> Answer<proto::RecoverResponse> {
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let how = Recovery {
            dry_run: message.dry_run,
            afresh: message.afresh,
        };
        let (page, waiting) = engine.recover_records(how, &message.page_token).await?;
        let (items, next_page_token) = split(page, replies::recovered);
        Ok(Response::new(proto::RecoverResponse {
            items,
            next_page_token,
            waiting,
        }))
    }

    async fn identify_mount(
        &self,
        request: Request<proto::IdentifyMountRequest>,
    ) -> Answer<proto::IdentifyMountResponse> {
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let (dir, disk) = (message.dir.into(), message.disk.parse()?);
        engine.identify_mount(dir, disk, message.dry_run).await?;
        Ok(proto::IdentifyMountResponse {}.into())
    }

    async fn backup(
        &self,
        request: Request<proto::BackupRequest>,
    ) -> Answer<proto::BackupResponse> {
        let identity = Identity::of(&request);
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        identity.check_may_write_files(&engine.config())?;
        let path = message.path;
        let to = PathBuf::from(&path);
        if !to.is_absolute() {
            refuse!(
                Reason::InvalidArgument,
                "{path:?} is relative, and the sidecar has another working directory; give an absolute path"
            );
        }
        let size_bytes = engine.back_up(to).await?;
        Ok(proto::BackupResponse { size_bytes, path }.into())
    }

    async fn read_backup(
        &self,
        request: Request<proto::ReadBackupRequest>,
    ) -> Answer<Self::ReadBackupStream> {
        let (_, engine, _slot) = self.admit(access::observer(request))?;
        let busy = |_| {
            Reason::Overloaded.because("other backups are being read; try again when one has ended")
        };
        let slot = self.backups.reserve(MAX_BACKUPS).map_err(busy)?;
        let copy = streams::Backup(engine.back_up_unnamed().await?.into());
        Ok(streams::open(self.gate.clone(), slot, Default::default(), copy).into())
    }

    async fn reload(
        &self,
        request: Request<proto::ReloadRequest>,
    ) -> Answer<proto::ReloadResponse> {
        // It does not count against `limits.calls`, since it may be what raises that limit.
        access::operator(request)?;
        self.gate.engine()?;
        self.gate.reload().await?;
        Ok(proto::ReloadResponse {}.into())
    }

    async fn move_records(
        &self,
        request: Request<proto::MoveRecordsRequest>,
    ) -> Answer<proto::MoveRecordsResponse> {
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let (plugin, from) = (message.plugin.parse()?, optional(&message.from)?);
        let moved = engine.move_records(plugin, from, message.dry_run).await?;
        Ok(Response::new(proto::MoveRecordsResponse {
            disks: moved.disks,
            snapshots: moved.snapshots,
            unfinished: moved.unfinished,
            scope: moved.scope.to_owned(),
        }))
    }

    async fn control_plugin(
        &self,
        request: Request<proto::ControlPluginRequest>,
    ) -> Answer<proto::ControlPluginResponse> {
        let identity = Identity::of(&request);
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let action = requests::plugin_action(message.action())?;
        let broken = engine
            .control_plugin(message.plugin.parse()?, action, identity.name().await)
            .await?;
        let broken_disks = broken.iter().map(ToString::to_string).collect();
        Ok(proto::ControlPluginResponse { broken_disks }.into())
    }

    async fn get_plugin_log(
        &self,
        request: Request<proto::GetPluginLogRequest>,
    ) -> Answer<proto::GetPluginLogResponse> {
        let (message, engine, _slot) = self.admit(access::operator(request))?;
        let after = message.after.and_then(|it| it.try_into().ok());
        let lines = engine.plugin_log(&message.plugin.parse()?, after)?;
        let lines = lines.into_iter().map(replies::log_line).collect();
        Ok(proto::GetPluginLogResponse { lines }.into())
    }

    async fn subscribe(
        &self,
        request: Request<proto::SubscribeRequest>,
    ) -> Answer<Self::SubscribeStream> {
        let (message, engine, _slot) = self.admit(access::confined(request))?;
        let slot = self.admit_stream(&engine)?;
        let leader = requests::leader(message.leader.as_ref())?;
        let updates = engine.subscribe(leader).await?;
        Ok(streams::open(self.gate.clone(), slot, streams::subscribed(), updates).into())
    }

    async fn acknowledge(
        &self,
        request: Request<proto::AcknowledgeRequest>,
    ) -> Answer<proto::AcknowledgeResponse> {
        let (message, engine, _slot) = self.admit(access::confined(request))?;
        let leader = requests::leader(message.leader.as_ref())?;
        let update = message.update_id.parse()?;
        engine.acknowledge(leader, update).await?;
        Ok(proto::AcknowledgeResponse {}.into())
    }

    async fn reconcile_operations(
        &self,
        request: Request<proto::ReconcileOperationsRequest>,
    ) -> Answer<proto::ListOperationsResponse> {
        let pager = Pager::of(&request)?;
        let (message, engine, _slot) = self.admit(access::confined(request))?;
        let leader = requests::leader(message.leader.as_ref())?;
        let count = message.ids.len();
        if count > MAX_RECONCILED_IDS {
            refuse!(
                Reason::InvalidArgument,
                "{count} ids were given; ask about at most {MAX_RECONCILED_IDS} at a time"
            );
        }
        let page = if count == 0 {
            engine.lead(leader.clone()).await?;
            let read = |at| engine.operations(Some(leader.framework.clone()), at, |_| true);
            pager.page(message.page, read).await?
        } else {
            let ids = message.ids.iter().map(|id| id.parse());
            let ids = ids.collect::<Result<_, _>>()?;
            pager.wait_for_permit(count).await;
            let items = engine.reconcile_operations(leader, ids).await?;
            Page { items, next: None }
        };
        let (mut operations, next_page_token) = split(page, replies::summary);
        for (operation, asked) in operations.iter_mut().zip(message.ids) {
            operation.alias = (asked != operation.id).then_some(asked);
        }
        Ok(Response::new(proto::ListOperationsResponse {
            operations,
            next_page_token,
        }))
    }

    async fn list_members(
        &self,
        request: Request<proto::ListMembersRequest>,
    ) -> Answer<proto::ListMembersResponse> {
        let (_, engine, _slot) = self.admit(access::observer(request))?;
        let members = engine.members().await?;
        let members = members.into_iter().map(replies::member).collect();
        Ok(proto::ListMembersResponse { members }.into())
    }

    async fn list_frameworks(
        &self,
        request: Request<proto::PageRequest>,
    ) -> Answer<proto::ListFrameworksResponse> {
        let pager = Pager::of(&request)?;
        let (page, engine, _slot) = self.admit(access::observer(request))?;
        let page = pager.page(Some(page), |at| engine.frameworks(at)).await?;
        let (frameworks, next_page_token) = split(page, replies::framework);
        Ok(Response::new(proto::ListFrameworksResponse {
            frameworks,
            next_page_token,
        }))
    }
}
