//! Saying what a request would do: it is accepted in a transaction that is then undone.

use bytesize::ByteSize;

use crate::{
    engine::{Engine, Forecast, OperationView},
    ledger::Tx,
    model::{
        Asset, Intent, KeyPart, Operation, Read, Request, Result, Size, Stray, Submission, Text,
    },
    rules,
};

impl Engine {
    pub(super) async fn dry_run(
        &self,
        submission: Submission,
        stray: Option<Box<Stray>>,
    ) -> Result<OperationView> {
        let rule = move |tx: &mut Tx<'_>, env: &rules::Env<'_>| {
            rules::strays::prepare(tx, env, &submission, stray.as_deref())?;
            let operation = Operation::clone(&rules::accept(tx, env, &submission)?.operation);
            let asset =
                (operation.asset.as_ref()).map_or(Ok(None), |it| rules::asset(tx, it.id))?;
            let intent = operation
                .intent
                .map_or(Ok(None), |it| tx.get::<Intent>(&it.key()))?;
            Ok((operation.submitted_at == env.now, operation, asset, intent))
        };
        let (is_new, mut operation, asset, intent) = self.rehearse(rule).await?;
        let mut what = match is_new {
            true => rules::describe(&operation, asset.as_ref().and_then(|it| it.size)),
            false => format!(
                "would change nothing, and join operation {}, which is {}",
                operation.key, operation.state
            ),
        };
        let (mut has_room, is_cluster) = (None, self.config().cluster.is_some());
        if let Some(intent) = intent.filter(|_| is_new) {
            operation.member = intent.pinned_to.or((!is_cluster).then(|| self.member()));
            let there = operation.member.as_ref().map(|it| format!("member {it}"));
            what = format!(
                "{what}, on {}",
                there.as_deref().unwrap_or("any member that has its plugin")
            );
            if let Some((disk, bytes)) = asset.and_then(|it| needs(&operation, it)) {
                let (fits, words) = self.room_for(&disk, bytes, operation.size).await;
                (has_room, what) = (fits, format!("{what}; {words}"));
            }
        }
        operation.message = Some(Text::new(what));
        Ok(OperationView {
            forecast: Some(Forecast {
                has_room,
                joins: !is_new,
            }),
            ..OperationView::bare(operation.into())
        })
    }

    /// `size` is what the disk would then have, if not the size on record.
    async fn room_for(
        &self,
        disk: &Asset,
        bytes: u64,
        size: Option<Size>,
    ) -> (Option<bool>, String) {
        let capacity = match &disk.site.member {
            Some(home) if *home != self.member() => {
                Err(Text::new(format!("only member {home} can ask")))
            }
            _ => {
                self.capacity(&disk.site.plugin, disk.spec.profile.as_ref())
                    .await
            }
        };
        let capacity = match capacity {
            Ok(capacity) => capacity,
            Err(why) => return (None, format!("whether the pool has room is unknown: {why}")),
        };
        let [needed, free] = [bytes, capacity.available].map(ByteSize);
        // Drivers lower the maximum as the pool fills, so it says little of a disk that exists.
        match capacity
            .maximum
            .filter(|it| size.is_none() && it.bytes() < bytes)
        {
            _ if needed > free => (
                Some(false),
                format!("the pool has no room: it has {free} free, and this needs {needed}"),
            ),
            Some(most) => (
                Some(false),
                format!(
                    "the pool has no room: its largest disk is {}",
                    ByteSize(most.bytes())
                ),
            ),
            None => (Some(true), format!("the pool has room, with {free} free")),
        }
    }
}

/// The bytes that an operation would take from its disk's pool.
fn needs(operation: &Operation, disk: Asset) -> Option<(Asset, u64)> {
    let has = disk.size.map_or(0, Size::bytes);
    match operation.request.as_ref()? {
        Request::CreateDisk(_) => Some((disk, has)),
        Request::ExpandDisk { .. } => Some((disk, operation.size?.bytes().saturating_sub(has))),
        _ => None,
    }
}
