//! StorageClass and VolumeSnapshotClass manifests, in YAML or JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use strum::VariantArray;

use super::{Import, Imported, secrets_file};
use crate::{
    config::file::{Document, Error},
    model::{Map, Stage},
};

/// Of the parameters that Kubernetes takes for itself.
const RESERVED: &str = "csi.storage.k8s.io/";
const MAX_TOPOLOGIES: usize = 1000;
/// How the keys of these stages' secrets used to start.
const EARLIER_KEYS: [(Stage, &str); 5] = [
    (Stage::Provisioner, "csiProvisioner"),
    (Stage::ControllerPublish, "csiControllerPublish"),
    (Stage::NodeStage, "csiNodeStage"),
    (Stage::NodePublish, "csiNodePublish"),
    (Stage::Snapshotter, "csiSnapshotter"),
];

/// Any object. A string keeps its spelling, so that `0755` and `1.10` stay as they are.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manifest {
    kind: String,
    metadata: Option<Metadata>,
    items: Option<Vec<Self>>,
    provisioner: Option<String>,
    #[serde(alias = "snapshotter")]
    driver: Option<String>,
    parameters: Option<BTreeMap<String, Option<String>>>,
    mount_options: Option<Vec<String>>,
    reclaim_policy: Option<String>,
    deletion_policy: Option<String>,
    volume_binding_mode: Option<String>,
    allow_volume_expansion: Option<bool>,
    allowed_topologies: Option<Vec<Term>>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    annotations: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    match_label_expressions: Vec<Expression>,
}

#[derive(Deserialize)]
struct Expression {
    key: String,
    values: Vec<String>,
}

struct Class {
    is_default: bool,
    profile: Imported,
}

pub fn read(document: &Document) -> Result<Import, Error> {
    let manifests: Vec<Manifest> =
        serde_saphyr::from_multiple(document.text()).map_err(|error| {
            let hint = match document.text().contains("{{") {
                true => "; if it is a Helm template, import what `helm template` prints",
                false => "",
            };
            // A snippet could show a Secret.
            let why = error.without_snippet();
            document.error(
                None,
                format!("cannot be read as Kubernetes manifests: {why}{hint}"),
            )
        })?;
    let flat = manifests
        .into_iter()
        .flat_map(|mut it| it.items.take().unwrap_or(vec![it]));

    let (mut import, mut storage, mut snapshots) = (Import::default(), Vec::new(), Vec::new());
    for manifest in flat {
        let (kind, name) = (manifest.kind.as_str(), manifest.name());
        let refuse = |why: String| document.error(None, format!("{kind} {name}: {why}"));
        match (kind, &manifest.provisioner, &manifest.driver) {
            ("StorageClass" | "", Some(driver), _) if driver.contains('/') => {
                let why = format!("StorageClass {name}, since {driver} is not a CSI driver");
                import.skipped.push(why);
            }
            ("StorageClass" | "", Some(driver), _) => {
                storage.push(manifest.storage_class(driver).map_err(refuse)?);
            }
            ("VolumeSnapshotClass" | "", _, Some(driver)) => {
                snapshots.push(manifest.snapshot_class(driver));
            }
            ("StorageClass" | "VolumeSnapshotClass", ..) => {
                return Err(refuse("it names no driver".into()));
            }
            ("", ..) => {}
            _ => import.skipped.push(format!("{kind} {name}")),
        }
    }
    import.profiles = combine(&storage, &snapshots);
    Ok(import)
}

/// A snapshot takes its settings from its disk's profile, so each profile gets one class of each kind.
fn combine(storage: &[Class], snapshots: &[Class]) -> Vec<Imported> {
    let partner = |of: &Class, among: &[Class]| {
        let same = among
            .iter()
            .rev()
            .filter(|it| go_together(&it.profile, &of.profile));
        let best = same.max_by_key(|it| (it.profile.name == of.profile.name, it.is_default));
        best.map(|it| it.profile.clone())
    };
    let both = |mut disks: Imported, snapshots: Option<Imported>| {
        if let Some(it) = snapshots {
            disks.comments.extend(it.comments);
            disks.left_out.extend(it.left_out);
            disks.keys.snapshot_parameters = it.keys.snapshot_parameters;
            disks.keys.secrets_files.extend(it.keys.secrets_files);
        }
        disks
    };
    let of_storage = |it: &Class| both(it.profile.clone(), partner(it, snapshots));
    let mut profiles = Vec::from_iter(storage.iter().map(of_storage));
    for class in snapshots {
        let (name, own) = (class.profile.name.clone(), class.profile.clone());
        profiles.push(match partner(class, storage) {
            Some(disks) if disks.name == name => continue,
            Some(disks) => Imported {
                name,
                ..both(disks, Some(own))
            },
            None => {
                let mut alone = own;
                let advice =
                    "Snapshots follow their disk's profile, so add these keys to that one.";
                alone.comments.push(advice.into());
                alone
            }
        });
    }
    profiles
}

