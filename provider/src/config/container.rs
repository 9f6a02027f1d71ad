//! The keys of a plugin that runs from an image.

use std::path::PathBuf;

use oci_client::Reference;

use super::{Config, Error, Table, Value};

const OWN_KEYS: [&str; 2] = ["host_paths", "runtime"];
/// Other tools' ways to name an image, which would otherwise be taken for a registry's.
const ARCHIVES: [&str; 5] = [
    "oci-archive:",
    "docker-archive:",
    "docker-daemon:",
    "containers-storage:",
    "dir:",
];

#[derive(Clone, PartialEq, derive_more::Debug)]
// The entry point's arguments can hold credentials.
#[debug("Container({image}, ..)")]
pub struct Container {
    pub image: Image,
    /// In place of the image's own, and of its default arguments.
    pub entrypoint: Vec<String>,
    pub host_paths: Vec<Bind>,
    pub mount_root: PathBuf,
    /// `None` takes the first that is installed.
    pub runtime: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub enum Image {
    /// A directory in the OCI image layout, and the tag or digest of an image in it.
    #[display("oci:{}{}", dir.display(), name.as_ref().map_or(String::new(), |it| format!(":{it}")))]
    Layout { dir: PathBuf, name: Option<String> },
    #[display("{_0}")]
    Registry(Reference),
}

/// A file or directory of the host's that the container gets.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{}:{}:{mode}", source.display(), destination.display())]
pub struct Bind {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub mode: BindMode,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum BindMode {
    #[strum(serialize = "ro")]
    ReadOnly,
    #[strum(serialize = "rw")]
    Writable,
    /// What the container mounts there shows on the host too.
    #[strum(serialize = "rshared")]
    Shared,
}

impl Bind {
    pub fn same_path(path: impl Into<PathBuf>, mode: BindMode) -> Self {
        let source: PathBuf = path.into();
        Self {
            destination: source.clone(),
            source,
            mode,
        }
    }
}

/// `None` if the table names no image.
pub(super) fn read(table: &Table<'_>, config: &Config) -> Result<Option<Container>, Error> {
    let Some(image) = table.get("image", image)? else {
        return match OWN_KEYS.into_iter().find(|key| table.has(key)) {
            Some(key) => Err(table.error(
                key,
                format!("it has no effect without an image; add one, or remove {key}"),
            )),
            None => Ok(None),
        };
    };
    let runtime = |value: &Value<'_>| match value.word()? {
        path if path.contains('/') => value.resolve(&path),
        name => Ok(name.into()),
    };
    let binds = |value: &Value<'_>| value.items().iter().map(bind).collect();
    Ok(Some(Container {
        image,
        entrypoint: table.get_or_default("command", Value::words)?,
        host_paths: table.get_or_default("host_paths", binds)?,
        mount_root: config.catalog.mount_root.clone(),
        runtime: table.get("runtime", runtime)?,
    }))
}

fn image(value: &Value<'_>) -> Result<Image, Error> {
    let text = value.word()?;
    if let Some(place) = text.strip_prefix("oci:") {
        let (dir, name) = match (place.split_once("@sha256:"), place.split_once(':')) {
            (Some((dir, hex)), _) => (dir, Some(format!("sha256:{hex}"))),
            (None, Some((dir, tag))) => (dir, Some(tag.to_owned())),
            (None, None) => (place, None),
        };
        let dir = value.resolve(dir)?;
        return Ok(Image::Layout { dir, name });
    }
    if text.starts_with(['/', '.']) || ARCHIVES.iter().any(|it| text.starts_with(it)) {
        return Err(value.error(
            "an image on this machine must be a directory in the OCI layout, written as oci:DIRECTORY:TAG; `skopeo copy` makes one",
        ));
    }
    let reference = text.strip_prefix("docker://").unwrap_or(&text).parse();
    reference.map(Image::Registry).map_err(|why| {
        value.error(format!(
            "{why}; write REGISTRY/NAME:TAG, REGISTRY/NAME@sha256:DIGEST or oci:DIRECTORY:TAG"
        ))
    })
}

/// `HOST[:CONTAINER][:MODE]`, as `docker run -v` has it.
fn bind(value: &Value<'_>) -> Result<Bind, Error> {
    let text = value.word()?;
    let with_mode = (text.rsplit_once(':')).and_then(|(paths, it)| Some((paths, it.parse().ok()?)));
    let (paths, mode) = with_mode.unwrap_or((&text, BindMode::Writable));
    let bind = match paths.split(':').collect::<Vec<_>>()[..] {
        [source] => Bind::same_path(value.resolve(source)?, mode),
        [source, destination] if destination.starts_with('/') => Bind {
            source: value.resolve(source)?,
            destination: value.resolve(destination)?,
            mode,
        },
        _ => {
            return Err(value.error(
                "write /PATH or /HOST/PATH:/CONTAINER/PATH, and after it :ro or :rshared if you need it",
            ));
        }
    };
    match bind.destination.parent() {
        Some(_) => Ok(bind),
        None => Err(value.error("the host's root would hide the image; write \"/:/host\"")),
    }
}
