//! Adopting a volume that the plugin already has.

use super::{
    Env, claims, create,
    job::{Ending, Job, Then},
    lookup, needs, spec,
    start::Start,
};
use crate::model::{
    AdoptDisk, Asset, AssetKind, AssetState, BackendId, Call, Description, Difference, Finding,
    Map, Object, Operation, Result, Standing, Step, Text, Work, Write,
};

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    request: &AdoptDisk,
) -> Result<Start> {
    if let Some(earlier) = create::same_name(tx, operation, AssetKind::Disk, &request.name)? {
        return Ok(earlier);
    }
    needs::check_map("context", &request.context)?;
    let (site, spec, _) = spec::resolve(env, &request.choice, &Map::new(), None)?;
    let object = Object {
        site: site.clone(),
        kind: AssetKind::Disk,
        id: request.volume_id.clone(),
    };
    claims::check_free(tx, &object)?;
    claims::check_not_stranded(tx, env, &object)?;

    let disk = Asset {
        context: request.context.clone(),
        protected: true,
        ..create::record(env, operation, AssetKind::Disk, &request.name, site, spec)
    };
    operation.backend_id = Some(object.id.clone());
    tx.put(&disk)?;
    Ok(Job::first(
        env,
        &disk,
        Work::Adopt {
            volume_id: object.id,
        },
    )
    .into())
}

pub fn call(env: &Env<'_>, disk: &Asset, id: BackendId) -> (Step, Call) {
    let call = Call::Validate {
        volume: disk.volume(id),
        parameters: disk.spec.parameters.clone(),
        trial: env.catalog.mount_root.join(disk.at.id.to_string()),
    };
    (Step::Validate, call)
}

/// The claim is taken only now, so a delete that got in first wins and the adoption fails.
pub fn confirmed(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    found: Description,
) -> Result<Then> {
    let (Work::Adopt { volume_id }, Some(_)) = (&job.intent.work, &job.intent.operation) else {
        return Ok(Then::Close);
    };
    let mut disk = lookup::asset_of(tx, &job.intent)?;
    let object = Object {
        site: disk.site.clone(),
        kind: AssetKind::Disk,
        id: volume_id.clone(),
    };
    let claim = claims::get(tx, &object)?;
    let obstacle = match claim.as_ref().map(|claim| &claim.standing) {
        Some(Standing::Deleted(at)) if (job.intent.created_at..=env.now).contains(at) => {
            Some(format!("{object} has just been deleted"))
        }
        _ => claims::check_free(tx, &object)
            .err()
            .map(|refusal| refusal.to_string()),
    };
    if let Some(obstacle) = obstacle {
        return create::discard(tx, env, job, &disk, Ending::failed(obstacle));
    }

    let listed_size = match tx
        .get::<Finding>(&object.key())?
        .map(|finding| finding.difference)
    {
        Some(Difference::Untracked { size } | Difference::Unsettled { size }) => size,
        _ => None,
    };
    claims::put(tx, &object, Standing::Held(disk.at.key()), true)?;
    disk.set_state(AssetState::Ready, env.now);
    disk.backend_id = Some(object.id);
    disk.size = found.size.or(listed_size);
    disk.topology = found.topology;
    disk.context = found.context.into_iter().chain(disk.context).collect();
    tx.put(&disk)?;
    if let Some(operation) = job.operation().filter(|_| found.unproven) {
        operation.message = Some(Text::new(
            "the plugin cannot say whether this volume exists; publish the disk and look at it before you rely on it",
        ));
    }
    job.finish(tx, env)
}
