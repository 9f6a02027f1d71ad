//! Answering a repeated publish from its existing mount, while the ledger is unavailable.

use super::{access::Role, replies, requests};
use crate::{
    front::gate::Gate,
    host::held_path,
    model::{self, PublishDisk, Reason},
    proto::{self, submit_request::Request as Wire},
};

pub struct OfflinePublish {
    id: String,
    request: PublishDisk,
}

impl OfflinePublish {
    /// A framework is owed a status update, which only the ledger can give.
    pub fn asked_by(role: &Role, message: &proto::SubmitRequest) -> Option<Box<Self>> {
        let is_publish = matches!(&message.request, Some(Wire::PublishDisk(it)) if !it.until_exit);
        let is_operator = || message.leader.is_none() && *role == Role::Operator;
        if !is_publish || message.dry_run || !is_operator() {
            return None;
        }
        let id = message.id.clone();
        match requests::request(message.request.clone()).ok()? {
            model::Request::PublishDisk(request) => Some(Box::new(Self { id, request })),
            _ => None,
        }
    }

    /// `None` unless the ledger is why the publish was refused, and the holder has a sound mount.
    pub async fn answer(self, gate: &Gate, refused: Reason) -> Option<proto::Operation> {
        let is_unavailable = refused == Reason::LedgerUnavailable
            || (refused == Reason::Starting && gate.waits_for_database());
        let root = gate.mount_root().filter(|_| is_unavailable)?;
        let (disk, path) = held_path::path(&root, &self.request).await?;
        let now = replies::timestamp(std::time::SystemTime::now().into());
        Some(proto::Operation {
            id: self.id,
            kind: model::Request::PublishDisk(self.request).kind().to_owned(),
            state: proto::OperationState::Finished.into(),
            disk: Some(disk.at.name.to_string()),
            plugin: Some(disk.site.plugin.to_string()),
            volume_id: disk.backend_id.map(|id| id.as_str().to_owned()),
            path: Some(path.display().to_string()),
            message: Some(
                "the ledger is unavailable, so this operation is not on record; the holder's existing mount was checked instead".to_owned(),
            ),
            submitted_at: now,
            ended_at: now,
            ..Default::default()
        })
    }
}
