//! Noticing that a new ledger has taken the place of an earlier one.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{LiveInventory, PATIENCE, copying::PAGE};
use crate::{
    config::Config,
    engine::{Engine, shutting_down},
    host::mount_dirs::{self, Note},
    ledger::{
        Ledger,
        inventory::{self, Change},
    },
    model::{
        Asset, AssetRef, KEY, Member, MemberName, Read, Result, Signs, Text, Time, Unexplained,
    },
    rules::{
        recovery::{self, RecordState},
        spellings::Holders,
    },
    support::sync::lock,
};

/// How long a new ledger's first create waits for the plugins' first listings.
const FIRST_LISTING: Duration = Duration::from_secs(2);
/// Less than this is no copy of a ledger, or of its log.
const LEAST_LEDGER_BYTES: u64 = 4096;

impl LiveInventory {
    /// Looks for signs of an earlier ledger. That is recorded before this member first joins,
    /// so that no crash can pass it over.
    pub async fn detect_earlier_ledger(
        &self,
        ledger: &Ledger,
        config: &Arc<Config>,
        now: Time,
    ) -> Result<()> {
        let me = self.member.clone().unwrap_or_else(MemberName::standalone);
        let name = me.clone();
        let row = ledger.read(move |tx| tx.get::<Member>(name.as_str()));
        if row.await?.is_none_or(|it| it.is_only_a_name())
            && let Some((what, is_itemised)) = self.signs(ledger, config, &me).await?
        {
            let signs = Signs {
                what: Text::new(what),
                since: now,
                is_itemised,
            };
            let wait = move |it: &mut Unexplained| it.signs = Some(signs.clone());
            (ledger.write(move |tx| recovery::change_unexplained(tx, &me, wait.clone()))).await?;
        }
        let read = ledger.read(|tx| Ok((recovery::unexplained(tx)?, recovery::is_unused(tx)?)));
        let (reports, is_unused) = read.await?;
        *lock(&self.unexplained) = reports.into();
        self.is_ledger_unused.store(is_unused, Relaxed);
        if let Some((_, signs)) = self.waiting() {
            tracing::error!(
                "the ledger is new, but {}; nothing is created until `diskward recover` has been run",
                signs.what
            );
        }
        Ok(())
    }

    async fn signs(
        &self,
        ledger: &Ledger,
        config: &Arc<Config>,
        me: &MemberName,
    ) -> Result<Option<(String, bool)>> {
        let looking = config.clone();
        let look = spawn_blocking(move || {
            let dirs = mount_dirs::list(&looking.catalog.mount_root).unwrap_or_default();
            let notes: Vec<_> = dirs.iter().filter_map(|dir| Note::read(dir)).collect();
            let trace = trace_in(&looking.state_dir, looking.cluster.is_some());
            (dirs.len(), notes, trace)
        });
        let looked = (timeout(PATIENCE, look).await).unwrap_or(Ok(Default::default()));
        let (dirs, notes, trace) = looked.map_err(|_| shutting_down())?;
        let opened = self.with(move |inventory| {
            for Note { entry, .. } in notes {
                if !inventory.has(entry.asset.at.id)? {
                    inventory.apply(&[Change::Lost(entry)])?;
                }
            }
            Ok((inventory.is_whole()?, inventory.path().to_owned()))
        });
        let has_file = |dir: &PathBuf| dir.join(inventory::FILE_NAME).exists();
        let is_whole = match opened.await {
            Ok((is_whole, path)) => {
                if let Some(lost) = self.first_lost(ledger, config, me).await? {
                    let path = path.display();
                    let what = format!("the inventory {path} has {lost}, which it lacks");
                    return Ok(Some((what, is_whole)));
                }
                is_whole
            }
            Err(_) if self.dirs.iter().any(has_file) => {
                let what = "there is an inventory, which cannot be read";
                return Ok(Some((what.into(), false)));
            }
            Err(_) => false,
        };
        if dirs > 0 {
            let root = config.catalog.mount_root.display();
            let what = format!("disks have been mounted under {root}");
            return Ok(Some((what, false)));
        }
        // A whole inventory says that the earlier ledger had nothing to lose.
        let first = ledger.read(|tx| tx.first::<Asset>(KEY, "")).await?;
        let trace = trace.filter(|_| !is_whole && first.is_none());
        Ok(trace.map(|trace| (trace, false)))
    }

