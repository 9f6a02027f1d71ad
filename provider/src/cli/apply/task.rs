//! What `apply` does for one disk: compare it, then create or update it.

use serde::Serialize;

use super::plan::{self, Change, Wishes};
use crate::{
    cli::{
        output::{self, phrase},
        wording::Told,
    },
    client::{Client, Error},
    model::Text,
    proto::{
        AssetState, CreateDisk, Disk, Leader, Operation, OperationState, SubmitRequest,
        create_disk::Source, submit_request::Request,
    },
};

/// Stands in for the size of a source that does not exist yet.
const TRIAL_SIZE_BYTES: u64 = 1 << 30;
/// An operation that ends within this needs no call to follow it.
const QUIET_WAIT_MS: u32 = 500;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Created,
    Updated,
    Exists,
    /// Not there, and not submitted.
    Absent,
    /// It has changes to be made, and none is submitted.
    Outdated,
    /// Submitted, or perhaps submitted, and not yet ended.
    Pending,
    /// On record, and not in the file.
    Unlisted,
    Differs,
    Missing,
    Failed,
}

/// How one disk stands.
#[derive(Clone, Serialize)]
pub struct Row {
    pub name: String,
    pub result: Status,
    pub detail: Option<String>,
    pub operation: Option<String>,
    /// What was done besides a create, or is to be.
    pub changes: Vec<String>,
    /// In a dry run: where the work would be, if that is settled.
    pub member: Option<String>,
    /// In a dry run: whether the pool could take what this disk alone needs.
    pub has_room: Option<bool>,
}

impl Row {
    pub fn new(name: String, result: Status, detail: Option<String>) -> Self {
        Self {
            name,
            result,
            detail,
            operation: None,
            changes: Vec::new(),
            member: None,
            has_room: None,
        }
    }

    fn foresee(&mut self, tried: Operation) {
        self.member = self.member.take().or(tried.member);
        self.has_room = self.has_room.or(tried.has_room);
    }
}

/// How far `apply` may go.
#[derive(Clone, Copy)]
pub struct Mode {
    pub update: bool,
    pub dry_run: bool,
}

/// The work for one disk, owned so that it can be spawned.
pub struct Task {
    pub client: Client,
    /// The create's id, if the caller chose one.
    pub id: Option<String>,
    pub leader: Option<Leader>,
    pub create: CreateDisk,
    pub wishes: Wishes,
    /// The member that is being asked, if any mount needs that known.
    pub member: String,
}

impl Task {
    /// Finds out, by dry runs, what applying the entry would do.
    pub async fn compare(self, source_is_listed: bool, mode: Mode) -> Result<Row, Error> {
        // For a new disk this one call says all, and for one that is as it was asked for, half.
        let tried = match self.try_out(Request::CreateDisk(self.create.clone())).await {
            Err(Error::Refused { .. }) => None,
            tried => Some(tried?),
        };
        let would_join = tried.as_ref().is_some_and(|it| it.joins.is_some());
        let tried = tried.filter(|_| !would_join);
        let found = match tried {
            Some(_) => None,
            None => self.find(&self.create.name).await?,
        };
        let Some(disk) = found else {
            let mut row = self.compare_absent(source_is_listed, tried).await?;
            if !mode.dry_run {
                (row.member, row.has_room) = (None, None);
            }
            return Ok(row);
        };
        match disk.state() {
            AssetState::Ready | AssetState::Creating => {}
            AssetState::Missing => {
                let detail = "its plugin no longer has the volume; see `diskward reconcile`";
                return Ok(self.row(Status::Missing, Some(detail.to_owned())));
            }
            state => {
                return Ok(self.row(
                    Status::Differs,
                    Some(format!("the disk is {}", output::word(state))),
                ));
            }
        }
        let refusal = match would_join {
            true => None,
            false => self.why_not_the_same().await?,
        };
        // An adopted or expanded disk may match the file though it came from another request.
        let mut differences = match refusal {
            Some(_) => plan::lasting_differences(&self.create, &disk),
            None => Vec::new(),
        };
        let changes = self.changes(&disk);
        if disk.state() == AssetState::Creating {
            return Ok(self.row(
                if refusal.is_some() {
                    Status::Differs
                } else {
                    Status::Pending
                },
                refusal,
            ));
        }
        if !mode.update {
            differences.extend(changes.iter().map(|it| it.difference.clone()));
        }
        let detail = Some(phrase(differences, "; ")).filter(|it| !it.is_empty());
        let mut row = match (mode.update && !changes.is_empty(), detail) {
            (true, detail) => Row {
                changes: actions(&changes),
                ..self.row(Status::Outdated, detail)
            },
            (false, None) => self.row(Status::Exists, None),
            (false, detail) => self.row(Status::Differs, detail),
        };
        if mode.update {
            self.try_changes(changes, &mut row, mode.dry_run).await?;
        }
        Ok(row)
    }

