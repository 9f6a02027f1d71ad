//! The calls that have one answer, and the lists that come in pages.

use std::{pin::Pin, vec};

use super::{Client, Error, link::Retries};
use crate::proto::{
    AcknowledgeRequest, BackupRequest, BackupResponse, ControlPluginRequest, ControlPluginResponse,
    Disk, Finding, Framework, GetDiskRequest, GetPluginLogRequest, GetStatusRequest, HistoryEvent,
    IdentifyMountRequest, Leader, Leftover, ListEventsRequest, ListMembersRequest,
    ListOperationsRequest, ListPoolsRequest, ListProfilesRequest, ListRequest,
    ListSchedulesRequest, Listing, LogLine, MAX_RECONCILED_IDS, Member, MoveRecordsRequest,
    MoveRecordsResponse, Named, Operation, OperationRef, PING, PageRequest, PluginAction, Pool,
    Profile, ReconcileOperationsRequest, ReconcileRequest, RecoverRequest, RecoverResponse,
    ReloadRequest, ReportCopyRequest, ReportCopyResponse, Schedule, Snapshot, Status,
    SubmitRequest, Trashed,
};

/// The future of one retried call to the stub's `$method`.
macro_rules! call {
    ($client:expr, $method:ident, $request:expr) => {
        $client.call($request, |mut stub, request| async move {
            stub.$method(request).await
        })
    };
}

/// The `$items` of every reply to `$method`, whose `$request` is built for each `$page`.
macro_rules! pages {
    ($client:expr, $method:ident, $items:ident, |$page:ident| $request:expr) => {{
        let client = $client.clone();
        Pages::new(move |$page| {
            let (client, request) = (client.clone(), $request);
            Box::pin(async move {
                let reply = call!(client, $method, request).await?;
                Ok((reply.$items, reply.next_page_token))
            })
        })
    }};
}

impl Client {
    /// Starts an operation, and returns it once it is on disk.
    ///
    /// An empty id is generated before the first send, so every retry joins the same operation.
    /// A caller that must survive its own crash chooses and stores the id itself.
    pub async fn submit(&self, mut request: SubmitRequest) -> Result<Operation, Error> {
        if request.id.is_empty() {
            request.id = self.new_id().to_string();
        }
        // Ask something harmless first, so that a wrong address is not reported as unconfirmed.
        if !self.has_answered()
            && let Err(error @ Error::Unreachable { .. }) =
                Box::pin(self.attempt(self.stub().get_status(ping()))).await
        {
            return Err(error);
        }
        let mut retries = Retries::new();
        let mut may_be_accepted = false;
        loop {
            let error = match self.attempt_submit(request.clone()).await {
                Err(error) if error.is_transient() => error,
                answer => return answer,
            };
            may_be_accepted |= matches!(error, Error::Unreachable { .. }) && !request.dry_run;
            if self.worth_retrying(&error, &mut retries) {
                self.back_off(error, &mut retries).await;
            } else if may_be_accepted {
                return Err(Error::Unconfirmed {
                    id: request.id,
                    last: Box::new(error),
                });
            } else {
                return Err(error);
            }
        }
    }

    /// An operation as it is now, with its history.
    pub async fn operation(&self, operation: OperationRef) -> Result<Operation, Error> {
        call!(self, get_operation, operation).await
    }

    /// Operations, newest first.
    pub fn operations(&self, filter: ListOperationsRequest) -> Pages<Operation> {
        pages!(self, list_operations, operations, |page| {
            ListOperationsRequest {
                page: Some(page),
                ..filter.clone()
            }
        })
    }

    /// Cancels an operation, unless it is too late.
    pub async fn cancel(&self, operation: OperationRef) -> Result<Operation, Error> {
        call!(self, cancel_operation, operation).await
    }

    /// Brings an operation's next attempt forward.
    pub async fn retry(&self, operation: OperationRef) -> Result<Operation, Error> {
        call!(self, retry_operation, operation).await
    }

    /// One disk, with its usage if it is published.
    pub async fn disk(&self, name: &str) -> Result<Disk, Error> {
        self.get_disk(name, false).await
    }

    /// As [`Self::disk`], and with the names of its snapshots.
    pub async fn disk_with_snapshots(&self, name: &str) -> Result<Disk, Error> {
        self.get_disk(name, true).await
    }

