//! A plugin's image: fetching it, and keeping it unpacked in the state directory.
//!
//! `images/NAME` holds:
//!
//! - `rootfs`, which every run of the plugin shares, with `files` and `image.json` about it;
//! - `next`, an image that is unpacked and waits for the running plugin to end;
//! - `pull`, the layers of one that is on its way.

mod credentials;
mod layers;
pub(super) mod root;
mod source;

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;

use serde::{Deserialize, Serialize};
use tokio::{task::spawn_blocking, time::interval};

use self::source::{Manifest, Source};
use crate::{config::Image, host::mount_dirs::replace, model::PluginName};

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
        replace(&dir.join(RECORD), &dir.join("image.json.partial"), self)?;
        fs::File::open(dir.join(RECORD))?.sync_all()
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

    /// The image that the next run would get, and where it is.
    fn newest(&self) -> Option<(Record, PathBuf)> {
        let mut dirs = [self.next(), self.dir.clone()].into_iter();
        dirs.find_map(|dir| Some((Record::read(&dir)?, dir)))
    }

    pub fn has(&self, image: &Image) -> bool {
        (self.newest()).is_some_and(|it| it.0.reference == image.to_string())
    }

    /// That of the image which is in place.
    pub fn record(&self) -> io::Result<Record> {
        Record::read(&self.dir).ok_or_else(|| io::Error::other("its unpacked copy is gone"))
    }

    /// Makes `image` ready to install. If it cannot be reached, an earlier copy of it will do.
    pub async fn update(&self, image: &Image, report: &(dyn Fn(String) + Sync)) -> io::Result<()> {
        let cached = self
            .newest()
            .filter(|it| it.0.reference == image.to_string());
        if cached.is_some() && source::pinned_digest(image).is_some() {
            return Ok(());
        }
        match (self.fetch(image, report).await, cached) {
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
        if let Some((known, dir)) = self.newest().filter(|it| it.0.digest == digest) {
            let record = Record { reference, ..known };
            return spawn_blocking(move || record.write(&dir)).await?;
        }
        let pull = self.dir.join("pull");
        let dir = pull.clone();
        spawn_blocking(move || root::make_private(&dir)).await??;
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
        // A name of its own, since the thread of an abandoned attempt may still be writing.
        let draft = tempfile::tempdir_in(&pull)?;
        layers::unpack(layers, &pull, draft.path().join(ROOT)).await?;
        let next = self.next();
        spawn_blocking(move || {
            rustix::fs::syncfs(fs::File::open(draft.path())?)?;
            record.write(draft.path())?;
            discard(&next)?;
            fs::rename(draft.keep(), next)?;
            discard(&pull)
        })
        .await?
    }

    /// Puts the newest image in place. It blocks, and can be repeated.
    pub fn install(&self) -> io::Result<()> {
        let next = self.next();
        if let Some(record) = Record::read(&next) {
            self.remove_image()?;
            root::add(&next.join(ROOT), &self.root(), &self.list())?;
            record.write(&self.dir)?;
        }
        discard(&next)
    }

    /// Removes all but what the plugin itself has written. Blocks.
    pub fn clear(&self) -> io::Result<()> {
        discard(&self.next())?;
        discard(&self.dir.join("pull"))?;
        self.remove_image()?;
        let _ = fs::remove_dir(self.root());
        let _ = fs::remove_dir(&self.dir);
        Ok(())
    }

    fn remove_image(&self) -> io::Result<()> {
        unless_absent(fs::remove_file(self.dir.join(RECORD)))?;
        root::remove(&self.root(), &self.list())
    }

    fn list(&self) -> PathBuf {
        self.dir.join("files")
    }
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
