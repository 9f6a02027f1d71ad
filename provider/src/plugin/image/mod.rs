//! A plugin's image: fetching it, and keeping it unpacked in the state directory.
//!
//! `images/NAME` holds:
//!
//! - `rootfs`, which every run of the plugin shares, with `files` and `image.json` about it;
//! - `next`, an image that is unpacked and waits for the running plugin to end;
//! - `pull`, the layers of one that is on its way.
//!
//! Whoever changes it has the directory locked, since a thread may outlive the task that wanted it.

mod credentials;
mod digest;
mod layers;
mod root;
mod source;

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;

use serde::{Deserialize, Serialize};
use tokio::{
    task::spawn_blocking,
    time::{interval, sleep},
};

use self::source::{Manifest, Source};
use crate::{
    config::Image,
    host::{
        blocking,
        mount_dirs::{Outlives, replace},
        permissions::make_private_dir,
        process::POLL,
    },
    model::PluginName,
};

const DIRECTORY: &str = "images";
const RECORD: &str = "image.json";
const ROOT: &str = "rootfs";
const REPORT_EVERY: Duration = Duration::from_secs(2);

/// What is kept of an image beside its files.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// As the configuration names it.
    reference: String,
    pub digest: String,
    pub settings: Settings,
}

/// How the image says to run it.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Settings {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

impl Record {
    fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(RECORD)).ok()?).ok()
    }

    fn write(&self, dir: &Path) -> io::Result<()> {
        let draft = dir.join("image.json.partial");
        replace(&dir.join(RECORD), &draft, self, Outlives::PowerCut)?;
        File::open(dir)?.sync_all()
    }
}

/// One plugin's directory.
#[derive(Clone, PartialEq)]
pub(super) struct Store {
    pub dir: PathBuf,
}

impl Store {
    pub fn of(state_dir: &Path, plugin: &PluginName) -> Self {
        let dir = state_dir.join(DIRECTORY).join(plugin.as_str());
        Self { dir }
    }

