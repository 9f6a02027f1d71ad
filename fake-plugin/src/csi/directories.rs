//! The quirk `directories`: a volume is whatever directory its id or context names.
//!
//! Records are kept so that a test can read them, but no answer depends on them.

use std::path::PathBuf;

use csi_proto as csi;
use tonic::Status;

use super::{Context, Reply, checks::missing, listing, volumes};
use crate::{
    Access, Capability, Deleter, Quirk, Volume,
    backend::{Change, Directory, confined},
    state::Map,
};

/// What a driver that has only directories cannot do.
pub(super) const LACKING: [Capability; 13] = [
    Capability::PublishUnpublishVolume,
    Capability::PublishReadonly,
    Capability::ListVolumes,
    Capability::ListVolumesPublishedNodes,
    Capability::GetVolume,
    Capability::VolumeCondition,
    Capability::GetCapacity,
    Capability::ListSnapshots,
    Capability::GetSnapshot,
    Capability::GroupSnapshots,
    Capability::ModifyVolume,
    Capability::StageUnstageVolume,
    Capability::NodeExpandVolume,
];

const PARAMETERS: [&str; 5] = ["server", "share", "subDir", "onDelete", "mountPermissions"];

/// Each template of `subDir`, and the parameter that fills it.
const TEMPLATES: [(&str, &str); 3] = [
    ("${pvc.metadata.name}", "csi.storage.k8s.io/pvc/name"),
    (
        "${pvc.metadata.namespace}",
        "csi.storage.k8s.io/pvc/namespace",
    ),
    ("${pv.metadata.name}", "csi.storage.k8s.io/pv/name"),
];

/// Keys ignore case, and an empty value is none.
fn value<'a>(map: &'a Map, key: &str) -> Option<&'a str> {
    let (_, value) = map.iter().find(|(it, _)| it.eq_ignore_ascii_case(key))?;
    Some(value.as_str()).filter(|it| !it.is_empty())
}

/// A template whose parameter was not sent stays as it is.
fn filled_sub_dir(map: &Map) -> Option<String> {
    let fill = |text: String, (template, key): &(&str, &str)| {
        text.replace(template, value(map, key).unwrap_or(template))
    };
    Some(TEMPLATES.iter().fold(value(map, "subDir")?.into(), fill))
}

/// Every name of a server leads to the same shares, so the server plays no part.
struct Place {
    share: PathBuf,
    sub_dir: PathBuf,
}

impl Place {
    fn new(share: &str, sub_dir: &str) -> Reply<Self> {
        let both = confined(share).zip(confined(sub_dir));
        both.map(|(share, sub_dir)| Self { share, sub_dir })
            .ok_or_else(|| Status::invalid_argument("share and subDir cannot contain .."))
    }

    /// `None` if the plugin stores nothing.
    fn directory(self, cx: &Context<'_>) -> Option<Directory> {
        Some(Directory {
            share: cx.data.shares()?.join(self.share),
            within: self.sub_dir,
        })
    }
}

enum OnDelete {
    Erase,
    Retain,
    Archive,
}

impl OnDelete {
    fn parse(word: &str) -> Option<Self> {
        match word.to_lowercase().as_str() {
            "" | "delete" => Some(Self::Erase),
            "retain" => Some(Self::Retain),
            "archive" => Some(Self::Archive),
            _ => None,
        }
    }
}

/// Reads `server#share#subDir[#name[#onDelete]]`, or the older `server/share/subDir`.
fn parse_id(id: &str) -> Option<(Place, OnDelete)> {
    let parts: Vec<_> = id.split('#').collect();
    let (share, sub_dir) = match parts[..] {
        // Only a name lets an id stand for the whole share.
        [_, _, ""] | [_, _, "", "", ..] => return None,
        [_, share, sub_dir, ..] => (share, sub_dir),
        _ => (id.split_once('/')?.1.rsplit_once('/')).filter(|(_, last)| !last.is_empty())?,
    };
    let on_delete = parts.get(4).and_then(|word| OnDelete::parse(word));
    let place = Place::new(share, sub_dir).ok()?;
    Some((place, on_delete.unwrap_or(OnDelete::Erase)))
}

/// The volume that an id stands for, whether or not its directory is there.
pub(super) fn named_by(cx: &Context<'_>, id: &str) -> Volume {
    let directory = parse_id(id).and_then(|(place, _)| place.directory(cx));
    let recorded = cx.backend.volumes.get(id).cloned();
    recorded.unwrap_or_else(|| Volume {
        id: id.into(),
        data_path: directory.map(|it| it.path()),
        ..Volume::default()
    })
}