    async fn first_lost(
        &self,
        ledger: &Ledger,
        config: &Arc<Config>,
        me: &MemberName,
    ) -> Result<Option<AssetRef>> {
        let mut before = None::<String>;
        loop {
            let page = self.page(false, before, PAGE).await?;
            let (config, me) = (config.clone(), me.clone());
            let lost = ledger.read(move |tx| {
                let mut holders = Holders::default();
                for entry in page.items {
                    let state =
                        recovery::record_state(tx, &config.catalog, &me, &mut holders, &entry)?;
                    if matches!(state, RecordState::Lost) {
                        return Ok(Some(entry.asset.at));
                    }
                }
                Ok(None)
            });
            let lost = lost.await?;
            before = page.next;
            if lost.is_some() || before.is_none() {
                return Ok(lost);
            }
        }
    }
}

/// Something that only a sidecar with a ledger leaves in its state directory.
fn trace_in(state_dir: &Path, is_member: bool) -> Option<String> {
    let is_trace = |entry: &fs::DirEntry| match &*entry.file_name().to_string_lossy() {
        "plugins" => true,
        // It was imported into a cluster that knew this member.
        "ledger.db" => is_member,
        "ledger.db-wal" | "ledger.db-shm" => false,
        name => {
            let is_large = || (entry.metadata()).is_ok_and(|it| it.len() >= LEAST_LEDGER_BYTES);
            name.starts_with("ledger") && !name.contains(".partial") && is_large()
        }
    };
    let found = fs::read_dir(state_dir).ok()?.flatten().find(is_trace)?;
    let found = found.path();
    Some(format!("an earlier one has left {}", found.display()))
}

impl Engine {
    /// The one sign that survives the loss of the whole machine.
    pub(super) async fn look_at_listings(&self) -> Result<()> {
        if !self.inventory.is_ledger_unused.load(Relaxed) {
            return Ok(());
        }
        let setup = self.setup();
        let listed = async {
            for hosted in setup.plugins.values() {
                hosted.plugin.wait_for_start().await;
                // Another member may be the one that lists a shared plugin.
                let is_mine = setup.config.cluster.is_none() || hosted.site.member.is_some();
                while is_mine
                    && hosted.plugin.facts().is_some()
                    && lock(&hosted.last_round).is_none()
                {
                    sleep(Duration::from_millis(5)).await;
                }
            }
        };
        let listings_due = &self.inventory.listings_due;
        let deadline = listings_due.get_or_init(|| Instant::now() + FIRST_LISTING);
        let _ = timeout_at(*deadline, listed).await;
        let sites = setup.sites();
        let now = self.clock.now();
        let read = self.read(move |tx| {
            let is_unused = recovery::is_unused(tx)?;
            for site in sites.iter().filter(|_| is_unused) {
                if let Some(signs) = recovery::sign_in_listing(tx, site, now)? {
                    return Ok((false, Some(signs)));
                }
            }
            Ok((is_unused, None))
        });
        let (is_ledger_unused, signs) = read.await?;
        if let Some(signs) = signs {
            let wait = move |it: &mut Unexplained| it.signs = Some(signs.clone());
            (self.transact(move |tx, env| {
                recovery::change_unexplained(tx, &env.me.member, wait.clone())
            }))
            .await?;
            self.review_unexplained().await?;
        }
        (self.inventory.is_ledger_unused).fetch_and(is_ledger_unused, Relaxed);
        Ok(())
    }
}
