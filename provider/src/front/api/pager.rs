//! Reading one page of a list. Only a few large pages are built at once. Small ones need not wait.

use std::sync::{Arc, OnceLock};

use tonic::{Request, Status};

use super::requests;
use crate::{
    front::gate::{Awaiting, CALL_BYTES, Peer, Permit},
    model::{Page, Paging, Result},
    proto::PageRequest,
};

/// An answer of no more entries is small.
const SMALL_PAGE: usize = 32;
/// What a call holds while it waits.
const WAITING_BYTES: usize = 2 * CALL_BYTES;
const ENTRY_BYTES: usize = 4 << 10;

/// One for each call. The response keeps a clone, and so the permit, until it has been encoded.
#[derive(Clone)]
pub struct Pager {
    peer: Peer,
    permit: Arc<OnceLock<Permit>>,
}

impl Pager {
    pub fn new(peer: Peer) -> Self {
        let permit = Arc::default();
        Self { peer, permit }
    }

    pub fn of<M>(request: &Request<M>) -> Result<Self, Status> {
        let unknown =
            || Status::internal("the call is not known as a list; this is a bug in diskward");
        request.extensions().get().cloned().ok_or_else(unknown)
    }

    /// Waits until an answer of so many entries may be made.
    pub async fn wait_for_permit(&self, entries: usize) {
        if entries > SMALL_PAGE {
            let _waiting = self.peer.charge(Awaiting::Work, WAITING_BYTES);
            let _ = self.permit.set(self.peer.list_permit().await);
        }
    }

    pub async fn page<T, F: Future<Output = Result<Page<T>>>>(
        &self,
        request: Option<PageRequest>,
        read: impl Fn(Paging) -> F,
    ) -> Result<Page<T>> {
        let paging = requests::paging(request)?;
        if let Some(permit) = self.peer.try_list_permit() {
            let _ = self.permit.set(permit);
        } else {
            if let Some(page) = self.if_small(paging.clone(), &read).await? {
                return Ok(page);
            }
            self.wait_for_permit(paging.size).await;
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
            let _permit = self.peer.small_read_permit().await;
            let slice = Paging {
                after: next,
                size: size.min(SMALL_PAGE + 1),
            };
            size -= slice.size;
            let page = read(slice).await?;
            items.extend(page.items);
            next = page.next;
            if size == 0 || next.is_none() {
                return Ok(Some(Page { items, next }));
            }
            if items.len() > SMALL_PAGE {
                return Ok(None);
            }
            held.set(Awaiting::Work, WAITING_BYTES + items.len() * ENTRY_BYTES);
        }
    }
}