fn check_parameters(parameters: &Map) -> Reply<()> {
    let known = || PARAMETERS.into_iter().chain(TEMPLATES.map(|(_, key)| key));
    let is_unknown = |key: &&String| !known().any(|it| it.eq_ignore_ascii_case(key));
    match parameters.keys().find(is_unknown) {
        Some(key) => Err(Status::invalid_argument(format!(
            "{key} is not a parameter"
        ))),
        None => Ok(()),
    }
}

pub(super) fn create(cx: &mut Context<'_>, mut volume: Volume) -> Reply<csi::Volume> {
    if volume.access == Access::Block {
        return Err(Status::invalid_argument("a directory has no block access"));
    }
    let parameters = &volume.parameters;
    check_parameters(parameters)?;
    let server = value(parameters, "server").ok_or_else(|| missing("server"))?;
    let share = value(parameters, "share").unwrap_or_default();
    let on_delete = value(parameters, "onDelete").unwrap_or_default();
    let on_delete = match OnDelete::parse(on_delete) {
        Some(OnDelete::Erase) => "",
        Some(OnDelete::Retain | OnDelete::Archive) => on_delete,
        None => {
            return Err(Status::invalid_argument(
                "onDelete is delete, retain or archive",
            ));
        }
    };
    let (sub_dir, name) = match filled_sub_dir(parameters) {
        Some(sub_dir) => (sub_dir, volume.name.as_str()),
        None => (volume.name.clone(), ""),
    };
    let directory = Place::new(share, &sub_dir)?.directory(cx);
    let place = [server, share, &sub_dir].map(|it| it.trim_matches('/'));
    volume.id = format!("{}#{name}#{on_delete}", place.join("#"));
    volume.data_path = directory.as_ref().map(Directory::path);

    // A copy that fails leaves the directory.
    directory.iter().try_for_each(Directory::make)?;
    cx.commit(Change::Volume(volume.clone()))?;
    if let Some(source) = &volume.source
        && let Some(directory) = &directory
    {
        let from = volumes::content(cx, source)?.data_path;
        directory.fill(&from.ok_or_else(|| Status::not_found("the source has no directory"))?)?;
    }

    let mut described = listing::describe(cx, &volume);
    let key = (volume.parameters.keys()).find(|it| it.eq_ignore_ascii_case("subDir"));
    let key = key.map_or("subDir", String::as_str).to_owned();
    described.volume_context.extend(volume.parameters);
    described.volume_context.insert(key, sub_dir);
    described.capacity_bytes = 0;
    described.volume_id = cx.announce(volume.id);
    Ok(described)
}

pub(super) fn delete(cx: &mut Context<'_>, id: &str) -> Reply<()> {
    let Some((place, on_delete)) = parse_id(id) else {
        return Ok(());
    };
    let Some(directory) = place.directory(cx) else {
        return cx.commit(Change::VolumeDeleted(id.into(), Deleter::Host));
    };
    let result = match on_delete {
        OnDelete::Retain => Ok(()),
        OnDelete::Erase => directory.erase(),
        OnDelete::Archive => directory.archive(cx.quirks.has(&Quirk::ReplaceArchive)),
    };
    // Other ids may have led to the same directory, or to one within it.
    let is_lost = |path: &PathBuf| path.starts_with(&directory.share) && !path.exists();
    let lost = cx.backend.volumes.live.values();
    let lost = lost.filter(|it| it.data_path.as_ref().is_some_and(is_lost));
    for id in Vec::from_iter(lost.map(|it| it.id.clone())) {
        cx.commit(Change::VolumeDeleted(id, Deleter::Host))?;
    }
    Ok(result?)
}

/// What a publish shows. Only the context counts, and without `subDir` it names the whole share.
pub(super) fn to_publish(cx: &Context<'_>, id: &str, context: &Map) -> Reply<Volume> {
    value(context, "server").ok_or_else(|| missing("server"))?;
    let share = value(context, "share").ok_or_else(|| missing("share"))?;
    let place = Place::new(share, &filled_sub_dir(context).unwrap_or_default())?;
    let data_path = place.directory(cx).map(|it| it.path());
    if let Some(path) = data_path.as_ref().filter(|it| !it.is_dir()) {
        let message = format!("cannot mount {}: no such directory", path.display());
        return Err(Status::internal(message));
    }
    Ok(Volume {
        data_path,
        ..cx.volume(id)?
    })
}
