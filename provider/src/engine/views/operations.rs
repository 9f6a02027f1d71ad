//! Listing operations, and finding one by the start of its id.

use uuid::Uuid;

use super::OperationView;
use crate::{
    engine::Engine,
    model::{
        FrameworkName, Intent, KEY, KeyPart, Operation, OperationKey, Page, Paging, Range, Read,
        Reason, Result, refuse,
    },
    rules,
};

/// No operation's place in the index starts with this.
const BACKGROUND_PAGES: &str = "/";
const SHORTEST_ID: usize = 6;

impl Engine {
    /// Newest first, or by id within one framework.
    pub async fn operations(
        &self,
        framework: Option<FrameworkName>,
        paging: Paging,
        wanted: impl Fn(&Operation) -> bool + Send + 'static,
    ) -> Result<Page<OperationView>> {
        let viewer = self.viewer();
        self.read(move |tx| {
            let (index, prefix) = match framework {
                Some(name) => (KEY, name.prefix()),
                None => (Operation::BY_RECENCY, String::new()),
            };
            let page = tx.page::<Operation>(paging.range(index, &prefix))?;
            page.filter_map(|operation| {
                wanted(&operation)
                    .then(|| viewer.operation(tx, operation.into()))
                    .transpose()
            })
        })
        .await
    }

    /// The pending operations, newest first, and then the pending work that nobody asked for.
    pub async fn pending(
        &self,
        paging: Paging,
        wanted: impl Fn(&Operation) -> bool + Send + 'static,
    ) -> Result<Page<OperationView>> {
        let Some(after) = paging
            .after
            .as_deref()
            .and_then(|it| it.strip_prefix(BACKGROUND_PAGES))
        else {
            let page = self.operations(None, paging, wanted).await?;
            return Ok(Page {
                next: page.next.or(Some(BACKGROUND_PAGES.into())),
                ..page
            });
        };
        let (viewer, paging) = (
            self.viewer(),
            Paging {
                after: Some(after.to_owned()),
                ..paging
            },
        );
        let page = self.read(move |tx| {
            tx.page::<Intent>(paging.range(KEY, ""))?
                .filter_map(|intent| {
                    let is_background = intent.operation.is_none() && intent.is_pending();
                    let view = is_background
                        .then(|| viewer.background(tx, &intent))
                        .transpose()?;
                    Ok(view.filter(|it| wanted(&it.operation)))
                })
        });
        let page = page.await?;
        Ok(Page {
            next: page.next.map(|next| format!("{BACKGROUND_PAGES}{next}")),
            ..page
        })
    }

    /// The operation whose generated id starts like this, unless one has just this id.
    /// An id that a caller chose is never guessed at: `create-1` is not short for `create-10`.
    pub async fn complete_id(&self, key: OperationKey) -> Result<OperationKey> {
        self.read(move |tx| {
            if key.id.as_str().len() < SHORTEST_ID || rules::by_id(tx, &key)?.is_some() {
                return Ok(key);
            }
            let found = tx
                .page::<Operation>(Range::of(KEY, &key.key()).limit(SHORTEST_ID))?
                .items;
            let keys = found.into_iter().map(|it| it.key);
            let mut keys = Vec::from_iter(keys.filter(|it| it.id.as_str().parse::<Uuid>().is_ok()));
            if keys.len() > 1 {
                refuse!(
                    Reason::InvalidArgument,
                    "several ids start with {}; give more of the one that you mean: {}",
                    key.id,
                    rules::listed(&keys)
                );
            }
            Ok(keys.pop().unwrap_or(key))
        })
        .await
    }
}
