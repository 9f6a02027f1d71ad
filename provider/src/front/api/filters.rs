//! What a list request asks for, as a test of each record.

use super::{replies, requests::optional};
use crate::{
    engine::EventFilter,
    model::{Asset, AssetName, FrameworkName, Operation, PluginName, Result, Time, has_labels},
    proto::{self, AssetState, OperationState},
};

pub fn assets(request: &proto::ListRequest) -> Result<impl Fn(&Asset) -> bool + Clone + use<>> {
    let plugin = optional::<PluginName>(&request.plugin)?;
    let framework = optional::<FrameworkName>(&request.framework)?;
    let (state, labels) = (request.state(), request.labels.clone());
    Ok(move |asset: &Asset| {
        has_labels(&asset.labels, &labels)
            && plugin.as_ref().is_none_or(|it| *it == asset.site.plugin)
            && (framework.is_none() || framework.as_ref() == asset.framework())
            && (state == AssetState::Unspecified || state == replies::shown_state(asset))
    })
}

pub fn operations(
    request: &proto::ListOperationsRequest,
) -> Result<impl Fn(&Operation) -> bool + Clone + use<>> {
    let framework = optional::<FrameworkName>(&request.framework)?;
    let disk = optional::<AssetName>(&request.disk)?;
    let state = request.state();
    Ok(move |it: &Operation| {
        (framework.is_none() || framework == it.key.framework)
            && (disk.is_none() || disk.as_ref() == it.disk())
            && (state == OperationState::Unspecified || state == replies::operation_state(it.state))
    })
}

pub fn events(request: &proto::ListEventsRequest) -> Result<EventFilter> {
    let since = request
        .since
        .and_then(|it| std::time::SystemTime::try_from(it).ok());
    Ok(EventFilter {
        disk: optional(&request.disk)?,
        since: since.map_or(Time::default(), Time::from),
    })
}
