//! Nomad's volume specification. It describes one volume, so it gives a profile and a command.

use bytesize::ByteSize;

use super::{
    Import, Imported, Keys,
    hcl::{self, Node},
    secrets_file,
};
use crate::{
    config::file::{Document, Error},
    model::{AccessMode, Map, Size, Text},
};

const CARRIED_OVER: [&str; 17] = [
    "type",
    "id",
    "name",
    "plugin_id",
    "external_id",
    "capacity_min",
    "capability",
    "access_mode",
    "attachment_mode",
    "mount_options",
    "topology_request",
    "secrets",
    "parameters",
    "context",
    "capacity_max",
    "snapshot_id",
    "clone_id",
];

pub fn read(document: &Document) -> Result<Import, Error> {
    let profile = profile(&hcl::parse(document)?).map_err(|why| document.error(None, why))?;
    Ok(Import {
        profiles: vec![profile],
        skipped: Vec::new(),
    })
}

fn profile(volume: &Node) -> Result<Imported, String> {
    if let Some(kind) = volume
        .text("type")
        .filter(|it| !it.eq_ignore_ascii_case("csi"))
    {
        return Err(format!(
            "a volume of the type {kind:?} has no CSI driver; the built-in driver makes disks on this machine"
        ));
    }
    let (Some(id), Some(plugin)) = (
        volume.text("id").or(volume.text("name")),
        volume.text("plugin_id"),
    ) else {
        return Err("a Nomad volume specification has an id and a plugin_id; give the file that `nomad volume create` takes".into());
    };
    let is_name = |it: char| it.is_ascii_alphanumeric() || ['.', '_', '-'].contains(&it);
    // Those of a volume for each allocation are like `data[0]`.
    let name = id.trim_end_matches(']').replace(|it| !is_name(it), "-");
    let entries = volume.entries().into_iter();
    let others =
        entries.filter(|(key, _)| !CARRIED_OVER.iter().any(|it| it.eq_ignore_ascii_case(key)));
    let mut profile = Imported {
        comments: vec![format!("From the Nomad volume {id}.")],
        driver: plugin.to_owned(),
        left_out: others.map(|(key, _)| format!("the field {key}")).collect(),
        keys: Keys {
            parameters: map(volume, "parameters")?,
            ..Keys::default()
        },
        name,
    };
    capability(volume, &mut profile)?;
    let Imported {
        name,
        comments,
        left_out,
        keys,
        ..
    } = &mut profile;

    if let Some(options) = volume.all("mount_options").first().filter(|_| !keys.block) {
        keys.fs_type = options.text("fs_type").map(str::to_owned);
        let flags = options
            .all("mount_flags")
            .into_iter()
            .filter_map(Node::as_text);
        keys.mount_flags = flags.map(str::to_owned).collect();
    }
    if volume.all("mount_options").len() > usize::from(!keys.block) {
        left_out.push("a mount_options block, which Nomad ignores too".into());
    }
    for request in volume.all("topology_request") {
        keys.topology.extend(topologies(request, "required")?);
        keys.preferred_topology
            .extend(topologies(request, "preferred")?);
    }
    let is_ruled_out = |it: &mut Map| !keys.topology.is_empty() && !keys.topology.contains(it);
    for place in keys.preferred_topology.extract_if(.., is_ruled_out) {
        left_out.push(format!(
            "the preferred topology {place:?}, which is not a required one"
        ));
    }
    let secrets = Vec::from_iter(map(volume, "secrets")?.into_keys());
    if !secrets.is_empty() {
        let file = keys.secrets_file.insert(secrets_file(name));
        let secrets = secrets.join(", ");
        comments.push(format!(
            "Write its secrets ({secrets}) to {file}, as KEY=value lines."
        ));
    }

    let mut context = map(volume, "context")?;
    let command = match volume.text("external_id") {
        // Nomad registers a volume that has no other id under its own.
        None if context.is_empty() || volume.text("capacity_min").is_some() => {
            let size = volume
                .text("capacity_min")
                .map_or(Ok("SIZE".into()), size)?;
            if volume
                .text("capacity_max")
                .is_some_and(|it| Some(it) != volume.text("capacity_min"))
            {
                left_out.push("capacity_max; the driver may round a size up".into());
            }
            comments.push(
                "If Nomad has made the volume already, adopt it instead, by its external id."
                    .into(),
            );
            if !context.is_empty() {
                left_out.push("context, which the driver gives to a new volume".into());
            }
            let sources = [
                ("snapshot_id", "snapshot", "snapshot"),
                ("clone_id", "disk", "volume"),
            ];
            let mut command = format!("create {name} --size {size}");
            for (key, kind, noun) in sources {
                if let Some(id) = volume.text(key).map(quoted) {
                    let adopt = format!("{kind} adopt {name}-source --{noun}-id {id}");
                    comments.push(format!("  diskward {adopt} --profile {name}"));
                    command += &format!(" --from-{kind} {name}-source");
                }
            }
            command
        }
        external => {
            for (key, _) in context.extract_if(.., |_, it| it.contains(Text::needs_escape)) {
                left_out.push(format!(
                    "the context {key}, which is not one line; add it to the command"
                ));
            }
            let pairs = context
                .iter()
                .map(|(key, it)| format!(" --context {}", quoted(&format!("{key}={it}"))));
            format!(
                "adopt {name} --volume-id {}{}",
                quoted(external.unwrap_or(id)),
                String::from_iter(pairs)
            )
        }
    };
    comments.push(format!("  diskward disk {command} --profile {name}"));
    Ok(profile)
}

