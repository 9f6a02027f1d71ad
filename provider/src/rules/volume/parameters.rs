//! A create's parameters, and the Kubernetes templates that drivers fill in within them.

use crate::model::{Asset, FrameworkName, Map, Order, Reason, Result, refuse};

/// CSI's limit for a map.
const MAX_MAP_BYTES: usize = 4096;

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

/// A disk's name can be used again, and a directory of that name may be somebody else's. So
/// where a template has the claim's name without the volume's, the one includes the other.
pub fn add_metadata(order: &mut Order, disk: &Asset) {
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

pub fn check_map(what: &str, map: &Map) -> Result<()> {
    let bytes: usize = map.iter().map(|(key, value)| key.len() + value.len()).sum();
    if bytes > MAX_MAP_BYTES {
        refuse!(
            Reason::InvalidArgument,
            "the {what} come to {bytes} bytes, and CSI allows {MAX_MAP_BYTES}"
        );
    }
    if map.contains_key("") {
        refuse!(
            Reason::InvalidArgument,
            "one of the {what} has no key; write KEY=VALUE"
        );
    }
    Ok(())
}