    pub fn all(state_dir: &Path) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(state_dir.join(DIRECTORY));
        (entries.into_iter().flatten().flatten()).map(|it| Self { dir: it.path() })
    }

    pub fn root(&self) -> PathBuf {
        self.dir.join(ROOT)
    }

    fn next(&self) -> PathBuf {
        self.dir.join("next")
    }

    /// The images that are here, the newest first, and where each is.
    fn records(&self) -> impl Iterator<Item = (Record, PathBuf)> {
        let dirs = [self.next(), self.dir.clone()].into_iter();
        dirs.filter_map(|dir| Some((Record::read(&dir)?, dir)))
    }

    fn find(&self, image: &Image) -> Option<(Record, PathBuf)> {
        self.records()
            .find(|it| it.0.reference == image.to_string())
    }

    pub fn has(&self, image: &Image) -> bool {
        self.find(image).is_some()
    }

    /// That of the image which is in place.
    pub fn record(&self) -> io::Result<Record> {
        Record::read(&self.dir).ok_or_else(gone)
    }

    async fn lock(&self) -> io::Result<Locked> {
        // Private, since an image may hold programs that are set-user-id root.
        let dir = self.dir.clone();
        let lock = blocking(move || make_private_dir(&dir).and_then(|()| File::open(dir))).await?;
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock => sleep(POLL).await,
                TryLockError::Error(error) => return Err(error),
            }
        }
        Ok(Locked(Arc::new((self.clone(), lock))))
    }

    /// Makes `image` ready to install. If it cannot be reached, an earlier copy of it will do.
    pub async fn update(&self, image: &Image, report: &(dyn Fn(String) + Sync)) -> io::Result<()> {
        if source::is_pinned(image) && self.has(image) {
            return Ok(());
        }
        match (self.fetch(image, report).await, self.find(image)) {
            (Ok(()), _) => Ok(()),
            (Err(why), Some((Record { digest, .. }, _))) => {
                report(format!(
                    "cannot fetch {image} ({why}), so its cached copy {digest} is used"
                ));
                Ok(())
            }
            (Err(why), None) => Err(io::Error::other(format!("cannot fetch {image}: {why}"))),
        }
    }

    async fn fetch(&self, image: &Image, report: &(dyn Fn(String) + Sync)) -> io::Result<()> {
        report(format!("looking up {image}"));
        let source = Source::open(image).await?;
        let manifest = source.manifest().await?;
        let (reference, digest) = (image.to_string(), manifest.digest.clone());
        let locked = self.lock().await?;
        if let Some((known, dir)) = self.records().find(|it| it.0.digest == digest) {
            let rename = move |store: &Self| {
                Record { reference, ..known }.write(&dir)?;
                match dir == store.dir {
                    true => discard(&store.next()),
                    false => Ok(()),
                }
            };
            return locked.run(rename).await;
        }
        let pull = self.pull();
        locked.run(|store| make_private_dir(&store.pull())).await?;
        let record = Record {
            settings: source.settings(&manifest, &pull).await?,
            reference,
            digest,
        };
        let layers = download(&source, &manifest, &pull, |amounts| {
            report(format!("pulling {image}: {amounts}"));
        });
        let layers = layers.await?;

        report(format!("unpacking {image}"));
        let unpack = move |store: &Self| {
            let (next, draft) = (store.next(), pull.join("draft"));
            discard(&draft)?;
            layers::unpack(&layers, &draft, draft.join(ROOT))?;
            rustix::fs::syncfs(File::open(&draft)?)?;
            record.write(&draft)?;
            discard(&next)?;
            fs::rename(draft, next)?;
            discard(&pull)
        };
        locked.run(unpack).await
    }

    /// Puts the newest copy of an image in place. It can be repeated after a crash.
    pub async fn install(&self, image: &Image) -> io::Result<()> {
        let image = image.clone();
        let install = move |store: &Self| {
            let (record, dir) = store.find(&image).ok_or_else(gone)?;
            if dir != store.dir {
                store.remove_image()?;
                root::add(&dir.join(ROOT), &store.root(), &store.list())?;
                record.write(&store.dir)?;
            }
            discard(&store.next())
        };
        self.lock().await?.run(install).await
    }

    /// Removes all but what was made in its root, and says whether there is any of that. Blocks.
    pub fn clear(&self) -> io::Result<bool> {
        let lock = File::open(&self.dir)?;
        lock.try_lock()?;
        discard(&self.next())?;
        discard(&self.pull())?;
        self.remove_image()?;
        let _ = fs::remove_dir(self.root());
        Ok(fs::remove_dir(&self.dir).is_err())
    }

    fn remove_image(&self) -> io::Result<()> {
        unless_absent(fs::remove_file(self.dir.join(RECORD)))?;
        root::remove(&self.root(), &self.list())
    }

    fn pull(&self) -> PathBuf {
        self.dir.join("pull")
    }

    fn list(&self) -> PathBuf {
        self.dir.join("files")
    }
}

/// A store, and its lock.
struct Locked(Arc<(Store, File)>);

impl Locked {
    /// The lock lasts until `work` has ended, even if nobody waits for that any more.
    async fn run(
        &self,
        work: impl FnOnce(&Store) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (held, span) = (Arc::clone(&self.0), tracing::Span::current());
        spawn_blocking(move || span.in_scope(|| work(&held.0))).await?
    }
}

fn gone() -> io::Error {
    io::Error::other("its unpacked copy is gone")
}

/// Layers that an earlier attempt finished are not fetched again.
async fn download(
    source: &Source,
    manifest: &Manifest,
    dir: &Path,
    report: impl Fn(String),
) -> io::Result<Vec<PathBuf>> {
    let total = ByteSize(manifest.layers.iter().map(|it| it.size).sum());
    let (mut layers, mut done, mut ticks) = (Vec::new(), 0u64, interval(REPORT_EVERY));
    for layer in &manifest.layers {
        let progress = async {
            loop {
                ticks.tick().await;
                let so_far = ByteSize(done + source::received(layer, dir));
                report(format!("{so_far} of {total}"));
            }
        };
        let path = tokio::select! {
            biased;
            never = progress => never,
            path = source.blob(layer, dir) => path?,
        };
        layers.push(path);
        done += layer.size;
    }
    Ok(layers)
}

/// For a directory in which no plugin has run. Its record goes first, so that no part is used.
fn discard(dir: &Path) -> io::Result<()> {
    unless_absent(fs::remove_file(dir.join(RECORD)))?;
    unless_absent(fs::remove_dir_all(dir))
}

fn unless_absent(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}
