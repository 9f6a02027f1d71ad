//! Reading one page of a list. Only a few large pages are built at once. Small ones need not wait.

use std::sync::{Arc, OnceLock};

use tonic::{Request, Status};

use super::requests;
use crate::{
    front::gate::{Awaiting, CALL_BYTES, Peer, Turn},
    model::{Page, Paging, Result},
    proto::PageRequest,
};

/// An answer of no more entries is small.
const FEW: usize = 32;
/// What a call holds while it waits.
const WAITING_BYTES: usize = 2 * CALL_BYTES;
const ENTRY_BYTES: usize = 4 << 10;

/// One for each call. The response keeps a clone, and so the permit, until it has been encoded.
#[derive(Clone)]
pub struct Lister {
    peer: Peer,
    turn: Arc<OnceLock<Turn>>,
}

impl Lister {
    pub fn new(peer: Peer) -> Self {
        let turn = Arc::default();
        Self { peer, turn }
    }

    pub fn of<M>(request: &Request<M>) -> Result<Self, Status> {
        let unknown =
            || Status::internal("the call is not known as a list; this is a bug in diskward");
        request.extensions().get().cloned().ok_or_else(unknown)
    }

    /// Waits until an answer of so many entries may be made.
    pub async fn make_way(&self, entries: usize) {
        if entries > FEW {
            let _waiting = self.peer.charge(Awaiting::Work, WAITING_BYTES);
            let _ = self.turn.set(self.peer.turn_to_list().await);
        }
    }

    pub async fn page<T, F: Future<Output = Result<Page<T>>>>(
        &self,
        request: Option<PageRequest>,
        read: impl Fn(Paging) -> F,
    ) -> Result<Page<T>> {
        let paging = requests::paging(request)?;
        if let Some(turn) = self.peer.turn_if_free() {
            let _ = self.turn.set(turn);
        } else {
            if let Some(page) = self.if_small(paging.clone(), &read).await? {
                return Ok(page);
            }
            self.make_way(paging.size).await;
        }
        read(paging).await
    }

    /// Only the records say how large a page is, so they are read a few at a time.
    async fn if_small<T, F: Future<Output = Result<Page<T>>>>(
        &self,
        Paging { after, mut size }: Paging,
        read: impl Fn(Paging) -> F,
    ) -> Result<Option<Page<T>>> {
        let held = self.peer.charge(Awaiting::Work, WAITING_BYTES);
        let (mut items, mut next) = (Vec::new(), after);
        loop {
            let _turn = self.peer.turn_to_glance().await;
            let slice = Paging {
                after: next,
                size: size.min(FEW + 1),
            };
            size -= slice.size;
            let page = read(slice).await?;
            items.extend(page.items);
            next = page.next;
            if size == 0 || next.is_none() {
                return Ok(Some(Page { items, next }));
            }
            if items.len() > FEW {
                return Ok(None);
            }
            held.set(Awaiting::Work, WAITING_BYTES + items.len() * ENTRY_BYTES);
        }
    }
}
