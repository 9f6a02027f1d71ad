//! A disk's or snapshot's record: making it, protecting it, labelling it and dropping it.

use super::group;
use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetName, AssetRef, AssetState, ClaimState, CreateDisk,
        Deletion, Map, Operation, Read, Reason, Record, Request, Reservation, Result, Site, Spec,
        Write, check_labels, has_labels, pairs, refuse,
    },
    rules::core::{
        Admission, Cx, Ending, Job, Start, Then, claims, lookup, operations, queue, start,
    },
};
use std::collections::BTreeSet;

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
    if asset.is_draft() {
        lookup::check_unreserved(&asset, operation)?;
    }
    let original = lookup::operation(tx, &asset.created_by)?;
    if let Some(difference) = difference(&asset, &original, operation) {
        refuse!(
            Reason::NameTaken,
            "{} exists, and {difference}; choose another name, or see `diskward {kind} show {name}`",
            asset.at
        );
    }
    if asset.state != AssetState::Creating {
        lookup::ready(&asset)?;
        check_still_wanted(tx, &asset, operation)?;
    }
    Ok(Some(Start::Join(original.key)))
}

/// How a request differs from the one that made the asset.
fn difference(made: &Asset, original: &Operation, operation: &Operation) -> Option<String> {
    use Request::{CreateDisk, CreateScratchDisk};
    if original.key.framework != operation.key.framework {
        return Some("it was made for another caller".to_owned());
    }
    match (&original.request, &operation.request) {
        (Some(CreateDisk(was)), Some(CreateDisk(now)))
        | (Some(CreateScratchDisk(was)), Some(CreateScratchDisk(now))) => {
            let differences = differences(made, &as_moved(made, was, now), now).join(", and ");
            (!differences.is_empty()).then(|| format!("it was asked for with {differences}"))
        }
        (was, now) if was == now => None,
        (Some(was), _) => Some(format!("it came from a different request, to {was}")),
        (None, _) => Some("it came from a different request".to_owned()),
    }
}

/// The first request, with the plugin and the profile that a move may have given the disk since.
fn as_moved(made: &Asset, was: &CreateDisk, now: &CreateDisk) -> CreateDisk {
    let mut was = was.clone();
    was.choice.plugin = (now.choice.plugin.as_ref()).map(|_| made.site.plugin.clone());
    if was.choice.profile.is_some() || was.source.is_none() {
        was.choice.profile.clone_from(&made.spec.profile);
    }
    was
}

/// The name and the labels can be changed, so those that the disk has now are what counts.
fn differences(made: &Asset, was: &CreateDisk, now: &CreateDisk) -> Vec<String> {
    let settings = |request: &CreateDisk| {
        let CreateDisk {
            name: _,
            size,
            choice,
            parameters,
            source,
            annotations,
            labels: _,
        } = request;
        [
            ("size", lookup::listed(size)),
            ("profile", lookup::listed(&choice.profile)),
            ("plugin", lookup::listed(&choice.plugin)),
            ("block", choice.block.to_string()),
            (
                "source",
                lookup::listed(source.iter().map(|(kind, name)| format!("{kind} {name}"))),
            ),
            ("parameters", format!("{{{}}}", pairs(parameters))),
            ("options", format!("{{{}}}", pairs(annotations))),
        ]
    };
    let both = settings(was).into_iter().zip(settings(now));
    let mut differences = Vec::from_iter(
        both.filter(|(was, now)| was != now)
            .map(|((what, was), (_, now))| format!("{what} {was}, not {now}")),
    );
    if !has_labels(&made.labels, &now.labels) {
        differences.push(format!(
            "labels {{{}}}, not {{{}}}",
            pairs(&made.labels),
            pairs(&now.labels)
        ));
    }
    // Different values can read alike.
    let rest = |it: &CreateDisk| CreateDisk {
        name: now.name.clone(),
        labels: Map::new(),
        ..it.clone()
    };
    if differences.is_empty() && rest(was) != rest(now) {
        differences.push("other settings".to_owned());
    }
    differences
}

