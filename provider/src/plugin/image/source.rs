//! Reading an image from a registry or a directory. Whatever it returns has matched its digest.

use std::{
    error::Error,
    fs::{self, File},
    io::{self, Read},
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol, current_platform_resolver},
    errors::OciDistributionError,
    manifest::{self, ImageIndexEntry, OciDescriptor, OciImageIndex, OciManifest},
    secrets::RegistryAuth,
};
use serde::{Deserialize, de::DeserializeOwned};

use tokio::task::spawn_blocking;

use super::{Settings, credentials, digest::Sha};
use crate::{config::Image, host::blocking_for, support::tls};

/// Short, since a machine that is offline waits this long for its plugin.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_JSON_BYTES: u64 = 8 << 20;
const MAX_NESTED_INDEXES: usize = 4;
const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
const TAG: &str = oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;

pub enum Source {
    Layout(PathBuf, Option<String>),
    Registry(Client, Box<Reference>, RegistryAuth),
}

/// That of the image for this machine.
pub struct Manifest {
    pub digest: String,
    config: Blob,
    pub layers: Vec<Blob>,
}

pub struct Blob {
    digest: Sha,
    pub size: u64,
}

impl Blob {
    fn new(descriptor: &OciDescriptor) -> io::Result<Self> {
        Ok(Self {
            digest: Sha::parse(&descriptor.digest)?,
            // It is only shown, and sums of it must not overflow.
            size: descriptor.size.clamp(0, 1 << 40).unsigned_abs(),
        })
    }
}

/// An image that is named by its digest cannot change.
pub fn is_pinned(image: &Image) -> bool {
    match image {
        Image::Layout { name, .. } => name.as_ref().is_some_and(|it| it.starts_with("sha256:")),
        Image::Registry(reference) => reference.digest().is_some(),
    }
}

/// How much of a blob that is on its way to `dir` has arrived.
pub fn received(blob: &Blob, dir: &Path) -> u64 {
    fs::metadata(blob.digest.partial(dir)).map_or(0, |it| it.len())
}

impl Source {
    pub async fn open(image: &Image) -> io::Result<Self> {
        let reference = match image.clone() {
            Image::Layout { dir, name } => return Ok(Self::Layout(dir, name)),
            Image::Registry(reference) => reference,
        };
        // Bounded, since a credential helper may hang.
        blocking_for(READ_TIMEOUT, move || {
            let registry = reference.resolve_registry();
            let (client, login) = (client(registry)?, credentials::find(registry)?);
            Ok(Self::Registry(client, reference.into(), login))
        })
        .await
        .map_err(|_| io::Error::other("its login could not be read in time"))?
    }

    pub async fn manifest(&self) -> io::Result<Manifest> {
        let mut wanted = match self {
            Self::Layout(dir, name) => Some(find_in_layout(dir, name.as_deref()).await?),
            Self::Registry(_, reference, _) => reference.digest().map(Sha::parse).transpose()?,
        };
        for _ in 0..MAX_NESTED_INDEXES {
            let bytes = self.document(wanted.as_ref()).await?;
            wanted.map_or(Ok(()), |it| it.check(&*bytes))?;
            wanted = match parse(&bytes, "manifest")? {
                OciManifest::ImageIndex(index) => Some(for_this_machine(&index.manifests)?),
                OciManifest::Image(image) => {
                    return Ok(Manifest {
                        digest: Sha::of(&*bytes)?.to_string(),
                        config: Blob::new(&image.config)?,
                        layers: (image.layers.iter().map(Blob::new)).collect::<Result<_, _>>()?,
                    });
                }
            };
        }
        Err(io::Error::other("its indexes lead to no image"))
    }

    /// A manifest or an index. Only a registry has one that is asked for by no digest.
    async fn document(&self, digest: Option<&Sha>) -> io::Result<Vec<u8>> {
        match self {
            Self::Layout(dir, _) => read(digest.map_or(dir.clone(), |it| it.in_layout(dir))).await,
            Self::Registry(client, reference, login) => {
                let exact = digest.map(|it| reference.clone_with_digest(it.to_string()));
                let pulled = client.pull_manifest_raw(
                    exact.as_ref().unwrap_or(reference),
                    login,
                    &MANIFESTS,
                );
                Ok(pulled.await.map_err(refused)?.0.into())
            }
        }
    }

    pub async fn settings(&self, manifest: &Manifest, dir: &Path) -> io::Result<Settings> {
        #[derive(Deserialize)]
        struct Configuration {
            config: Option<Settings>,
        }
        let bytes = read(self.blob(&manifest.config, dir).await?).await?;
        let whole: Configuration = parse(&bytes, "configuration")?;
        Ok(whole.config.unwrap_or_default())
    }