    async fn get_disk(&self, name: &str, with_snapshots: bool) -> Result<Disk, Error> {
        let name = name.to_owned();
        call!(
            self,
            get_disk,
            GetDiskRequest {
                name,
                with_snapshots
            }
        )
        .await
    }

    /// One snapshot.
    pub async fn snapshot(&self, name: &str) -> Result<Snapshot, Error> {
        let name = name.to_owned();
        call!(self, get_snapshot, Named { name }).await
    }

    /// The profiles of the sidecar's configuration.
    pub async fn profiles(&self) -> Result<Vec<Profile>, Error> {
        Ok(call!(self, list_profiles, ListProfilesRequest {})
            .await?
            .profiles)
    }

    /// The history, oldest first.
    pub fn events(&self, filter: ListEventsRequest) -> Pages<HistoryEvent> {
        pages!(self, list_events, events, |page| ListEventsRequest {
            page: Some(page),
            ..filter.clone()
        })
    }

    /// The disks that match `filter`.
    pub fn disks(&self, filter: ListRequest) -> Pages<Disk> {
        pages!(self, list_disks, disks, |page| ListRequest {
            page: Some(page),
            ..filter.clone()
        })
    }

    /// The snapshots that match `filter`.
    pub fn snapshots(&self, filter: ListRequest) -> Pages<Snapshot> {
        pages!(self, list_snapshots, snapshots, |page| ListRequest {
            page: Some(page),
            ..filter.clone()
        })
    }

    /// What is in the trash and matches `filter`.
    pub fn trash(&self, filter: ListRequest) -> Pages<Trashed> {
        pages!(self, list_trash, items, |page| ListRequest {
            page: Some(page),
            ..filter.clone()
        })
    }

    /// The snapshot schedules of the sidecar's configuration, and how each is doing.
    pub async fn schedules(&self) -> Result<Vec<Schedule>, Error> {
        Ok(call!(self, list_schedules, ListSchedulesRequest {})
            .await?
            .schedules)
    }

    /// For the process that makes an export's or an import's copy.
    pub async fn report_copy(
        &self,
        report: ReportCopyRequest,
    ) -> Result<ReportCopyResponse, Error> {
        call!(self, report_copy, report).await
    }

    /// Creates that nobody wants any more, but that may have made something.
    pub fn leftovers(&self) -> Pages<Leftover> {
        pages!(self, list_leftovers, leftovers, |page| page)
    }

    /// What each profile has left.
    pub async fn pools(&self) -> Result<Vec<Pool>, Error> {
        Ok(call!(self, list_pools, ListPoolsRequest {}).await?.pools)
    }

    /// The health of the sidecar and its plugins.
    pub async fn status(&self) -> Result<Status, Error> {
        call!(self, get_status, GetStatusRequest {}).await
    }

    /// Compares one plugin, or all, with the records now. [`Self::findings`] has the differences.
    pub async fn reconcile(&self, plugin: Option<&str>) -> Result<Vec<Listing>, Error> {
        let plugin = plugin.unwrap_or_default().to_owned();
        let reply = call!(self, reconcile, ReconcileRequest { plugin }).await?;
        Ok(reply.plugins)
    }

    /// The differences that the latest reconciliations found.
    pub fn findings(&self) -> Pages<Finding> {
        pages!(self, list_findings, findings, |page| page)
    }

    /// One page of bringing back the records that the ledger has lost.
    pub async fn recover(&self, request: RecoverRequest) -> Result<RecoverResponse, Error> {
        call!(self, recover, request).await
    }

    /// Says which disk a stray mount of an unknown volume is.
    pub async fn identify_mount(&self, request: IdentifyMountRequest) -> Result<(), Error> {
        call!(self, identify_mount, request).await.map(drop)
    }

    /// Copies the ledger to a new file, by its absolute path on the sidecar's machine.
    pub async fn backup(&self, path: &str) -> Result<BackupResponse, Error> {
        let path = path.to_owned();
        call!(self, backup, BackupRequest { path }).await
    }

    /// Has the sidecar read its configuration again. An error means that it kept the old one.
    pub async fn reload(&self) -> Result<(), Error> {
        call!(self, reload, ReloadRequest {}).await.map(drop)
    }

    /// Moves the records that a plugin has under an earlier name or scope to its present ones.
    pub async fn move_records(
        &self,
        request: MoveRecordsRequest,
    ) -> Result<MoveRecordsResponse, Error> {
        call!(self, move_records, request).await
    }