/// The same words can ask for other data than they did the first time.
fn check_still_wanted(tx: &impl Read, made: &Asset, operation: &Operation) -> Result<()> {
    let (at, when) = (&made.at, made.created_at);
    if matches!(
        operation.request,
        Some(Request::CreateSnapshot { .. } | Request::CreateGroupSnapshot { .. })
    ) {
        refuse!(
            Reason::NameTaken,
            "{at} was taken at {when}, and no new one has been; choose another name"
        );
    }
    if let Some(source) = lookup::source(tx, made)
        && let Some(now) = lookup::by_name(tx, source.kind, &source.name)?
        && now.at.id != source.id
    {
        refuse!(
            Reason::NameTaken,
            "{at} was made at {when} from an earlier {source}; choose another name"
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
        labels: Map::new(),
        asked_size: None,
        growth: None,
        protected: false,
        scratch: matches!(cx.operation.request, Some(Request::CreateScratchDisk(_))),
        node_expansion_due: false,
        node_expansion_guessed: false,
        read_by: None,
        stall: None,
        reservation: (cx.operation.part_of.clone())
            .map(|by| Reservation { by, is_draft: true }.into()),
        trash: None,
        scheduled: None,
        cut_from: None,
        group: None,
        members: Vec::new(),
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
    kind: AssetKind,
    name: &AssetName,
    protected: bool,
) -> Result<Start> {
    let mut asset = changeable(cx, kind, name)?;
    asset.protected = protected;
    cx.tx.put(&asset)?;
    Ok(Start::Done(Ending::FINISHED))
}

pub fn label(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    set: &Map,
    remove: &BTreeSet<String>,
) -> Result<Start> {
    let mut disk = changeable(cx, AssetKind::Disk, name)?;
    if set.is_empty() && remove.is_empty() {
        refuse!(Reason::InvalidArgument, "give a label to set or to remove");
    }
    if let Some(key) = remove.iter().find(|key| set.contains_key(*key)) {
        refuse!(
            Reason::InvalidArgument,
            "the label {key} is both set and removed; do one or the other"
        );
    }
    disk.labels.retain(|key, _| !remove.contains(key));
    disk.labels.extend(set.clone());
    check_labels(&disk.labels)?;
    cx.tx.put(&disk)?;
    Ok(Start::Done(Ending::FINISHED))
}

/// One whose record may be changed, which needs no volume.
fn changeable(
    cx: &mut Admission<'_, impl Read>,
    kind: AssetKind,
    name: &AssetName,
) -> Result<Asset> {
    let asset = cx.subject(kind, name)?;
    check_settled(&asset).map(|()| asset)
}

/// Refuses what is coming or going. One that is missing passes.
pub fn check_settled(asset: &Asset) -> Result<()> {
    match (asset.state, &asset.trash) {
        (AssetState::Missing, None) => Ok(()),
        _ => lookup::ready(asset).map(drop),
    }
}

/// Has the operation that made a disk say what that disk is now, to whoever repeats its request.
pub fn rebind_origin(tx: &mut impl Write, asset: &Asset) -> Result<()> {
    let origin = tx.get::<Operation>(&asset.created_by.key())?;
    let Some(mut origin) =
        origin.filter(|it| it.asset.as_ref().is_some_and(|it| it.id == asset.at.id))
    else {
        return Ok(());
    };
    start::bind(&mut origin, asset);
    origin.csi_name.clone_from(&asset.csi_name);
    tx.put(&origin)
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
    group::check_alone(tx, &asset)?;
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
    let members = group::members(tx, &asset)?;
    cx.operation.others = members.iter().map(|it| it.at.clone()).collect();
    group::drop_members(tx, &asset)?;
    if let Some(object) = asset.object() {
        group::note_members(tx, &object, &members)?;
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
