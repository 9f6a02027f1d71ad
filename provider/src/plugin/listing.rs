//! Listing everything that a plugin has, and knowing when we have not.

use std::{
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::{Mutex, OnceLock},
};

use csi_proto as csi;

use super::{Plugin, calls::MAX_KEPT_BYTES, convert, session::Caller, session::OWN_SECRETS};
use crate::{
    model::{AssetKind, BackendId, Capability, Code, Description, Failure, Size, Stage, Text},
    support::sync::lock,
};

const MAX_ENTRIES: usize = 1_000_000;
/// For all the ids together.
const MAX_ID_BYTES: usize = 256 << 20;
const MAX_PAGES: usize = 20_000;
const MAX_RESTARTS: usize = 3;
const MAX_ABNORMAL: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub coverage: Coverage,
    /// What was seen, even if the listing is incomplete.
    pub entries: BTreeMap<BackendId, Option<Size>>,
    /// The first of those that the plugin calls abnormal, with its message.
    pub abnormal: BTreeMap<BackendId, Text>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// We reached the end. A plugin may still have left things out.
    Complete,
    Incomplete(Text),
    Unsupported,
}

struct Page {
    /// `None` for an entry without an id.
    entries: Vec<Option<Description>>,
    next_token: String,
}

impl Plugin {
    pub async fn list(&self, kind: AssetKind) -> Listing {
        let capability = match kind {
            AssetKind::Disk => Capability::ListVolumes,
            AssetKind::Snapshot | AssetKind::Group => Capability::ListSnapshots,
        };
        let (mut entries, abnormal) = (BTreeMap::new(), Mutex::default());
        let coverage = match self.caller(&OWN_SECRETS) {
            Err(failure) => incomplete(failure),
            Ok(caller) if !caller.has(capability) => Coverage::Unsupported,
            Ok(caller) => gather(&mut entries, |token| caller.page(kind, token, &abnormal)).await,
        };
        let abnormal = std::mem::take(&mut *lock(&abnormal));
        Listing {
            coverage,
            entries,
            abnormal,
        }
    }
}

impl Caller<'_> {
    /// A volume's entry in the listing, for a plugin that cannot be asked for one volume.
    pub(super) async fn find_listed(&self, id: &BackendId) -> Result<Option<Description>, Failure> {
        if !self.has(Capability::ListVolumes) {
            return Ok(None);
        }
        let found = OnceLock::new();
        let fetch = async |token| {
            let mut page = self.page(AssetKind::Disk, token, &Mutex::default()).await?;
            if let Some(entry) = page.entries.drain(..).flatten().find(|it| it.id == *id) {
                let _ = found.set(entry);
                page.next_token.clear();
            }
            Ok(page)
        };
        if let Coverage::Incomplete(why) = gather(&mut BTreeMap::new(), &fetch).await {
            return Err(Failure::Unusable(Text::new(format!(
                "its listing, which has the volume's context, failed: {why}"
            ))));
        }
        let bytes = |entry: &Description| -> usize {
            let pairs = entry.topology.iter().chain([&entry.context]).flatten();
            pairs.map(|(key, value)| key.len() + value.len()).sum()
        };
        Ok(found
            .into_inner()
            .filter(|entry| bytes(entry) <= MAX_KEPT_BYTES))
    }

    /// We set no page size, because some plugins cut the list there and give no token.
    async fn page(
        &self,
        kind: AssetKind,
        starting_token: String,
        abnormal: &Mutex<BTreeMap<BackendId, Text>>,
    ) -> Result<Page, Failure> {
        match kind {
            AssetKind::Disk => {
                let request = csi::ListVolumesRequest {
                    starting_token,
                    max_entries: 0,
                };
                let reply = self.send(request).await?;
                let mut abnormal = lock(abnormal);
                let entry = |it: csi::list_volumes_response::Entry| {
                    let volume = convert::volume(it.volume?)?;
                    let message = self.abnormality(it.status.and_then(|it| it.volume_condition));
                    if let Some(message) = message.filter(|_| abnormal.len() < MAX_ABNORMAL) {
                        abnormal.insert(volume.id.clone(), message);
                    }
                    Some(volume)
                };
                Ok(Page {
                    entries: reply.entries.into_iter().map(entry).collect(),
                    next_token: reply.next_token,
                })
            }
            AssetKind::Snapshot | AssetKind::Group => {
                let request = csi::ListSnapshotsRequest {
                    starting_token,
                    secrets: self.secrets(Stage::SnapshotterList).await?,
                    ..Default::default()
                };
                let reply = self.send(request).await?;
                let entries = reply.entries.into_iter();
                Ok(Page {
                    entries: entries.map(|it| convert::snapshot(it.snapshot?)).collect(),
                    next_token: reply.next_token,
                })
            }
        }
    }
}

fn incomplete(why: impl ToString) -> Coverage {
    Coverage::Incomplete(Text::new(why.to_string()))
}

