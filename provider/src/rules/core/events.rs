//! Writing the history. An event goes into the transaction of the change that it tells of.

use super::env::Env;
use crate::model::{
    Asset, AssetKind, Event, EventKind, KeyPart, Operation, OperationState, Result, Text, Write,
};

pub fn new(env: &Env<'_>, kind: EventKind, text: impl AsRef<str>, unique: &str) -> Event {
    Event::new(env.now, &env.me.member, kind, Text::new(text), unique)
}

pub fn about(
    tx: &mut impl Write,
    env: &Env<'_>,
    kind: EventKind,
    asset: &Asset,
    text: impl AsRef<str>,
) -> Result<()> {
    let event = new(env, kind, text, &asset.at.id.key());
    tx.put(&event.about(&asset.site.plugin, Some(&asset.at)))
}

pub(super) fn ended(tx: &mut impl Write, env: &Env<'_>, operation: &Operation) -> Result<()> {
    // The operation that it is a step of tells of it.
    let (Some(request), None) = (&operation.request, &operation.part_of) else {
        return Ok(());
    };
    let who = operation
        .requested_by
        .as_ref()
        .map_or("a caller", Text::as_str);
    let outcome = match operation.state {
        OperationState::Finished => "it finished",
        OperationState::Cancelled => "it was cancelled",
        _ => "it failed",
    };
    let text = match &operation.message {
        Some(message) => format!("{who} asked to {request}, and {outcome}: {message}"),
        None => format!("{who} asked to {request}, and {outcome}"),
    };
    let asset = operation.asset.as_ref();
    tx.put(&Event {
        disk: operation.disk().or(operation.source_disk.as_ref()).cloned(),
        snapshot: asset.and_then(|it| it.name_if(AssetKind::Snapshot).cloned()),
        plugin: operation.site.as_ref().map(|it| it.plugin.clone()),
        operation: Some(operation.key.clone()),
        requested_by: operation.requested_by.clone(),
        ..new(env, EventKind::Operation, text, &operation.key.key())
    })
}
