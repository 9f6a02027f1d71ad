//! Creating disks and snapshots.

use super::{
    Env, claims,
    job::{Ending, Job, Then},
    leftover, lookup, needs, sources,
    start::{Start, bind},
};
use crate::model::{
    Asset, AssetId, AssetKind, AssetName, AssetRef, AssetState, Call, Caller, Choice, CreateDisk,
    CsiName, Description, Facts, Form, Item, Map, Object, Operation, Order, Placement, Profile,
    Read, Reason, Record, Request, Result, Site, Source, Spec, Stall, Standing, Step, Time, Work,
    Write, refuse,
};

pub fn disk(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    operation: &mut Operation,
    request: &CreateDisk,
) -> Result<Start> {
    if let Some(earlier) = same_name(tx, operation, AssetKind::Disk, &request.name)? {
        return Ok(earlier);
    }
    let from = request
        .source
        .as_ref()
        .map(|(kind, name)| lookup::owned(tx, caller, *kind, name))
        .transpose()?;
    let source = from.as_ref().map(source).transpose()?;
    let (site, mut spec, profile) = resolve(env, &request.choice, from.as_ref())?;
    spec.parameters.extend(request.parameters.clone());
    needs::check_map("parameters", &spec.parameters)?;

    let least = from.as_ref().and_then(|from| from.size);
    let Some(size) = request.size.or(least) else {
        refuse!(
            Reason::InvalidArgument,
            "disk {} needs a size, such as 10GiB",
            request.name
        );
    };
    if let Some((least, from)) = least.filter(|least| size < *least).zip(from.as_ref()) {
        refuse!(
            Reason::InvalidArgument,
            "{size} is smaller than {}; ask for at least {least}",
            from.at
        );
    }
    if let Some(from) = &from {
        sources::check_not_growing(tx, from, size)?;
    }
    let placement = profile
        .and_then(|profile| profile.topology.clone())
        .map_or(Placement::ThisNode, Placement::Within);
    let item = Item::Volume {
        size,
        access: spec.access.clone(),
        placement,
        source,
    };
    let parameters = spec.parameters.clone();
    let asset = Asset {
        size: Some(size),
        labels: request.labels.clone(),
        node_expansion_due: from.is_some_and(|from| from.node_expansion_due),
        ..record(env, operation, AssetKind::Disk, &request.name, site, spec)
    };
    order(tx, env, operation, asset, parameters, item)
}

pub fn snapshot(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    operation: &mut Operation,
    name: &AssetName,
    disk: &AssetName,
    extra: &Map,
) -> Result<Start> {
    if let Some(earlier) = same_name(tx, operation, AssetKind::Snapshot, name)? {
        return Ok(earlier);
    }
    let disk = lookup::owned(tx, caller, AssetKind::Disk, disk)?;
    let item = Item::Snapshot {
        source: source(&disk)?,
    };
    let profile = disk
        .spec
        .profile
        .as_ref()
        .and_then(|name| env.catalog.profiles.get(name));
    let mut parameters = profile
        .map(|profile| profile.snapshot_parameters.clone())
        .unwrap_or_default();
    parameters.extend(extra.clone());
    needs::check_map("parameters", &parameters)?;
    let asset = Asset {
        size: disk.size,
        scratch: disk.scratch,
        node_expansion_due: disk.node_expansion_due,
        ..record(
            env,
            operation,
            AssetKind::Snapshot,
            name,
            disk.site,
            disk.spec,
        )
    };
    order(tx, env, operation, asset, parameters, item)
}

/// The same request for a name that exists joins the operation that made it. It is
/// not sent again: if the volume were lost, a replay would hide that with an empty one.
pub fn same_name(
    tx: &impl Read,
    operation: &Operation,
    kind: AssetKind,
    name: &AssetName,
) -> Result<Option<Start>> {
    let Some(asset) = tx.get::<Asset>(&Asset::key_of(kind, name))? else {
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
    }
    Ok(Some(Start::Join(original.key)))
}

fn source(asset: &Asset) -> Result<Source> {
    Ok(Source {
        asset: asset.at.clone(),
        id: lookup::ready(asset)?.clone(),
    })
}

