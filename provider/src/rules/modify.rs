//! Changing a volume's mutable parameters.

use super::{
    Env,
    job::{Job, Then},
    lookup, needs,
    start::Start,
};
use crate::model::{Asset, Map, Read, Reason, Result, Work, Write, refuse};

pub fn start(tx: &impl Read, env: &Env<'_>, disk: &Asset, parameters: &Map) -> Result<Start> {
    lookup::ready(disk)?;
    if parameters.is_empty() {
        refuse!(
            Reason::InvalidArgument,
            "give at least one parameter to change"
        );
    }
    needs::check_map("parameters", parameters)?;
    let parameters = parameters.clone();
    Ok(Job::queued(tx, env, disk, Work::Modify { parameters })?.into())
}

pub fn modified(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Then> {
    if let Work::Modify { parameters } = &job.intent.work {
        let mut disk = lookup::asset_of(tx, &job.intent)?;
        disk.mutable_parameters.extend(parameters.clone());
        tx.put(&disk)?;
    }
    job.finish(tx, env)
}