/// Nomad lists all that jobs may ask for, and a disk has one. Older files have it at the top.
fn capability(volume: &Node, profile: &mut Imported) -> Result<(), String> {
    let mut all = Vec::new();
    for block in volume.all("capability").into_iter().chain([volume]) {
        if let Some(mode) = block.text("access_mode") {
            let unknown = |_| format!("the access_mode {mode:?} is unknown; correct it");
            let mode: AccessMode = mode.parse().map_err(unknown)?;
            let is_block = match block.text("attachment_mode").unwrap_or("file-system") {
                "file-system" => false,
                "block-device" => true,
                other => {
                    return Err(format!(
                        "the attachment_mode {other:?} is unknown; write file-system or block-device"
                    ));
                }
            };
            all.push((mode, is_block));
        }
    }
    let chosen = all
        .iter()
        .copied()
        .min_by_key(|(mode, _)| mode.is_read_only());
    for (mode, is_block) in all.iter().filter(|it| Some(**it) != chosen) {
        let form = if *is_block {
            "block-device"
        } else {
            "file-system"
        };
        profile
            .left_out
            .push(format!("the capability {mode}, {form}; a profile has one"));
    }
    profile.keys.access_mode = chosen.map(|it| it.0);
    profile.keys.block = chosen.is_some_and(|it| it.1);
    Ok(())
}

fn topologies(request: &Node, list: &str) -> Result<Vec<Map>, String> {
    let each = request
        .all(list)
        .into_iter()
        .flat_map(|it| it.all("topology"));
    each.map(|it| map(it, "segments")).collect()
}

fn map(node: &Node, name: &str) -> Result<Map, String> {
    let pair = |(key, value): (&str, &Node)| match value.as_text() {
        Some(text) => Ok((key.to_owned(), text.to_owned())),
        None => Err(format!(
            "{key} in {name} is not text; write {key} = \"value\""
        )),
    };
    node.all(name)
        .into_iter()
        .flat_map(Node::entries)
        .map(pair)
        .collect()
}

/// To Nomad, `G` is a power of ten, and a bare number is bytes.
fn size(text: &str) -> Result<String, String> {
    let bytes = text
        .parse::<ByteSize>()
        .map_err(|_| format!("capacity_min {text:?} is not a size"))?
        .0;
    Ok(match text.parse::<Size>() {
        Ok(same) if same.bytes() == bytes => text.replace(' ', ""),
        _ => format!("{bytes}B"),
    })
}

/// For a shell.
fn quoted(word: &str) -> String {
    match word
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || "-_./:=,@".contains(it))
    {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