/// Where and how a disk is made. With no profile, a copy is made as its source was.
pub fn resolve<'a>(
    env: &Env<'a>,
    choice: &Choice,
    from: Option<&Asset>,
) -> Result<(Site, Spec, Option<&'a Profile>)> {
    let profiles = &env.catalog.profiles;
    let (plugin, mut spec) = match (&choice.profile, from) {
        (Some(name), _) => {
            let Some(profile) = profiles.get(name) else {
                refuse!(
                    Reason::InvalidArgument,
                    "there is no profile {name}; the configuration has: {}",
                    lookup::listed(profiles.keys())
                );
            };
            if let Some(other) = choice
                .plugin
                .as_ref()
                .filter(|plugin| **plugin != profile.plugin)
            {
                refuse!(
                    Reason::InvalidArgument,
                    "profile {name} is for plugin {}, not {other}; leave the plugin out",
                    profile.plugin
                );
            }
            let (access, parameters) = (profile.access.clone(), profile.parameters.clone());
            (
                Some(&profile.plugin),
                Spec {
                    profile: Some(name.clone()),
                    access,
                    parameters,
                },
            )
        }
        (None, Some(from)) => (
            choice.plugin.as_ref().or(Some(&from.site.plugin)),
            from.spec.clone(),
        ),
        (None, None) => (choice.plugin.as_ref(), Spec::default()),
    };
    if choice.block {
        spec.access.form = Form::Block;
    }
    let mut site = lookup::offer(env, plugin)?.site.clone();
    if let Some(from) = from {
        if from.site.plugin != site.plugin {
            refuse!(
                Reason::InvalidArgument,
                "{} is in plugin {}, and cannot be copied to {site}",
                from.at,
                from.site
            );
        }
        // A driver formats a device on which it finds no file system.
        if from.spec.access.form == Form::Block && spec.access.form != Form::Block {
            refuse!(
                Reason::InvalidArgument,
                "{} is a block device, and mounting its copy could format it; add --block",
                from.at
            );
        }
        site = from.site.clone();
    }
    let profile = spec.profile.as_ref().and_then(|name| profiles.get(name));
    Ok((site, spec, profile))
}

/// A new record, which keeps its operation from being pruned.
pub fn record(
    env: &Env<'_>,
    operation: &mut Operation,
    kind: AssetKind,
    name: &AssetName,
    site: Site,
    spec: Spec,
) -> Asset {
    let asset = Asset {
        at: AssetRef {
            kind,
            name: name.clone(),
            id: AssetId(env.nonce),
        },
        site,
        state: AssetState::Creating,
        created_by: operation.key.clone(),
        created_at: env.now,
        changed_at: env.now,
        backend_id: None,
        csi_name: None,
        size: None,
        spec,
        source: None,
        context: Map::new(),
        topology: Vec::new(),
        mutable_parameters: Map::new(),
        labels: Map::new(),
        protected: false,
        scratch: matches!(operation.request, Some(Request::CreateScratchDisk(_))),
        node_expansion_due: false,
        stall: None,
    };
    bind(operation, &asset);
    operation.kept = true;
    asset
}

fn order(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    mut asset: Asset,
    parameters: Map,
    item: Item,
) -> Result<Start> {
    let mut order = Order {
        csi_name: CsiName::generated(env.nonce),
        parameters,
        item,
    };
    // "This node" is the one that was asked, even if another member makes the call.
    if let Some(facts) = env
        .host
        .facts(&asset.site.plugin)
        .filter(|_| asset.site.member.is_none())
    {
        place(&mut order, &facts);
    }
    asset.source = order.source().map(|source| source.asset.clone());
    asset.csi_name = Some(order.csi_name.clone());
    operation.csi_name = asset.csi_name.clone();
    tx.put(&asset)?;
    Ok(Job::first(env, &asset, Work::Create(order)).into())
}

fn place(order: &mut Order, facts: &Facts) {
    if let Item::Volume {
        placement: placement @ Placement::ThisNode,
        ..
    } = &mut order.item
    {
        *placement = facts
            .home()
            .cloned()
            .map_or(Placement::Anywhere, Placement::Within);
    }
}

/// The order is complete, and stored with the attempt, before it is first sent.
pub fn call(order: &mut Order, facts: &Facts) -> (Step, Call) {
    place(order, facts);
    (Step::Create(order.kind()), Call::Create(order.clone()))
}

