//! What a create sends. It is fitted to the driver before it is first sent, and never after.

use super::{deletion, parameters};
use crate::{
    model::{
        AccessMode, Asset, AssetKind, Call, Capability, CsiName, Facts, Form, Item, NameFormat,
        Order, Placement, Quirks, Reason, Result, Step, Zones, lies_in, refuse,
    },
    rules::core::{Env, lookup},
};

/// Names the volume, and adds what the driver would get under Kubernetes.
/// `quirks` is `None` for a plugin that has never answered.
pub fn fit(
    env: &Env<'_>,
    quirks: Option<&Quirks>,
    order: &mut Order,
    asset: &mut Asset,
) -> Result<()> {
    order.provisional = quirks.is_none() && order.kind() == AssetKind::Disk;
    if let (Some(quirks), Item::Volume { access, source, .. }) = (quirks, &mut order.item) {
        order.csi_name = name(env, quirks, asset)?;
        // A copy has its file system already.
        if let (Form::Mount { fs_type, .. }, None) = (&mut access.form, source)
            && fs_type.is_none()
        {
            *fs_type = quirks.fs_type.map(str::to_owned);
        }
        deletion::check_flags(quirks, &access.form)
            .map_err(|error| error.advise("remove the flag"))?;
        asset.spec.access = access.clone();
        if let Some(key) = quirks.location_parameter.filter(|_| quirks.needs_location)
            && parameters::values(&order.parameters, key).all(String::is_empty)
        {
            order
                .parameters
                .retain(|its, _| !its.eq_ignore_ascii_case(key));
            order
                .parameters
                .insert(key.into(), parameters::PV_TEMPLATE.into());
        }
        parameters::add_metadata(order, asset);
        parameters::check_map("parameters", &order.parameters)?;
    }
    asset.csi_name = Some(order.csi_name.clone());
    Ok(())
}

fn name(env: &Env<'_>, quirks: &Quirks, disk: &Asset) -> Result<CsiName> {
    let plugin = &disk.site.plugin;
    let needed: Option<NameFormat> = quirks.name_format.map(str::parse).transpose()?;
    let chosen = lookup::offer(env, Some(plugin))?.name_format.as_ref();
    let Some(format) = chosen.or(needed.as_ref()) else {
        return Ok(CsiName::generated(disk.at.id.0));
    };
    let name = format.name(disk.at.id);
    if needed.is_some_and(|needed| !needed.occurs_in(name.as_str())) {
        refuse!(
            Reason::InvalidArgument,
            "the driver of plugin {plugin} could never delete a volume named {name}; remove its name_format, or have {} in it",
            quirks.name_format.unwrap_or_default()
        );
    }
    Ok(name)
}

pub fn place(order: &mut Order, facts: &Facts) {
    let Item::Volume { placement, .. } = &mut order.item else {
        return;
    };
    let home = facts.home();
    *placement = match placement {
        Placement::ThisNode => home.cloned().map_or(Placement::Anywhere, Placement::Within),
        Placement::OneOf(required) => {
            let (required, mut preferred) = (required.clone(), required.clone());
            preferred.sort_by_key(|it| !home.is_some_and(|home| lies_in(home, it)));
            Placement::Among(
                Zones {
                    required,
                    preferred,
                }
                .into(),
            )
        }
        Placement::Anywhere | Placement::Within(_) | Placement::Among(_) => return,
    };
}

/// The order is complete, and stored with the attempt, before it is first sent.
pub fn call(order: &mut Order, facts: &Facts) -> (Step, Call) {
    place(order, facts);
    (Step::Create(order.kind()), Call::Create(order.clone()))
}

pub fn capabilities(order: &Order) -> Vec<Capability> {
    let mut needs = vec![to_make(order.kind())];
    if let Item::Volume {
        access,
        placement,
        source,
        ..
    } = &order.item
    {
        needs.extend(source.as_ref().map(|source| match source.asset.kind {
            AssetKind::Disk => Capability::CloneVolume,
            AssetKind::Snapshot | AssetKind::Group => Capability::CreateDeleteSnapshot,
        }));
        if !matches!(placement, Placement::ThisNode | Placement::Anywhere) {
            needs.push(Capability::VolumeAccessibilityConstraints);
        }
        if matches!(
            access.mode,
            AccessMode::SingleNodeSingleWriter | AccessMode::SingleNodeMultiWriter
        ) {
            needs.push(Capability::SingleNodeMultiWriter);
        }
    }
    needs
}

pub fn to_make(kind: AssetKind) -> Capability {
    match kind {
        AssetKind::Disk => Capability::CreateDeleteVolume,
        AssetKind::Group => Capability::CreateDeleteGetVolumeGroupSnapshot,
        AssetKind::Snapshot => Capability::CreateDeleteSnapshot,
    }
}
