//! Findings and leftovers, each with the command that repairs it.

use super::{name_if, raw, text, timestamp};
use crate::{
    engine::{LeftoverView, Problem},
    model::{AssetKind, AssetRef, Difference, Finding, Object},
    proto,
};

pub fn leftover(view: LeftoverView) -> proto::Leftover {
    let (subject, leftover, wait) = (view.subject, view.leftover, view.wait);
    let state = match (view.is_parked, &leftover.found) {
        (true, _) => "parked",
        (_, Some(_)) => "deleting",
        (_, None) => "replaying",
    };
    proto::Leftover {
        id: view.id.to_string(),
        plugin: view.plugin.to_string(),
        disk: name_if(AssetKind::Disk, subject.as_ref()),
        snapshot: name_if(AssetKind::Snapshot, subject.as_ref()),
        csi_name: leftover.order.csi_name.to_string(),
        state: state.to_owned(),
        r#final: leftover.is_final,
        volume_id: raw(leftover.found.as_ref().map(|found| &found.id)),
        operation: leftover.origin.id.to_string(),
        attempts: view.failures.saturating_add(wait.calling.is_some().into()),
        last_error: text(wait.obstacle.or(view.last_error).as_ref()),
        since: timestamp(leftover.since),
        next_attempt_at: wait.next_attempt_at.and_then(timestamp),
        waiting_on: wait.on,
    }
}

pub fn problem(problem: Problem) -> proto::Finding {
    match problem {
        Problem::Finding(asset, found) => finding(asset.as_ref(), &found),
        Problem::Notice(notice) => proto::Finding {
            kind: notice.kind.to_owned(),
            plugin: notice.plugin.to_string(),
            volume_id: raw(notice.volume_id.as_ref()),
            disk: notice.disk.map(|name| name.to_string()),
            since: timestamp(notice.since),
            detail: notice.detail,
            repair: notice.repair,
            ..Default::default()
        },
        Problem::Leftover(view) => leftover_finding(view),
    }
}

fn leftover_finding(view: LeftoverView) -> proto::Finding {
    let (kind, is_parked) = (view.leftover.order.kind(), view.is_parked);
    let it = leftover(view);
    let (id, csi_name, waiting_on) = (it.id, it.csi_name, it.waiting_on);
    let why = (it.last_error).map_or_else(String::new, |error| format!(" ({error})"));
    let otherwise = match is_parked {
        true => format!(
            "; if a retry cannot work, use `diskward leftover settle {id} --volume-id ID` if it \
             exists, and `diskward leftover dismiss {id}` if not"
        ),
        false => String::new(),
    };
    proto::Finding {
        kind: "leftover".to_owned(),
        plugin: it.plugin,
        snapshot_id: it.volume_id.clone().filter(|_| kind != AssetKind::Disk),
        volume_id: it.volume_id.filter(|_| kind == AssetKind::Disk),
        disk: it.disk,
        snapshot: it.snapshot,
        since: it.since,
        detail: format!(
            "a {} named {csi_name} may exist; its clean-up waits for {waiting_on}{why}{otherwise}",
            kind.backend_noun()
        ),
        repair: format!("diskward leftover retry {id}"),
        leftover: Some(id),
    }
}

/// What a finding means, and the command that repairs it.
fn advice(name: &str, object: &Object, difference: &Difference) -> (String, String) {
    let Object { site, kind, id } = object;
    let (plugin, word) = (&site.plugin, shell_word(id.as_str()));
    let flag = match kind {
        AssetKind::Snapshot | AssetKind::Group => " --snapshot",
        AssetKind::Disk => "",
    };
    let looks_like_option = id.as_str().starts_with('-');
    let dashes = if looks_like_option { "-- " } else { "" };
    let delete = format!("diskward untracked delete --plugin {plugin}{flag} {dashes}{word}");
    let adopt = |name| format!("diskward disk adopt {name} --plugin {plugin} --volume-id={word}");
    match difference {
        Difference::Untracked { size } => {
            let size = size.map_or_else(String::new, |size| format!(" ({size})"));
            let advice = "adopt it, or use `diskward untracked delete` or `ignore`";
            let repair = match kind {
                AssetKind::Disk => adopt("NAME"),
                AssetKind::Snapshot | AssetKind::Group => {
                    format!("diskward snapshot adopt NAME --plugin {plugin} --snapshot-id={word}")
                }
            };
            (
                format!("the plugin has it{size}, and no record holds it; {advice}"),
                repair,
            )
        }
        Difference::Unsettled { .. } => {
            let detail = "no record holds it, but a create that has not settled may have made it";
            (
                format!("{detail}; let that settle first"),
                "diskward op list --state pending && diskward leftover list".to_owned(),
            )
        }
        Difference::Undeleted => (
            "the plugin answered OK to its delete, and still lists it".to_owned(),
            delete,
        ),
        Difference::Missing { proven, .. } => (
            match proven {
                true => {
                    format!("the plugin no longer has it; if it returns, the {kind} is ready again")
                }
                false => format!(
                    "the plugin does not show it, but could say the same of one that exists, so the {kind} stays usable; look in the storage system before you forget it"
                ),
            },
            format!("diskward {kind} forget {name}"),
        ),
        Difference::Resized {
            recorded,
            listed,
            choice,
            ..
        } => {
            let detail = format!("the record says {recorded}, and the plugin {listed}");
            let mut repair = format!("diskward disk forget {name} && {}", adopt(name));
            if let Some(profile) = &choice.profile {
                repair += &format!(" --profile {profile}");
            }
            repair.extend(choice.block.then_some(" --block"));
            let advice = "if it is a framework's disk, add --framework and --epoch to the adopt";
            if listed > recorded {
                return (
                    format!("{detail}; if the plugin cannot expand, use `{repair}`, and {advice}"),
                    format!("diskward disk expand {name} --size {listed}"),
                );
            }
            (format!("{detail}; {advice}"), repair)
        }
    }
}

fn finding(asset: Option<&AssetRef>, found: &Finding) -> proto::Finding {
    let (object, difference) = (&found.object, &found.difference);
    let Object { site, kind, id } = object;
    let (detail, repair) = advice(asset.map_or("", |it| it.name.as_str()), object, difference);
    proto::Finding {
        kind: <&str>::from(difference).to_owned(),
        plugin: site.plugin.to_string(),
        volume_id: raw(Some(id).filter(|_| *kind == AssetKind::Disk)),
        disk: name_if(AssetKind::Disk, asset),
        snapshot_id: raw(Some(id).filter(|_| *kind != AssetKind::Disk)),
        snapshot: name_if(AssetKind::Snapshot, asset),
        leftover: None,
        since: timestamp(found.since),
        detail,
        repair,
    }
}

/// People paste a repair into a shell, and the id in it comes from a plugin.
fn shell_word(id: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@,+".contains(c);
    if id.chars().all(is_plain) {
        return id.to_owned();
    }
    format!("'{}'", id.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_an_id_back_unchanged() {
        for id in ["vol-1", "a b", "$(id) `id`; *", "it's", "#x", "~"] {
            let script = format!("printf %s {}", shell_word(id));
            let output = std::process::Command::new("sh")
                .args(["-c", &script])
                .output()
                .unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), id);
        }
    }
}