async fn gather<F: Future<Output = Result<Page, Failure>>>(
    entries: &mut BTreeMap<BackendId, Option<Size>>,
    mut fetch: impl FnMut(String) -> F,
) -> Coverage {
    // Tokens are remembered by their hashes, since they can be of any size.
    let (hasher, mut tokens) = (RandomState::new(), HashSet::new());
    let (mut token, mut restarts, mut nameless) = (String::new(), 0, false);
    let mut id_bytes = 0;
    for asked in 0..MAX_PAGES {
        let is_first = token.is_empty();
        let page = match fetch(std::mem::take(&mut token)).await {
            Ok(page) => page,
            Err(Failure::Plugin(Code::Unimplemented, _)) if asked == 0 => {
                return Coverage::Unsupported;
            }
            // CSI says ABORTED for a stale token; not every plugin does.
            Err(failure @ Failure::Plugin(Code::Aborted | Code::InvalidArgument, _))
                if !is_first =>
            {
                if restarts == MAX_RESTARTS {
                    return incomplete(format!(
                        "the plugin keeps rejecting its own page token: {failure}"
                    ));
                }
                restarts += 1;
                tokens.clear();
                continue;
            }
            Err(failure) => return incomplete(failure),
        };
        for entry in page.entries {
            match entry {
                None => nameless = true,
                Some(entry) if entry.id.as_str().len() > MAX_KEPT_BYTES => nameless = true,
                Some(entry) if entries.len() == MAX_ENTRIES && !entries.contains_key(&entry.id) => {
                    return incomplete(format!("the plugin has more than {MAX_ENTRIES} entries"));
                }
                Some(entry) => {
                    let bytes = entry.id.as_str().len();
                    let size = entries.entry(entry.id).or_insert_with(|| {
                        id_bytes += bytes;
                        None
                    });
                    *size = entry.size.or(*size);
                    if id_bytes > MAX_ID_BYTES {
                        return incomplete(format!(
                            "the plugin's ids come to more than {MAX_ID_BYTES} bytes"
                        ));
                    }
                }
            }
        }
        token = page.next_token;
        if token.is_empty() {
            return if nameless {
                incomplete("the plugin listed an entry without an id, or with one of over 64 KiB")
            } else {
                Coverage::Complete
            };
        }
        if !tokens.insert(hasher.hash_one(&token)) {
            return incomplete("the plugin's page tokens repeat in a loop");
        }
    }
    incomplete(format!("the plugin has more than {MAX_PAGES} pages"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character is an id, and `_` an entry without one.
    fn page(ids: &str, next_token: &str) -> Result<Page, Failure> {
        let entry =
            |id: char| BackendId::new(id.to_string().trim_matches('_')).map(Description::of);
        Ok(Page {
            entries: ids.chars().map(entry).collect(),
            next_token: next_token.into(),
        })
    }

    fn refusal(code: Code) -> Result<Page, Failure> {
        Err(Failure::Plugin(code, Text::new("no")))
    }

    /// The plugin is given the token and the number of the call.
    async fn list(
        plugin: impl Fn(&str, usize) -> Result<Page, Failure>,
    ) -> (String, Coverage, usize) {
        let (mut entries, mut calls) = (BTreeMap::new(), 0);
        let fetch = |token: String| {
            calls += 1;
            std::future::ready(plugin(&token, calls))
        };
        let coverage = gather(&mut entries, fetch).await;
        (
            entries.keys().map(BackendId::as_str).collect(),
            coverage,
            calls,
        )
    }

    #[tokio::test]
    async fn tokens_are_followed_through_duplicates_empty_pages_and_a_rejection() {
        let listed = list(|token, call| match (token, call) {
            (_, 3) => refusal(Code::Aborted),
            ("", _) => page("aba", "1"),
            ("1", _) => page("", "2"),
            _ => page("bc", ""),
        });
        assert_eq!(listed.await, ("abc".into(), Coverage::Complete, 6));
    }

    #[tokio::test]
    async fn a_listing_that_cannot_end_is_incomplete_and_keeps_what_it_saw() {
        let rejecting = list(|token, _| {
            if token.is_empty() {
                page("a", "1")
            } else {
                refusal(Code::Aborted)
            }
        });
        let looping = list(|token, _| page("a", if token == "1" { "2" } else { "1" }));
        let endless = list(|_, call| page("a", &call.to_string()));
        let failing = list(|_, call| {
            if call == 1 {
                page("a", "1")
            } else {
                refusal(Code::Unimplemented)
            }
        });
        let nameless = list(|_, _| page("a_", ""));
        for ((ids, coverage, calls), expected_calls) in [
            (rejecting.await, 2 * (MAX_RESTARTS + 1)),
            (looping.await, 3),
            (endless.await, MAX_PAGES),
            (failing.await, 2),
            (nameless.await, 1),
        ] {
            assert!(matches!(coverage, Coverage::Incomplete(_)), "{coverage:?}");
            assert_eq!((ids.as_str(), calls), ("a", expected_calls));
        }
    }

    #[tokio::test]
    async fn an_endless_supply_of_entries_stops_at_a_limit() {
        for (id_bytes, limit) in [(8, MAX_ENTRIES), (MAX_KEPT_BYTES, MAX_ID_BYTES)] {
            let (mut entries, mut made) = (BTreeMap::new(), 0_u32);
            let padding = "x".repeat(id_bytes - 8);
            let mut entry = || {
                made += 1;
                BackendId::new(&format!("{made:08}{padding}")).map(Description::of)
            };
            let fetch = |token: String| {
                std::future::ready(Ok(Page {
                    entries: (0..500).map(|_| entry()).collect(),
                    next_token: token + "+",
                }))
            };
            let Coverage::Incomplete(why) = gather(&mut entries, fetch).await else {
                panic!("the listing ended");
            };
            assert!(why.as_str().contains(&limit.to_string()), "{why}");
            assert!(entries.len() <= MAX_ENTRIES.min(MAX_ID_BYTES / id_bytes + 1));
        }
    }

    #[tokio::test]
    async fn a_failure_is_never_an_empty_list() {
        assert_eq!(list(|_, _| page("", "")).await.1, Coverage::Complete);
        assert_eq!(
            list(|_, _| refusal(Code::Unimplemented)).await.1,
            Coverage::Unsupported
        );
        assert!(matches!(
            list(|_, _| refusal(Code::Aborted)).await.1,
            Coverage::Incomplete(_)
        ));
    }
}