/// The plugin answered a create that is still wanted.
pub fn made(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    sent_at: Time,
    made: Description,
) -> Result<Then> {
    let mut asset = lookup::asset_of(tx, &job.intent)?;
    let order = job
        .intent
        .order()
        .cloned()
        .ok_or_else(|| lookup::lacks(&job.intent, "order"))?;
    let object = Object {
        site: asset.site.clone(),
        kind: asset.at.kind,
        id: made.id.clone(),
    };
    let claim = claims::get(tx, &object)?;
    match claim.as_ref().map(|claim| &claim.standing) {
        Some(Standing::Held(holder)) if *holder != asset.at => {
            let ending = Ending::failed(format!(
                "the plugin answered with {object}, which belongs to {holder}; nothing was deleted"
            ));
            release_id(tx, &asset)?;
            return discard(tx, env, job, &asset, ending);
        }
        Some(Standing::Deleting(_)) => return Ok(ask_again(env, job, &object)),
        Some(Standing::Deleted(at)) if (sent_at..=env.now).contains(at) => {
            return Ok(ask_again(env, job, &object));
        }
        Some(_) | None => {}
    }

    // The id is saved before anything is said against the volume.
    if asset.backend_id.as_ref() != Some(&made.id) {
        release_id(tx, &asset)?;
        if let Some(earlier) = asset.backend_id.clone().filter(|_| asset.scratch) {
            leftover::twin(tx, env, &job.intent, earlier)?;
        }
        claims::put(
            tx,
            &object,
            Standing::Held(asset.at.clone()),
            claim.is_some_and(|claim| claim.spared),
        )?;
    }
    asset.backend_id = Some(made.id.clone());
    if let Some(operation) = job.operation() {
        operation.backend_id = asset.backend_id.clone();
    }
    job.intent.progress.doubt = false;
    if let Some(defect) = defect(&order, &made) {
        return abandon(
            tx,
            env,
            job,
            &asset,
            Ending::failed(format!("the plugin made {object}, but {defect}")),
        );
    }
    if !made.ready {
        tx.put(&asset)?;
        job.note(env, "the snapshot is cut, but not ready to use");
        let polls = job.intent.progress.failures.saturating_add(1);
        job.next_step();
        job.intent.progress.failures = polls;
        return Ok(job.back_off(env));
    }
    if job.intent.progress.answer.is_some() {
        tx.put(&asset)?;
        return Ok(Then::Continue);
    }
    asset.set_state(AssetState::Ready, env.now);
    asset.size = made.size.or(asset.size);
    asset.context = made.context;
    asset.topology = made.topology;
    asset.stall = job
        .intent
        .progress
        .stalled_at
        .map(|at| Box::new(Stall { order, at }));
    tx.put(&asset)?;
    job.finish(tx, env)
}

/// The id may name a volume that a delete has removed since. Only a new answer can tell.
pub fn ask_again(env: &Env<'_>, job: &mut Job, object: &Object) -> Then {
    job.note(env, format!("{object} is being deleted; asking again"));
    let progress = &mut job.intent.progress;
    progress.doubt = true;
    progress.answer = None;
    progress.failures = progress.failures.saturating_add(1);
    job.back_off(env)
}

fn defect(order: &Order, made: &Description) -> Option<String> {
    let Item::Volume { size, source, .. } = &order.item else {
        return None;
    };
    if let Some(actual) = made.size.filter(|actual| actual < size) {
        return Some(format!("it holds {actual} and not the {size} asked for"));
    }
    let ignored = source
        .as_ref()
        .filter(|source| made.source.as_ref() != Some(&source.id));
    ignored.map(|source| format!("does not say that it was filled from {}", source.asset))
}

/// A plugin that gives two ids for one name leaves the first to be reported as untracked.
fn release_id(tx: &mut impl Write, asset: &Asset) -> Result<()> {
    asset.object().map_or(Ok(()), |object| {
        claims::set(tx, &object, Standing::Released)
    })
}

/// Ends a create that made nothing, and frees its name.
pub fn discard(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    asset: &Asset,
    ending: Ending,
) -> Result<Then> {
    tx.delete::<Asset>(&asset.key())?;
    if let Some(operation) = job.operation() {
        operation.kept = false;
    }
    job.end(tx, env, ending)?;
    Ok(Then::Close)
}

/// Ends a create that nobody wants any more. If it may have made something, it becomes a leftover.
pub fn abandon(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    asset: &Asset,
    ending: Ending,
) -> Result<Then> {
    if asset.backend_id.is_none() && !job.may_have_taken_effect(tx)? {
        return discard(tx, env, job, asset, ending);
    }
    tx.delete::<Asset>(&asset.key())?;
    leftover::open(tx, env, job, asset, ending)
}