    /// How the request that made the disk differs. Labels are left to be compared with the disk's.
    async fn why_not_the_same(&self) -> Result<Option<String>, Error> {
        let labels = Default::default();
        match self
            .try_out(Request::CreateDisk(CreateDisk {
                labels,
                ..self.create.clone()
            }))
            .await
        {
            Ok(_) => Ok(None),
            Err(error) if error.code() == "name_taken" => Ok(Some(error.to_string())),
            Err(error) => Err(error),
        }
    }

    /// Fails the row if a change would be refused, so that no mount is taken down for one that
    /// cannot be made. A mistake in the file is an error.
    async fn try_changes(
        &self,
        changes: Vec<Change>,
        row: &mut Row,
        foresees: bool,
    ) -> Result<(), Error> {
        // Each is judged as if those before it had not been made.
        let mut is_behind = row.result == Status::Absent;
        for Change {
            request, action, ..
        } in changes
        {
            let is_publish = matches!(request, Request::PublishDisk(_));
            is_behind |= matches!(request, Request::UnpublishDisk(_));
            if !is_publish && (is_behind || !foresees) {
                continue;
            }
            match self.try_out(request).await {
                Ok(tried) if foresees => row.foresee(tried),
                Ok(_) => {}
                Err(error) if is_behind && matches!(error.code(), "held" | "not_found") => {}
                Err(error @ Error::Refused { .. }) if error.code() != "invalid_argument" => {
                    (row.result, row.detail) =
                        (Status::Failed, Some(format!("cannot {action}: {error}")));
                    row.changes.clear();
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// `tried` is the dry run of its create, if that has succeeded already.
    async fn compare_absent(
        mut self,
        source_is_listed: bool,
        tried: Option<Operation>,
    ) -> Result<Row, Error> {
        let new = Disk {
            name: self.create.name.clone(),
            size_bytes: u64::MAX,
            labels: self.create.labels.clone(),
            ..Disk::default()
        };
        let changes = self.changes(&new);
        let mut row = Row {
            changes: actions(&changes),
            ..self.row(Status::Absent, None)
        };
        self.try_changes(changes, &mut row, false).await?;
        if let Some(tried) = tried {
            row.foresee(tried);
            return Ok(row);
        }
        if let Some(Source::FromDisk(source)) = &self.create.source
            && source_is_listed
            && self
                .find(source)
                .await?
                .is_none_or(|disk| disk.state() == AssetState::Creating)
        {
            // The source comes first; everything else about the clone can be checked now.
            self.create.source = None;
            self.create.size_bytes = self.create.size_bytes.max(TRIAL_SIZE_BYTES);
            // A clone that names no plugin goes to its source's.
            if self.create.plugin.is_empty() && self.create.profile.is_empty() {
                return Ok(row);
            }
        }
        match self.try_out(Request::CreateDisk(self.create.clone())).await {
            // Its source is missing, for example, which is no mistake in the file.
            Err(error) if error.code() == "wrong_state" && self.create.source.is_some() => {
                Ok(self.row(Status::Failed, Some(error.to_string())))
            }
            tried => {
                row.foresee(tried?);
                Ok(row)
            }
        }
    }

    fn changes(&self, disk: &Disk) -> Vec<Change> {
        self.wishes
            .changes(disk, self.create.size_bytes, &self.member)
    }

    /// Does what `planned` says is to be done. `wait` is for the last operation: those before it
    /// are always waited for.
    pub async fn carry_out(self, planned: Row, wait: bool) -> Row {
        let is_new = planned.result != Status::Outdated;
        let mut row = match is_new {
            true => self.create(wait || self.wishes.go_beyond_create()).await,
            // What nothing can change is still a difference afterwards.
            false => self.row(
                if planned.detail.is_some() {
                    Status::Differs
                } else {
                    Status::Updated
                },
                planned.detail,
            ),
        };
        if is_new && (row.result != Status::Created || !self.wishes.go_beyond_create()) {
            return row;
        }
        let disk = match Box::pin(self.client.disk(&self.create.name)).await {
            Ok(disk) => disk,
            Err(error) => return self.unfinished(&error, Status::Outdated),
        };
        // A driver may report less than it was asked for, and that is no reason to expand a new disk.
        let size_bytes = if is_new { 0 } else { self.create.size_bytes };
        let mut changes = self
            .wishes
            .changes(&disk, size_bytes, &self.member)
            .into_iter()
            .peekable();
        while let Some(change) = changes.next() {
            let ended = self
                .perform(
                    String::new(),
                    change.request,
                    wait || changes.peek().is_some(),
                )
                .await;
            let step = match ended {
                Ok(operation) => self.outcome(operation, row.result),
                Err(error) => self.unfinished(&error, Status::Outdated),
            };
            if step.result != row.result {
                let detail = step
                    .detail
                    .map(|why| format!("cannot {}: {why}", change.action));
                return Row {
                    detail,
                    changes: row.changes,
                    ..step
                };
            }
            row.changes.push(change.action);
            row.operation = row.operation.or(step.operation);
            row.detail = Some(phrase(row.detail.into_iter().chain(step.detail), "; "))
                .filter(|it| !it.is_empty());
        }
        row
    }

    /// Creates the disk, or joins the create that an earlier run began.
    async fn create(&self, wait: bool) -> Row {
        let request = Request::CreateDisk(self.create.clone());
        let row = match self
            .perform(self.id.clone().unwrap_or_default(), request, wait)
            .await
        {
            Ok(operation) => self.outcome(operation, Status::Created),
            Err(error) => return self.unfinished(&error, Status::Absent),
        };
        // A chosen id may join a create whose disk has been destroyed since.
        if row.result == Status::Created
            && self.id.is_some()
            && matches!(self.find(&self.create.name).await, Ok(None))
        {
            let id = output::optional(&row.operation);
            let detail = Some(format!(
                "operation {id} created it, but it is gone now; use another --id"
            ));
            return Row {
                result: Status::Failed,
                detail,
                ..row
            };
        }
        row
    }

    fn outcome(&self, operation: Operation, success: Status) -> Row {
        let (result, detail) = match operation.state() {
            OperationState::Finished => (
                success,
                operation.message.filter(|_| operation.path.is_some()),
            ),
            OperationState::Pending => (Status::Pending, None),
            state => (
                Status::Failed,
                operation
                    .message
                    .or(operation.last_error)
                    .or(Some(output::word(state))),
            ),
        };
        Row {
            operation: Some(operation.id),
            ..self.row(result, detail)
        }
    }

    /// `unsent` is for a request that the sidecar is known not to have taken.
    fn unfinished(&self, error: &Error, unsent: Status) -> Row {
        let status = match error {
            Error::Unconfirmed { .. } => Status::Pending,
            _ if error.is_transient() => unsent,
            _ => Status::Failed,
        };
        self.row(status, Some(error.to_string()))
    }

    /// Reports progress if the operation takes long or an attempt fails.
    async fn perform(&self, id: String, request: Request, wait: bool) -> Result<Operation, Error> {
        let mut operation = self
            .client
            .submit(SubmitRequest {
                id,
                wait_ms: if wait { QUIET_WAIT_MS } else { 0 },
                ..self.submission(request)
            })
            .await?;
        let mut following = self.client.follow((&operation).into());
        let (mut told, mut is_first) = (Told::default(), true);
        while wait
            && operation.state() == OperationState::Pending
            && let Some(latest) = Box::pin(following.next()).await?
        {
            let is_heartbeat = latest == operation && !is_first;
            (operation, is_first) = (latest, false);
            if operation.state() == OperationState::Pending
                && (is_heartbeat || operation.last_error.is_some())
                && let Some(progress) = told.news(&operation)
            {
                output::note(Text::new(format!("{}: {progress}", self.create.name)));
            }
        }
        Ok(operation)
    }

    /// It has no id, so it asks about the disk as it is now and not about an earlier operation.
    async fn try_out(&self, request: Request) -> Result<Operation, Error> {
        let request = SubmitRequest {
            dry_run: true,
            ..self.submission(request)
        };
        self.client.submit(request).await
    }

    fn submission(&self, request: Request) -> SubmitRequest {
        SubmitRequest {
            leader: self.leader.clone(),
            request: Some(request),
            ..SubmitRequest::default()
        }
    }

    async fn find(&self, name: &str) -> Result<Option<Disk>, Error> {
        match Box::pin(self.client.disk(name)).await {
            Err(error) if error.code() == "not_found" => Ok(None),
            disk => disk.map(Some),
        }
    }

    fn row(&self, result: Status, detail: Option<String>) -> Row {
        Row::new(self.create.name.clone(), result, detail)
    }
}

fn actions(changes: &[Change]) -> Vec<String> {
    changes.iter().map(|it| it.action.clone()).collect()
}
