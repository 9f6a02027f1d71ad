//! Receiving a copy of the ledger.

use tonic::Streaming;

use super::{Client, Error};
use crate::proto::{BackupChunk, ReadBackupRequest};

impl Client {
    /// Has the sidecar send a consistent copy of its SQLite ledger.
    pub async fn read_backup(&self) -> Result<Backup, Error> {
        let send = |mut stub: super::pipeline::Stub, request| async move {
            stub.read_backup(request).await
        };
        Ok(Backup {
            chunks: Some(self.call(ReadBackupRequest {}, send).await?),
            client: self.clone(),
        })
    }
}

/// A copy on its way, from [`Client::read_backup`].
#[derive(Debug)]
#[must_use = "the copy is lost unless it is read"]
pub struct Backup {
    client: Client,
    /// `None` after the last.
    chunks: Option<Streaming<BackupChunk>>,
}

impl Backup {
    /// The next bytes, or `None` once the copy is whole. After an error it never will be.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(chunks) = &mut self.chunks else {
            return Ok(None);
        };
        let chunk = chunks
            .message()
            .await
            .map_err(|it| self.client.error(&it))?;
        let chunk = chunk.ok_or_else(|| self.client.unreachable("the backup was cut short"))?;
        if chunk.last {
            self.chunks = None;
        }
        Ok(Some(chunk.data))
    }
}