    /// Stops, starts or restarts a supervised plugin. It does not wait for a new process to be up.
    pub async fn control_plugin(
        &self,
        plugin: &str,
        action: PluginAction,
    ) -> Result<ControlPluginResponse, Error> {
        let (plugin, action) = (plugin.to_owned(), action.into());
        call!(
            self,
            control_plugin,
            ControlPluginRequest { plugin, action }
        )
        .await
    }

    /// A supervised plugin's latest output, or as much of it as came `after` a line.
    pub async fn plugin_log(
        &self,
        plugin: &str,
        after: Option<&LogLine>,
    ) -> Result<Vec<LogLine>, Error> {
        let (plugin, after) = (plugin.to_owned(), after.and_then(|line| line.at));
        let reply = call!(self, get_plugin_log, GetPluginLogRequest { plugin, after });
        Ok(reply.await?.lines)
    }

    /// Stops the delivery of a status update. Do it only once the update has been acted on.
    pub async fn acknowledge(&self, leader: &Leader, update_id: &str) -> Result<(), Error> {
        let request = AcknowledgeRequest {
            leader: Some(leader.clone()),
            update_id: update_id.to_owned(),
        };
        call!(self, acknowledge, request).await.map(drop)
    }

    /// The latest state of the given operations, or with no ids, of all the framework's.
    /// An id that the sidecar never saw is dropped, and can then no longer be submitted.
    pub async fn reconcile_operations(
        &self,
        leader: &Leader,
        ids: &[String],
    ) -> Result<Vec<Operation>, Error> {
        let ask = |ids: &[String]| {
            let (leader, ids) = (leader.clone(), ids.to_vec());
            pages!(self, reconcile_operations, operations, |page| {
                ReconcileOperationsRequest {
                    leader: Some(leader.clone()),
                    ids: ids.clone(),
                    page: Some(page),
                }
            })
        };
        if ids.is_empty() {
            return ask(ids).all().await;
        }
        let mut operations = Vec::with_capacity(ids.len());
        for ids in ids.chunks(MAX_RECONCILED_IDS) {
            operations.extend(ask(ids).all().await?);
        }
        Ok(operations)
    }

    /// The members of the cluster. A standalone sidecar lists itself.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        let reply = call!(self, list_members, ListMembersRequest {}).await?;
        Ok(reply.members)
    }

    /// Every framework that the sidecar has seen.
    pub fn frameworks(&self) -> Pages<Framework> {
        pages!(self, list_frameworks, frameworks, |page| page)
    }
}

/// A page's items, and the token of the next.
type Page<T> = Pin<Box<dyn Future<Output = Result<(Vec<T>, String), Error>> + Send>>;

/// A list that fetches its pages as they are needed.
#[must_use = "nothing is fetched until the list is read"]
#[derive(derive_more::Debug)]
#[debug("Pages {{ token: {token:?}, .. }}")]
pub struct Pages<T> {
    fetch: Box<dyn Fn(PageRequest) -> Page<T> + Send + Sync>,
    items: vec::IntoIter<T>,
    /// `None` after the last page.
    token: Option<String>,
}

impl<T> Pages<T> {
    fn new(fetch: impl Fn(PageRequest) -> Page<T> + Send + Sync + 'static) -> Self {
        Self {
            fetch: Box::new(fetch),
            items: Vec::new().into_iter(),
            token: Some(String::new()),
        }
    }

    /// The next item, or `None` at the end. After an error it asks for the same page again.
    pub async fn next(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(item) = self.items.next() {
                return Ok(Some(item));
            }
            let Some(page_token) = self.token.clone() else {
                return Ok(None);
            };
            let (items, token) = (self.fetch)(PageRequest {
                page_token,
                page_size: 0,
            })
            .await?;
            self.items = items.into_iter();
            self.token = (!token.is_empty()).then_some(token);
        }
    }

    /// Every remaining item.
    pub async fn all(mut self) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        while let Some(item) = self.next().await? {
            all.push(item);
        }
        Ok(all)
    }
}

fn ping() -> tonic::Request<GetStatusRequest> {
    let mut request = tonic::Request::new(GetStatusRequest {});
    let yes = tonic::metadata::MetadataValue::from_static("1");
    request.metadata_mut().insert(PING, yes);
    request
}