    /// The file that holds a blob. A registry's is fetched into `dir`.
    pub async fn blob(&self, blob: &Blob, dir: &Path) -> io::Result<PathBuf> {
        let digest = &blob.digest;
        let check = |path: PathBuf| {
            let digest = digest.clone();
            spawn_blocking(move || digest.check(open(&path)?).map(|()| path))
        };
        let (client, reference) = match self {
            Self::Layout(layout, _) => return check(digest.in_layout(layout)).await?,
            Self::Registry(client, reference, _) => (client, reference),
        };
        let (path, partial) = (digest.pulled(dir), digest.partial(dir));
        if check(path.clone()).await?.is_err() {
            let (file, digest) = (tokio::fs::File::create(&partial).await?, digest.to_string());
            // It checks the digest as the bytes arrive.
            let pulled = client.pull_blob(reference, digest.as_str(), file).await;
            pulled.map_err(refused)?;
            tokio::fs::rename(partial, &path).await?;
        }
        Ok(path)
    }
}

/// A registry on this machine is spoken to without TLS, and never through a proxy.
fn client(registry: &str) -> io::Result<Client> {
    let host = registry.rsplit_once(':').map_or(registry, |it| it.0);
    let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let local = is_local.then(|| registry.to_owned());
    // It fails if there is one already.
    let _ = (*tls::provider()).clone().install_default();
    let config = ClientConfig {
        protocol: ClientProtocol::HttpsExcept(Vec::from_iter(local.clone())),
        // Naming any proxy turns off those of the environment.
        http_proxy: local.map(|it| format!("http://{it}")),
        no_proxy: Some(host.to_owned()),
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        user_agent: concat!("diskward/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    config.try_into().map_err(refused)
}

async fn find_in_layout(dir: &Path, name: Option<&str>) -> io::Result<Sha> {
    if let Some(digest) = name.filter(|it| it.starts_with("sha256:")) {
        return Sha::parse(digest);
    }
    let index: OciImageIndex = parse(&read(dir.join("index.json")).await?, "index.json")?;
    let tag = |it: &ImageIndexEntry| it.annotations.as_ref()?.get(TAG).cloned();
    let mut tags = Vec::from_iter(index.manifests.iter().filter_map(tag));
    tags.dedup();
    // `podman save` tags an image with its whole name.
    let is_meant = |it: &ImageIndexEntry| match (name, tag(it)) {
        (Some(name), Some(tag)) => tag == name || tag.ends_with(&format!(":{name}")),
        (Some(_), None) => false,
        (None, _) => tags.len() <= 1,
    };
    match Vec::from_iter(index.manifests.iter().filter(|it| is_meant(it)).cloned()) {
        none if none.is_empty() => Err(io::Error::other(format!(
            "name one of the tags that {} has: {}",
            dir.display(),
            tags.join(", ")
        ))),
        meant => for_this_machine(&meant),
    }
}

fn for_this_machine(entries: &[ImageIndexEntry]) -> io::Result<Sha> {
    if let [only @ ImageIndexEntry { platform: None, .. }] = entries {
        return Sha::parse(&only.digest);
    }
    let digest = current_platform_resolver(entries).ok_or_else(|| {
        let machine = std::env::consts::ARCH;
        io::Error::other(format!("it has no image for Linux on {machine}"))
    });
    Sha::parse(&digest?)
}

fn open(path: &Path) -> io::Result<File> {
    File::open(path)
        .map_err(|why| io::Error::other(format!("cannot read {}: {why}", path.display())))
}

async fn read(path: PathBuf) -> io::Result<Vec<u8>> {
    spawn_blocking(move || {
        let mut bytes = Vec::new();
        open(&path)?.take(MAX_JSON_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    })
    .await?
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|why| io::Error::other(format!("its {what} is not an OCI image's: {why}")))
}

fn refused(error: OciDistributionError) -> io::Error {
    use OciDistributionError::{AuthenticationFailure, UnauthorizedError};
    let advice = match error {
        AuthenticationFailure(_) | UnauthorizedError { .. } => {
            "; check its name, and log in with `podman login` or `docker login` as diskward's user"
        }
        _ => "",
    };
    io::Error::other(explain(&error) + advice)
}

/// With its root cause, which is where a library says what really happened.
pub fn explain(error: &dyn Error) -> String {
    match std::iter::successors(error.source(), |&it| it.source()).last() {
        Some(root) if !error.to_string().contains(&root.to_string()) => format!("{error}: {root}"),
        _ => error.to_string(),
    }
}