/// For a class of each kind. A parameter that both have, such as Ceph's `clusterID`, must agree.
fn go_together(one: &Imported, other: &Imported) -> bool {
    let agree = |disks: &Imported, snapshots: &Imported| {
        let mut parameters = snapshots.keys.snapshot_parameters.iter();
        parameters.all(|(key, value)| disks.keys.parameters.get(key).is_none_or(|it| it == value))
    };
    one.driver == other.driver && agree(one, other) && agree(other, one)
}

impl Manifest {
    fn name(&self) -> &str {
        self.metadata.as_ref().map_or("", |it| &it.name)
    }

    fn storage_class(&self, driver: &str) -> Result<Class, String> {
        let parameters = self.parameters.iter().flat_map(BTreeMap::keys);
        if let Some(key) = (self.others.keys().chain(parameters))
            .find(|it| it.eq_ignore_ascii_case("reclaimPolicy"))
        {
            return Err(format!(
                "{key} is misspelt or misplaced, so it would have no effect; write reclaimPolicy beside provisioner"
            ));
        }
        let is_its = |stage: &Stage| !matches!(stage, Stage::Snapshotter | Stage::SnapshotterList);
        let (mut class, mut parameters) = self.class("StorageClass", driver, is_its);
        let profile = &mut class.profile;
        let general = take_secret(&mut parameters, &[RESERVED.into()], profile, "general");
        let Imported { keys, left_out, .. } = profile;
        keys.secrets_file = general;
        if let (None, Some(file)) = (
            &keys.secrets_file,
            keys.secrets_files.get(&Stage::ControllerExpand),
        ) {
            // As Kubernetes does.
            let file = file.clone();
            keys.secrets_files
                .entry(Stage::ControllerModify)
                .or_insert(file);
        }
        // The driver gets the plain key too.
        let plain = (parameters.iter()).find(|(key, _)| key.eq_ignore_ascii_case("fstype"));
        let plain = plain.map(|(_, it)| it.clone());
        let fs_type = parameters.remove(&format!("{RESERVED}fstype")).or(plain);
        keys.fs_type = fs_type.filter(|it| !it.is_empty());
        keys.parameters = for_the_driver(parameters, left_out);
        keys.mount_flags = self.mount_options.clone().unwrap_or_default();
        keys.topology = topologies(self.allowed_topologies.iter().flatten())?;

        // Whatever is not plainly a delete keeps the data.
        let policy = self.reclaim_policy.as_ref();
        if let Some(policy) = policy.filter(|it| !it.eq_ignore_ascii_case("Delete")) {
            keys.protect = true;
            profile.comments.push(format!(
                "For reclaimPolicy: {policy}, its disks are protected. `diskward disk forget` drops one and keeps its volume."
            ));
        }
        if self.allow_volume_expansion == Some(false) {
            left_out.push("allowVolumeExpansion: false; a disk grows whenever you ask".into());
        }
        if let Some(mode) = self
            .volume_binding_mode
            .as_ref()
            .filter(|it| *it != "Immediate")
        {
            left_out.push(format!(
                "volumeBindingMode: {mode}; a disk is made at once, for the node that is asked"
            ));
        }
        if class.is_default {
            left_out.push(
                "being the default class; name it with --profile, or as Docker's default_profile"
                    .into(),
            );
        }
        Ok(class)
    }

    fn snapshot_class(&self, driver: &str) -> Class {
        let is_its = |stage: &Stage| matches!(stage, Stage::Snapshotter | Stage::SnapshotterList);
        let (mut class, parameters) = self.class("VolumeSnapshotClass", driver, is_its);
        let Imported { keys, left_out, .. } = &mut class.profile;
        keys.snapshot_parameters = for_the_driver(parameters, left_out);
        if let Some(policy) = self.deletion_policy.as_ref().filter(|it| *it != "Delete") {
            left_out.push(format!(
                "deletionPolicy: {policy}; `diskward snapshot destroy` deletes a snapshot, and `snapshot forget` keeps it"
            ));
        }
        class
    }

