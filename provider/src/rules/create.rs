//! Creating disks and snapshots.

use super::{
    Env, claims, directories,
    job::{Ending, Job, Then},
    leftover, lookup, needs, order, sources, spec,
    start::{Start, bind},
};
use crate::model::{
    Asset, AssetId, AssetKind, AssetName, AssetRef, AssetState, Call, Caller, CreateDisk, CsiName,
    Description, Facts, Item, Map, Object, Operation, Order, Placement, Read, Reason, Record,
    Request, Result, Site, Source, Spec, Stall, Standing, Step, Time, Work, Write, refuse,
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
    let (site, spec, profile) =
        spec::resolve(env, &request.choice, &request.parameters, from.as_ref())?;
    needs::check_map("parameters", &spec.parameters)?;

    let size = match (&from, request.size) {
        (Some(from), asked) => {
            let size = spec::size_of_copy(tx, from, asked)?;
            sources::check_not_growing(tx, from, size)?;
            size
        }
        (None, Some(size)) => size,
        (None, None) => refuse!(
            Reason::InvalidArgument,
            "disk {} needs a size, such as 10GiB",
            request.name
        ),
    };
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
        annotations: request.annotations.clone(),
        node_expansion_due: from.as_ref().is_some_and(|it| it.node_expansion_due),
        node_expansion_guessed: from.is_some_and(|it| it.node_expansion_guessed),
        ..record(env, operation, AssetKind::Disk, &request.name, site, spec)
    };
    begin(tx, env, operation, asset, parameters, item)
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
        may_hold: disk.may_hold,
        disk_size: disk.size,
        scratch: disk.scratch,
        node_expansion_due: disk.node_expansion_due,
        node_expansion_guessed: disk.node_expansion_guessed,
        ..record(
            env,
            operation,
            AssetKind::Snapshot,
            name,
            disk.site,
            disk.spec,
        )
    };
    begin(tx, env, operation, asset, parameters, item)
}

/// The same request for a name that exists joins the operation that made it. It is
/// not sent again: if the volume were lost, a replay would hide that with an empty one.
pub fn same_name(
    tx: &impl Read,
    operation: &Operation,
    kind: AssetKind,
    name: &AssetName,
) -> Result<Option<Start>> {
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

fn source(asset: &Asset) -> Result<Source> {
    Ok(Source {
        asset: asset.at.key(),
        id: lookup::ready(asset)?.clone(),
    })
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
        may_hold: None,
        disk_size: None,
        spec,
        source: None,
        context: Map::new(),
        topology: Vec::new(),
        mutable_parameters: Map::new(),
        annotations: Map::new(),
        protected: false,
        scratch: matches!(operation.request, Some(Request::CreateScratchDisk(_))),
        node_expansion_due: false,
        node_expansion_guessed: false,
        read_by: None,
        stall: None,
    };
    bind(operation, &asset);
    operation.kept = true;
    asset
}

fn begin(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    mut asset: Asset,
    parameters: Map,
    item: Item,
) -> Result<Start> {
    let mut order = Order::new(CsiName::generated(env.nonce), parameters, item);
    order::fit(
        env,
        lookup::quirks(tx, env, &asset.site)?,
        &mut order,
        &mut asset,
    )?;
    // "This node" is the one that was asked, even if another member makes the call.
    if let Some(facts) = env
        .host
        .facts(&asset.site.plugin)
        .filter(|_| asset.site.member.is_none())
    {
        order::place(&mut order, &facts);
    }
    asset.source = order.source().map(|source| source.asset);
    operation.csi_name = asset.csi_name.clone();
    tx.put(&asset)?;
    Ok(Job::first(env, &asset, Work::Create(order)).into())
}

/// While no attempt can have made anything, a create follows the driver and the configuration.
pub fn prepare(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, facts: &Facts) -> Result<()> {
    let intent = &mut job.intent;
    let Work::Create(order) = &intent.work else {
        return Ok(());
    };
    let (plugin, profile) = (&intent.site.plugin, intent.profile.as_ref());
    let secrets = env.catalog.secrets_now(plugin, profile);
    // So that correcting a mistyped secrets_file gets the create going.
    let has_other_secrets = secrets != intent.secrets
        && order.source().is_none()
        && !intent.progress.doubt
        && profile.is_none_or(|name| env.catalog.profiles.contains_key(name));
    if !order.provisional && !has_other_secrets {
        return Ok(());
    }
    let (mut order, mut asset) = (order.clone(), lookup::asset_of(tx, intent)?);
    if has_other_secrets {
        (asset.spec.secrets, intent.secrets) = (secrets.clone(), secrets);
    }
    if order.provisional {
        order::fit(env, Some(facts.quirks()), &mut order, &mut asset)?;
        // While it is still known never to have been sent, so that no leftover follows.
        directories::check_order(facts.quirks(), &order)?;
    }
    intent.work = Work::Create(order);
    if let Some(operation) = job.operation() {
        operation.csi_name = asset.csi_name.clone();
    }
    tx.put(&asset)
}

/// The order is complete, and stored with the attempt, before it is first sent.
pub fn call(order: &mut Order, facts: &Facts) -> (Step, Call) {
    order::place(order, facts);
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
        Some(Standing::Held(holder)) if holder.id != asset.at.id => {
            let holder = lookup::name(tx, *holder);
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
            Standing::Held(asset.at.key()),
            claim.is_some_and(|claim| claim.spared),
        )?;
    }
    asset.backend_id = Some(made.id.clone());
    if let Some(operation) = job.operation() {
        operation.backend_id = asset.backend_id.clone();
    }
    job.intent.progress.doubt = false;
    if let Some(defect) = defect(tx, &order, &made) {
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
    progress.failures = progress.failures.saturating_add(1);
    job.back_off(env)
}

fn defect(tx: &impl Read, order: &Order, made: &Description) -> Option<String> {
    let Item::Volume { size, source, .. } = &order.item else {
        return None;
    };
    if let Some(actual) = made.size.filter(|actual| actual < size) {
        return Some(format!("it holds {actual} and not the {size} asked for"));
    }
    let ignored = source
        .as_ref()
        .filter(|source| made.source.as_ref() != Some(&source.id));
    ignored.map(|source| {
        format!(
            "does not say that it was filled from {}",
            lookup::name(tx, source.asset)
        )
    })
}

/// A plugin that gives two ids for one name leaves the first to be reported as untracked.
fn release_id(tx: &mut impl Write, asset: &Asset) -> Result<()> {
    asset.object().map_or(Ok(()), |object| {
        claims::change(tx, &object, Standing::Released, |claim| {
            claim.secrets = asset.spec.secrets.clone();
        })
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
    let is_unsent = job.intent.order().is_some_and(|order| order.provisional);
    if asset.backend_id.is_none() && (is_unsent || !job.may_have_taken_effect(tx)?) {
        return discard(tx, env, job, asset, ending);
    }
    tx.delete::<Asset>(&asset.key())?;
    leftover::open(tx, env, job, asset, ending)
}
