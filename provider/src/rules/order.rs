//! What a create sends. It is fitted to the driver before it is first sent, and never after.

use super::{Env, deletion, lookup, needs, safety};
use crate::model::{
    Asset, AssetKind, CsiName, Facts, Form, FrameworkName, Item, Map, NameFormat, Order, Placement,
    Quirks, Reason, Result, refuse,
};

/// What Kubernetes tells a driver of the claim that a volume is for.
const PVC_NAME: &str = "csi.storage.k8s.io/pvc/name";
const PVC_NAMESPACE: &str = "csi.storage.k8s.io/pvc/namespace";
const PV_NAME: &str = "csi.storage.k8s.io/pv/name";
/// How drivers spell each of them within a parameter.
const TEMPLATES: [(&str, [&str; 2]); 3] = [
    (PVC_NAME, ["${pvc.metadata.name}", "${.PVC.name}"]),
    (
        PVC_NAMESPACE,
        ["${pvc.metadata.namespace}", "${.PVC.namespace}"],
    ),
    (PV_NAME, [PV_TEMPLATE, "${.PV.name}"]),
];
pub const PV_TEMPLATE: &str = "${pv.metadata.name}";

/// Whether a parameter describes one volume, and so is not for its copies.
pub fn is_metadata(key: &str) -> bool {
    TEMPLATES
        .iter()
        .any(|(its, _)| its.eq_ignore_ascii_case(key))
}

/// Drivers ignore the case of keys.
pub fn values<'a>(parameters: &'a Map, key: &'a str) -> impl Iterator<Item = &'a String> {
    let named = parameters
        .iter()
        .filter(|(its, _)| its.eq_ignore_ascii_case(key));
    named.map(|(_, value)| value)
}

/// The keys that a value has templates for.
fn asks_for(value: &str) -> Vec<&'static str> {
    let asked =
        (TEMPLATES.iter()).filter(|(_, spellings)| spellings.iter().any(|it| value.contains(it)));
    asked.map(|(key, _)| *key).collect()
}

/// Whether each volume would get another value.
pub fn is_unique(value: &str) -> bool {
    asks_for(value).iter().any(|key| *key != PVC_NAMESPACE)
}

/// A parameter's value as the driver will fill it in.
pub fn filled(value: &str, parameters: &Map) -> String {
    let mut filled = value.to_owned();
    for (key, [template, _]) in TEMPLATES {
        if let Some(with) = values(parameters, key).next() {
            filled = filled.replace(template, with);
        }
    }
    filled
}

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
        if let (
            Form::Mount {
                fs_type: fs_type @ None,
                ..
            },
            None,
        ) = (&mut access.form, source)
        {
            *fs_type = quirks.fs_type.map(str::to_owned);
        }
        deletion::check_flags(quirks, &access.form)
            .map_err(|error| safety::advise(error, "remove the flag"))?;
        asset.spec.access = access.clone();
        if let Some(key) = quirks.location_parameter.filter(|_| quirks.needs_location)
            && values(&order.parameters, key).all(String::is_empty)
        {
            order
                .parameters
                .retain(|its, _| !its.eq_ignore_ascii_case(key));
            order.parameters.insert(key.into(), PV_TEMPLATE.into());
        }
        add_metadata(order, asset);
        needs::check_map("parameters", &order.parameters)?;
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

/// A disk's name can be used again, and a directory of that name may be somebody else's. So
/// where a template has the claim's name without the volume's, the one includes the other.
fn add_metadata(order: &mut Order, disk: &Asset) {
    let (parameters, volume) = (&mut order.parameters, &order.csi_name);
    let asked: Vec<_> = parameters.values().map(|value| asks_for(value)).collect();
    if asked.iter().all(Vec::is_empty) {
        return;
    }
    let given = |key| values(parameters, key).next().cloned();
    let mut claim = given(PVC_NAME).unwrap_or_else(|| disk.at.name.to_string());
    if (asked.iter()).any(|keys| keys.contains(&PVC_NAME) && !keys.contains(&PV_NAME)) {
        claim = format!("{claim}-{volume}");
    }
    let owner = disk.framework().map_or("default", FrameworkName::as_str);
    let namespace = given(PVC_NAMESPACE).unwrap_or_else(|| owner.to_owned());
    parameters.retain(|key, _| !is_metadata(key));
    parameters.extend([
        (PVC_NAME.to_owned(), claim),
        (PVC_NAMESPACE.to_owned(), namespace),
        (PV_NAME.to_owned(), volume.to_string()),
    ]);
}

pub fn place(order: &mut Order, facts: &Facts) {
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
