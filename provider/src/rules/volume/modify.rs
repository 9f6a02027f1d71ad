//! Changing a volume's mutable parameters.

use super::parameters;
use crate::{
    model::{
        AssetName, Call, Capability, Facts, Intent, Map, Modification, Reason, Result, Step, Work,
        Write, refuse,
    },
    rules::core::{Abilities, Admission, Cx, Job, Kind, Start, Success, Then, lookup},
};

pub fn start(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    parameters: &Map,
) -> Result<Start> {
    let disk = &cx.disk(name)?;
    lookup::ready(disk)?;
    if parameters.is_empty() {
        refuse!(
            Reason::InvalidArgument,
            "give at least one parameter to change"
        );
    }
    parameters::check_map("parameters", parameters)?;
    let parameters = parameters.clone();
    let work = Work::Modify(Modification { parameters });
    Ok(Job::queued(cx.tx, cx.env, disk, work)?.into())
}

impl<T: Write> Kind<T> for Modification {
    fn check_plugin(&self, _: &T, _: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        plugin.need(Capability::ModifyVolume)
    }

    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        Ok(cx.job.intent.operation.is_none().then_some(Then::Close))
    }

    fn call(&self, cx: &mut Cx<'_, T>, _: &Facts) -> Result<Option<(Step, Call)>> {
        let id = lookup::volume_of(&cx.job.intent, &cx.asset()?)?.id;
        let parameters = self.parameters.clone();
        Ok(Some((Step::Modify, Call::Modify { id, parameters })))
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, _: Success) -> Result<Then> {
        let mut disk = cx.asset()?;
        disk.mutable_parameters.extend(self.parameters.clone());
        cx.tx.put(&disk)?;
        cx.finish()
    }
}
