//! A disk's or snapshot's record: making it, protecting it and dropping it.

use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetName, AssetRef, AssetState, ClaimState, Deletion, Map,
        Operation, Read, Reason, Record, Request, Result, Site, Spec, Write, refuse,
    },
    rules::core::{
        Admission, Cx, Ending, Job, Start, Then, claims, lookup, operations, queue, start,
    },
};

/// The same request for a name that exists joins the operation that made it. It is
/// not sent again: if the volume were lost, a replay would hide that with an empty one.
pub fn same_name(
    cx: &Admission<'_, impl Read>,
    kind: AssetKind,
    name: &AssetName,
) -> Result<Option<Start>> {
    let (tx, operation) = (&*cx.tx, &*cx.operation);
    let Some(asset) = lookup::by_name(tx, kind, name)? else {
        return Ok(None);
    };
    let original = lookup::operation(tx, &asset.created_by)?;
    if original.key.framework != operation.key.framework || original.request != operation.request {
        refuse!(
            Reason::NameTaken,
            "{} exists and was made by a different request; choose another name, or destroy it first",
            asset.at
        );
    }
    if asset.state != AssetState::Creating {
        lookup::ready(&asset)?;
        check_still_wanted(tx, &asset, operation)?;
    }
    Ok(Some(Start::Join(original.key)))
}

/// The same words can ask for other data than they did the first time.
fn check_still_wanted(tx: &impl Read, made: &Asset, operation: &Operation) -> Result<()> {
    let (at, when) = (&made.at, made.created_at);
    if matches!(operation.request, Some(Request::CreateSnapshot { .. })) {
        refuse!(
            Reason::NameTaken,
            "{at} was taken at {when}, and no new one has been; choose another name, or destroy it first"
        );
    }
    if let Some(source) = lookup::source(tx, made)
        && let Some(now) = lookup::by_name(tx, source.kind, &source.name)?
        && now.at.id != source.id
    {
        refuse!(
            Reason::NameTaken,
            "{at} was made at {when} from an earlier {source}; choose another name, or destroy it first"
        );
    }
    Ok(())
}

/// A new record, which keeps its operation from being pruned.
pub fn new(
    cx: &mut Admission<'_, impl Write>,
    kind: AssetKind,
    name: &AssetName,
    site: Site,
    spec: Spec,
) -> Asset {
    let asset = Asset {
        at: AssetRef {
            kind,
            name: name.clone(),
            id: AssetId(cx.env.nonce),
        },
        site,
        state: AssetState::Creating,
        created_by: cx.operation.key.clone(),
        created_at: cx.env.now,
        changed_at: cx.env.now,
        backend_id: None,
        csi_name: None,
        size: None,
        may_hold: None,
        disk_size: None,
        spec,
        source: None,
        context: Map::new(),
        topology: Vec::new(),
        mutable_parameters: Map::new(),
        annotations: Map::new(),
        protected: false,
        scratch: matches!(cx.operation.request, Some(Request::CreateScratchDisk(_))),
        node_expansion_due: false,
        node_expansion_guessed: false,
        read_by: None,
        stall: None,
    };
    start::bind(cx.operation, &asset);
    cx.operation.kept = true;
    asset
}

/// Ends a create that made nothing, and frees its name.
pub fn discard(cx: &mut Cx<'_, impl Write>, asset: &Asset, ending: Ending) -> Result<Then> {
    cx.tx.delete::<Asset>(&asset.key())?;
    if let Some(operation) = cx.job.operation() {
        operation.kept = false;
    }
    cx.close(ending)
}

pub fn protect(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    protected: bool,
) -> Result<Start> {
    let mut disk = cx.disk(name)?;
    if disk.state != AssetState::Missing {
        lookup::ready(&disk)?;
    }
    disk.protected = protected;
    cx.tx.put(&disk)?;
    Ok(Start::Done(Ending::FINISHED))
}

/// Drops the record and leaves the volume. It is also the way out of a destroy
/// that cannot finish, or that a restored backup has brought back.
pub fn forget(
    cx: &mut Admission<'_, impl Write>,
    kind: AssetKind,
    name: &AssetName,
) -> Result<Start> {
    let asset = cx.subject(kind, name)?;
    let (tx, env) = (&mut *cx.tx, cx.env);
    let at = &asset.at;
    if asset.state == AssetState::Creating {
        refuse!(
            Reason::WrongState,
            "{at} is still being created; `diskward op cancel {}` stops that",
            asset.created_by.arguments(true)
        );
    }
    let publications = lookup::publications(tx, at.id)?;
    if !publications.is_empty() {
        let holders = lookup::listed(publications.iter().flat_map(|it| it.holds.keys()));
        refuse!(
            Reason::Held,
            "{at} is held by {holders}; unpublish it first, with --force if need be"
        );
    }
    for intent in queue::of(tx, at.id)? {
        if intent.leftover().is_some() {
            refuse!(
                Reason::WrongState,
                "{at} was never finished; `diskward leftover dismiss {}` drops it",
                intent.id
            );
        }
        let mut job = Job::load(tx, intent)?;
        job.check_idle(tx)?;
        if let Some(Deletion { object, .. }) = job.intent.work.as_delete() {
            claims::drop_delete(tx, &job, object, ClaimState::Released)?;
        }
        job.end(tx, env, Ending::failed(format!("an operator forgot {at}")))?;
        job.hand_back(tx, Then::Close)?;
    }
    if let Some(object) = asset.object() {
        claims::change(tx, &object, ClaimState::Released, |claim| {
            (claim.spared, claim.secrets) = (true, asset.spec.secrets.clone());
        })?;
    }
    tx.delete::<Asset>(&asset.key())?;
    let note = format!("{at} was forgotten");
    operations::annotate(tx, env, &asset.created_by, false, note)?;
    Ok(Start::finished(format!(
        "the record was dropped, and no {} was deleted",
        at.kind.backend_noun()
    )))
}