    /// What both kinds have, and the parameters that are left.
    fn class(&self, kind: &str, driver: &str, has: impl Fn(&Stage) -> bool) -> (Class, Map) {
        let unknown = self.others.keys().filter(|key| *key != "apiVersion");
        let mut profile = Imported {
            name: self.name().to_owned(),
            comments: vec![format!(
                "From the {kind} {}, for the driver {driver}.",
                self.name()
            )],
            left_out: unknown.map(|key| format!("the field {key}")).collect(),
            driver: driver.to_owned(),
            ..Imported::default()
        };
        let pairs = self.parameters.iter().flatten();
        let mut parameters: Map = pairs
            .map(|(key, it)| (key.clone(), it.clone().unwrap_or_default()))
            .collect();
        for stage in Stage::VARIANTS.iter().copied().filter(has) {
            let earlier = EARLIER_KEYS.iter().filter(|it| it.0 == stage);
            let mut starts = vec![format!("{RESERVED}{stage}-")];
            starts.extend(earlier.map(|it| it.1.to_owned()));
            let file = take_secret(&mut parameters, &starts, &mut profile, &stage.to_string());
            (profile.keys.secrets_files).extend(file.map(|it| (stage, it)));
        }
        let mut annotations = self
            .metadata
            .iter()
            .flat_map(|it| &it.annotations)
            .flatten();
        let class = Class {
            is_default: annotations.any(|(key, value)| {
                key.ends_with("/is-default-class") && value.as_deref() == Some("true")
            }),
            profile,
        };
        (class, parameters)
    }
}

/// Takes out the parameters that name a Secret, and returns the file that stands for it.
fn take_secret(
    parameters: &mut Map,
    starts: &[String],
    profile: &mut Imported,
    stage: &str,
) -> Option<String> {
    let mut take = |ends: [&str; 2]| {
        let keys = starts
            .iter()
            .flat_map(|start| ends.map(|end| format!("{start}{end}")));
        Vec::from_iter(keys.filter_map(|key| parameters.remove(&key)))
            .into_iter()
            .next()
    };
    let namespace = take(["secret-namespace", "SecretNamespace"]).unwrap_or("default".into());
    let name = take(["secret-name", "SecretName"])?;
    let (secret, is_template) = (
        format!("{namespace}/{name}"),
        (namespace.clone() + &name).contains("${"),
    );
    let file = match is_template {
        true => secrets_file(&format!("{}.{stage}", profile.name)),
        false => secrets_file(&format!("{namespace}.{name}")),
    };
    if is_template {
        profile.left_out.push(format!(
            "the Secret {secret}, which differs for each volume; all disks get {file}, so make a profile for each account"
        ));
    }
    let advice =
        format!("Write the Secret {secret} to {file}, as KEY=value lines and not in base64.");
    if !is_template && !profile.comments.contains(&advice) {
        profile.comments.push(advice);
    }
    Some(file)
}

fn for_the_driver(mut parameters: Map, left_out: &mut Vec<String>) -> Map {
    let reserved = parameters.extract_if(.., |key, _| key.starts_with(RESERVED));
    left_out.extend(reserved.map(|(key, _)| format!("the parameter {key}")));
    parameters
}

/// A term allows every combination of its keys' values.
fn topologies<'a>(terms: impl Iterator<Item = &'a Term>) -> Result<Vec<Map>, String> {
    let mut all = Vec::new();
    for term in terms {
        let mut places = vec![Map::new()];
        for Expression { key, values } in &term.match_label_expressions {
            if values.is_empty() || places.len() * values.len() > MAX_TOPOLOGIES {
                return Err(format!(
                    "allowedTopologies must come to between 1 and {MAX_TOPOLOGIES} places; check the values of {key}"
                ));
            }
            let with = |place: &Map, value: &String| {
                Map::from_iter(
                    place
                        .clone()
                        .into_iter()
                        .chain([(key.clone(), value.clone())]),
                )
            };
            let each = places
                .iter()
                .flat_map(|place| values.iter().map(move |it| with(place, it)));
            places = each.collect();
        }
        all.extend(places.into_iter().filter(|it| !it.is_empty()));
    }
    Ok(all)
}
