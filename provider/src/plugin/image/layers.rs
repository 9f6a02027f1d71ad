//! Unpacking an image's layers into one directory.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;
use ocirender::{ImageSpec, LayerBlob, image::detect_media_type};
use tokio::task::spawn_blocking;

use super::source::explain;

const TAR: &str = "application/vnd.oci.image.layer.v1.tar";

/// The oldest layer comes first. `scratch` takes a copy of each meanwhile.
pub async fn unpack(blobs: Vec<PathBuf>, scratch: &Path, path: PathBuf) -> io::Result<()> {
    let (scratch, mut layers) = (tempfile::tempdir_in(scratch)?, Vec::new());
    for (index, blob) in blobs.into_iter().enumerate() {
        let path = scratch.path().join(index.to_string());
        let archive = File::create(&path)?;
        spawn_blocking(move || expand(&blob, archive)).await??;
        let media_type = TAR.to_owned();
        layers.push(Ok::<_, io::Error>(LayerBlob {
            path,
            media_type,
            index,
        }));
    }
    let (count, layers) = (layers.len(), tokio_stream::iter(layers));
    let unpacked = ocirender::convert_streaming(layers, count, ImageSpec::Dir { path }).await;
    unpacked.map_err(|error| io::Error::other(explain(&error)))
}

/// Writes a plain archive. The unpacker could read the blob itself, but it stops after the first
/// member of a gzip file, and refuses an archive that lacks its padding, as `umoci insert`'s do.
fn expand(blob: &Path, mut archive: File) -> io::Result<()> {
    let (kind, mut blob) = (detect_media_type(blob), BufReader::new(File::open(blob)?));
    match kind.map_err(io::Error::other)?.split_once('+') {
        Some((_, "gzip")) => io::copy(&mut MultiGzDecoder::new(blob), &mut archive)?,
        Some((_, "zstd")) => io::copy(&mut zstd::Decoder::with_buffer(blob)?, &mut archive)?,
        _ => io::copy(&mut blob, &mut archive)?,
    };
    archive.write_all(&[0; 1024])
}
