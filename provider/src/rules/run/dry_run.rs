//! The words of a dry run.

use crate::model::{Operation, Release, Request, Size};

/// What an accepted operation would do to a disk or snapshot of this size.
pub fn describe(operation: &Operation, size: Option<Size>) -> String {
    let (Some(request), Some(site)) = (&operation.request, &operation.site) else {
        return match &operation.request {
            Some(Request::RetireFramework { name }) => {
                format!(
                    "would retire framework {name} for good, and discard its unacknowledged updates"
                )
            }
            Some(Request::RemoveMember { name }) => {
                format!("would remove member {name}, and give up on any stale mounts that it has")
            }
            Some(request) => format!("would {request}"),
            None => "would do nothing".to_owned(),
        };
    };
    let asset = operation
        .asset
        .as_ref()
        .map_or_else(String::new, ToString::to_string);
    let object = match &operation.backend_id {
        Some(id) => format!("{id} in plugin {site}"),
        None => format!("whatever its create makes in plugin {site}"),
    };
    match request {
        Request::DestroyDisk { .. }
            if !operation.is_pending() && operation.backend_id.is_some() =>
        {
            format!("would destroy {asset} and keep {object} in the trash")
        }
        Request::PurgeTrash { .. } => {
            format!("would delete {object}, which was {asset}, with its data")
        }
        Request::RestoreDisk { snapshot, .. } => {
            let of = operation
                .source_disk
                .as_ref()
                .filter(|it| Some(*it) != operation.disk());
            let of = of
                .map(|it| format!(", which is of another disk, {it}"))
                .unwrap_or_default();
            format!("would replace all that is on {asset} with snapshot {snapshot}{of}")
        }
        Request::DestroyDisk { .. } | Request::DestroySnapshot { .. } => {
            format!("would destroy {asset} and delete {object}")
        }
        Request::ForgetDisk { .. } | Request::ForgetSnapshot { .. } => {
            format!("would forget {asset} and leave {object} untracked")
        }
        Request::DeleteUntracked(_) | Request::SettleLeftover { .. } => {
            format!("would delete {object}, with its data")
        }
        Request::DismissLeftover { .. } => {
            format!("would stop the clean-up for {asset} and leave {object} untracked")
        }
        Request::UnpublishDisk {
            holder,
            release: Release::Force,
            ..
        } => {
            format!("would release {asset} from {holder} even if it stays mounted or attached")
        }
        Request::AdoptSnapshot(_) => {
            format!("would record {object} as {asset}")
        }
        Request::DetachDisk { member, .. } => format!(
            "would take {asset} from its holders on member {member}; if that machine is still writing to it, data can be lost"
        ),
        Request::ExpandDisk { .. } if size.is_some() && size == operation.size => {
            format!("would add nothing to {asset}, and only have its file system fill it")
        }
        Request::ExpandDisk { .. } if operation.is_pending() => {
            let [from, to] = [size, operation.size]
                .map(|it| it.map_or("an unknown size".to_owned(), |it| it.to_string()));
            format!("would expand {asset} from {from} to {to}")
        }
        Request::CreateDisk(_) | Request::CreateSnapshot { .. } => {
            format!("would {request} in plugin {}", site.plugin)
        }
        _ => match &operation.message {
            Some(outcome) => format!("would {request}: {outcome}"),
            None => format!("would {request}"),
        },
    }
}
