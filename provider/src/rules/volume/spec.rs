//! How a disk is asked for: from its profile, its request and, for a copy, its source.

use super::parameters;
use crate::{
    model::{
        Asset, AssetKind, Choice, Form, Map, Profile, Read, Reason, Result, SecretsRef, Site, Size,
        Spec, refuse,
    },
    rules::core::{Env, lookup},
};

/// Parameters by which drivers know how to read a volume's bytes.
const DESCRIBE_DATA: [&str; 5] = [
    "fsType",
    "csi.storage.k8s.io/fstype",
    "encrypted",
    "encryptionType",
    "encryptionKMSID",
];

/// Where and how a disk is made. With no profile, a copy is made as its source was.
pub fn resolve<'a>(
    env: &Env<'a>,
    choice: &Choice,
    parameters: &Map,
    from: Option<&Asset>,
) -> Result<(Site, Spec, Option<&'a Profile>)> {
    let profiles = &env.catalog.profiles;
    let (plugin, mut spec) = match (&choice.profile, from) {
        (Some(name), _) => {
            let Some(profile) = profiles.get(name) else {
                refuse!(
                    Reason::InvalidArgument,
                    "there is no profile {name}; the configuration has: {}",
                    lookup::listed(profiles.keys())
                );
            };
            if let Some(other) = choice.plugin.as_ref().filter(|it| **it != profile.plugin) {
                refuse!(
                    Reason::InvalidArgument,
                    "profile {name} is for plugin {}, not {other}; leave the plugin out",
                    profile.plugin
                );
            }
            let spec = Spec {
                profile: Some(name.clone()),
                access: profile.access.clone(),
                parameters: profile.parameters.clone(),
                secrets: SecretsRef::Unknown,
            };
            (Some(&profile.plugin), spec)
        }
        (None, Some(from)) => {
            let mut spec = from.spec.clone();
            (spec.access).set_flags(env.catalog.flags_now(&from.site.plugin, &from.spec));
            spec.parameters
                .retain(|key, _| !parameters::is_metadata(key));
            (choice.plugin.as_ref().or(Some(&from.site.plugin)), spec)
        }
        (None, None) => (choice.plugin.as_ref(), Spec::default()),
    };
    spec.parameters.extend(parameters.clone());
    if choice.block {
        spec.access.form = Form::Block;
    }
    let mut site = lookup::offer(env, plugin)?.site.clone();
    if choice.profile.is_some() || from.is_none() {
        spec.secrets = env.catalog.secrets_now(&site.plugin, spec.profile.as_ref());
    }
    if let Some(from) = from {
        if from.site.plugin != site.plugin {
            refuse!(
                Reason::InvalidArgument,
                "{} is in plugin {}, and cannot be copied to {site}",
                from.at,
                from.site
            );
        }
        describe_the_data(&mut spec, from)?;
        site = from.site.clone();
    }
    let profile = spec.profile.as_ref().and_then(|name| profiles.get(name));
    Ok((site, spec, profile))
}

/// A copy has its source's bytes, so it must be read in the same way.
fn describe_the_data(copy: &mut Spec, from: &Asset) -> Result<()> {
    let at = &from.at;
    match (&from.spec.access.form, &mut copy.access.form) {
        // A driver formats a device on which it finds no file system.
        (Form::Block, Form::Mount { .. }) => refuse!(
            Reason::InvalidArgument,
            "{at} is a block device, and mounting its copy could format it; add --block"
        ),
        (
            Form::Mount {
                fs_type: Some(has), ..
            },
            Form::Mount {
                fs_type: Some(asked),
                ..
            },
        ) if !has.eq_ignore_ascii_case(asked) => {
            refuse!(
                Reason::InvalidArgument,
                "{at} holds {has}, so its copy cannot be {asked}; use a profile with the same fs_type, or none"
            )
        }
        (Form::Mount { fs_type: has, .. }, Form::Mount { fs_type, .. }) => fs_type.clone_from(has),
        (_, Form::Block) => {}
    }
    for (key, has) in &from.spec.parameters {
        if !DESCRIBE_DATA.iter().any(|it| it.eq_ignore_ascii_case(key)) {
            continue;
        }
        let asked = parameters::values(&copy.parameters, key).next().cloned();
        match asked {
            Some(asked) if asked != *has => refuse!(
                Reason::InvalidArgument,
                "{at} was made with {key}={has}, so its copy cannot have {key}={asked}; give the same, or leave it out"
            ),
            Some(_) => {}
            None => drop(copy.parameters.insert(key.clone(), has.clone())),
        }
    }
    Ok(())
}

/// The size of a copy. A snapshot's own size is only a lower bound, since drivers give the
/// bytes in use.
pub fn size_of_copy(tx: &impl Read, from: &Asset, asked: Option<Size>) -> Result<Size> {
    let (at, least) = (&from.at, from.size.max(from.disk_size));
    if let Some((asked, least)) = asked.zip(least).filter(|(asked, least)| asked < least) {
        refuse!(
            Reason::InvalidArgument,
            "{asked} is smaller than {at}; ask for at least {least}"
        );
    }
    let original = match (at.kind, from.disk_size, &from.source) {
        (AssetKind::Disk, ..) => from.size,
        (AssetKind::Snapshot, None, Some(disk)) => {
            lookup::asset(tx, disk.id)?.and_then(|it| it.size)
        }
        (_, recorded, _) => recorded,
    };
    match asked.or(original.and(original.max(least).max(from.may_hold))) {
        Some(size) => Ok(size),
        None => refuse!(
            Reason::InvalidArgument,
            "the size of the disk behind {at} is not on record; give one, such as 10GiB"
        ),
    }
}
