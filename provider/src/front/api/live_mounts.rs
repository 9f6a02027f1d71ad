//! The answer to a publish whose mount stands, while the ledger is away.

use tonic::{Request, Response, Status};

use super::{access::Role, errors, replies, requests};
use crate::{
    front::gate::Gate,
    host::held_path,
    model::{self, PublishDisk, Reason},
    proto::{self, submit_request},
};

pub struct LiveMounts {
    id: String,
    request: PublishDisk,
}

impl LiveMounts {
    /// A framework is owed a status update, which only the ledger can give.
    pub fn asked_by(request: &Request<proto::SubmitRequest>) -> Option<Box<Self>> {
        let message = request.get_ref();
        if !matches!(
            message.request,
            Some(submit_request::Request::PublishDisk(_))
        ) || message.leader.is_some()
            || message.dry_run
            || Role::of(request) != Role::Operator
        {
            return None;
        }
        let id = message.id.clone();
        match requests::request(message.request.clone()).ok()? {
            model::Request::PublishDisk(request) => Some(Box::new(Self { id, request })),
            _ => None,
        }
    }

    pub async fn answer(
        self,
        gate: &Gate,
        refusal: Status,
    ) -> Result<Response<proto::Operation>, Status> {
        let is_away = errors::is(&refusal, Reason::LedgerUnavailable)
            || (errors::is(&refusal, Reason::Starting) && gate.waits_for_database());
        let Some(root) = gate.mount_root().filter(|_| is_away) else {
            return Err(refusal);
        };
        let (disk, path) = held_path::path(&root, &self.request).await.ok_or(refusal)?;
        let now = replies::timestamp(std::time::SystemTime::now().into());
        Ok(Response::new(proto::Operation {
            id: self.id,
            kind: model::Request::PublishDisk(self.request).kind().to_owned(),
            state: proto::OperationState::Finished.into(),
            disk: Some(disk.at.name.to_string()),
            plugin: Some(disk.site.plugin.to_string()),
            volume_id: disk.backend_id.map(|id| id.as_str().to_owned()),
            path: Some(path.display().to_string()),
            message: Some(
                "the ledger is unavailable, so this operation is not on record; the holder's mount stands, and was checked".to_owned(),
            ),
            submitted_at: now,
            ended_at: now,
            ..Default::default()
        }))
    }
}
