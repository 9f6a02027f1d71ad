//! What `apply` does for one disk: compare it, then create it.

use serde::Serialize;

use crate::{
    cli::{
        output::{self, flag, optional, pairs},
        wording,
    },
    client::{Client, Error},
    model::{Size, Text},
    proto::{
        AssetState, CreateDisk, Disk, Leader, Operation, OperationState, SubmitRequest,
        create_disk::Source, submit_request::Request,
    },
};

/// Stands in for the size of a source that does not exist yet.
const TRIAL_SIZE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Created,
    Exists,
    /// Not there, and not submitted.
    Absent,
    /// Submitted, or perhaps submitted, and not yet ended.
    Pending,
    Differs,
    Failed,
}

/// How one disk stands.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub result: Status,
    pub detail: Option<String>,
    pub operation: Option<String>,
}

/// The work for one disk, owned so that it can be spawned.
pub struct Task {
    pub client: Client,
    /// The create's id, if the caller chose one.
    pub id: Option<String>,
    pub leader: Option<Leader>,
    pub create: CreateDisk,
}

impl Task {
    /// Finds out, by a dry run, what creating the disk would do.
    pub async fn compare(mut self, source_is_listed: bool) -> Result<Row, Error> {
        let Some(disk) = self.find(&self.create.name).await? else {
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
                    return Ok(self.row(Status::Absent, None));
                }
            }
            self.submit(true).await?;
            return Ok(self.row(Status::Absent, None));
        };
        let refusal = match self.submit(true).await {
            Ok(_) => None,
            Err(error) if error.code() == "name_taken" => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        // An adopted or expanded disk may match the file though it came from another request.
        let differences = flag(refusal.is_some(), &differences(&self.create, &disk));
        Ok(match disk.state() {
            _ if !differences.is_empty() => self.row(Status::Differs, Some(differences)),
            AssetState::Ready => self.row(Status::Exists, None),
            AssetState::Creating if refusal.is_some() => self.row(Status::Differs, refusal),
            AssetState::Creating => self.row(Status::Pending, None),
            state => {
                let detail = format!("the disk is {}", output::word(state));
                self.row(Status::Differs, Some(detail))
            }
        })
    }

    /// Creates the disk, or joins the create that an earlier run began.
    pub async fn create(self, wait: bool) -> Row {
        let operation = match self.submit(false).await {
            Ok(operation) if wait => self.follow(operation).await,
            other => other,
        };
        let operation = match operation {
            Ok(operation) => operation,
            Err(error) => {
                let status = match &error {
                    Error::Unconfirmed { .. } => Status::Pending,
                    _ if error.is_transient() => Status::Absent,
                    _ => Status::Failed,
                };
                return self.row(status, Some(error.to_string()));
            }
        };
        let row = match operation.state() {
            OperationState::Finished if self.is_gone().await => {
                let detail = format!(
                    "operation {} created it, but it is gone now; use another --id",
                    operation.id
                );
                self.row(Status::Failed, Some(detail))
            }
            OperationState::Finished => self.row(Status::Created, None),
            OperationState::Pending => self.row(Status::Pending, None),
            state => {
                let cause = operation.message.or(operation.last_error);
                self.row(Status::Failed, cause.or(Some(output::word(state))))
            }
        };
        Row {
            operation: Some(operation.id),
            ..row
        }
    }

    /// A chosen id may join a create whose disk has been destroyed since.
    async fn is_gone(&self) -> bool {
        self.id.is_some() && matches!(self.find(&self.create.name).await, Ok(None))
    }

    /// Waits for the end, and reports progress if that takes long or an attempt fails.
    async fn follow(&self, mut operation: Operation) -> Result<Operation, Error> {
        let mut following = self.client.follow((&operation).into());
        let mut told = None;
        while let Some(latest) = following.next().await? {
            let is_heartbeat = latest == operation && told.is_some();
            operation = latest;
            let news = (operation.last_error.clone(), operation.waiting_on.clone());
            let told = told.get_or_insert(None);
            if operation.state() == OperationState::Pending
                && (is_heartbeat || operation.last_error.is_some())
                && told.replace(news.clone()) != Some(news)
            {
                let progress = wording::progress(&operation);
                output::note(Text::new(format!("{}: {progress}", self.create.name)));
            }
        }
        Ok(operation)
    }

    async fn submit(&self, dry_run: bool) -> Result<Operation, Error> {
        let request = SubmitRequest {
            // A dry run asks about the disk as it is now, not about an earlier operation.
            id: self.id.clone().filter(|_| !dry_run).unwrap_or_default(),
            leader: self.leader.clone(),
            dry_run,
            request: Some(Request::CreateDisk(self.create.clone())),
            ..SubmitRequest::default()
        };
        self.client.submit(request).await
    }

    async fn find(&self, name: &str) -> Result<Option<Disk>, Error> {
        match self.client.disk(name).await {
            Err(error) if error.code() == "not_found" => Ok(None),
            disk => disk.map(Some),
        }
    }

    fn row(&self, result: Status, detail: Option<String>) -> Row {
        Row {
            name: self.create.name.clone(),
            result,
            detail,
            operation: None,
        }
    }
}

/// Where a disk is not what the file asks for.
fn differences(wanted: &CreateDisk, disk: &Disk) -> String {
    let size = |bytes| optional(&Size::from_bytes(bytes));
    let source = match &wanted.source {
        Some(Source::FromSnapshot(name) | Source::FromDisk(name)) => name.clone(),
        None => String::new(),
    };
    let made_from = optional(&disk.from_snapshot.as_ref().or(disk.from_disk.as_ref()));
    // A profile or a source brings parameters and a form of its own, so then only what is
    // written counts.
    let plain = wanted.profile.is_empty() && wanted.source.is_none();
    let mut parameters = disk.parameters.clone();
    parameters.retain(|key, _| plain || wanted.parameters.contains_key(key));
    let mut differences = Vec::new();
    let mut compare = |what: &str, is: String, wanted: String| {
        if is != wanted {
            let [is, wanted] = [&is, &wanted].map(|it| if it.is_empty() { "none" } else { it });
            differences.push(format!("{what} is {is}, the file says {wanted}"));
        }
    };
    if wanted.size_bytes > 0 {
        compare("size", size(disk.size_bytes), size(wanted.size_bytes));
    }
    if !wanted.plugin.is_empty() {
        compare("plugin", disk.plugin.clone(), wanted.plugin.clone());
    }
    if plain || !wanted.profile.is_empty() {
        compare("profile", optional(&disk.profile), wanted.profile.clone());
    }
    if plain || wanted.block {
        compare("block", disk.block.to_string(), wanted.block.to_string());
    }
    compare("source", made_from, source);
    compare("parameters", pairs(&parameters), pairs(&wanted.parameters));
    differences.join("; ")
}
