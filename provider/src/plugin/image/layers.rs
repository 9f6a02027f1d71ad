//! Unpacking an image's layers into one directory.

use std::{
    fs::{self, File},
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;
use ocirender::{ImageSpec, LayerBlob, image::detect_media_type};
use tokio::runtime;

use super::source::explain;

const TAR: &str = "application/vnd.oci.image.layer.v1.tar";

/// The oldest layer comes first. `scratch` takes a copy of each meanwhile. Blocks.
pub fn unpack(blobs: &[PathBuf], scratch: &Path, path: PathBuf) -> io::Result<()> {
    fs::create_dir_all(scratch)?;
    let (scratch, mut layers) = (tempfile::tempdir_in(scratch)?, Vec::new());
    for (index, blob) in blobs.iter().enumerate() {
        let (path, media_type) = (scratch.path().join(index.to_string()), TAR.to_owned());
        expand(blob, File::create(&path)?)?;
        layers.push(Ok::<_, io::Error>(LayerBlob {
            path,
            media_type,
            index,
        }));
    }
    // A runtime of its own, so that the sidecar's stop cannot cut the list of layers short.
    let runtime = runtime::Builder::new_current_thread().build()?;
    let (count, layers) = (layers.len(), tokio_stream::iter(layers));
    let unpacking = ocirender::convert_streaming(layers, count, ImageSpec::Dir { path });
    (runtime.block_on(unpacking))
        .map_err(|error| io::Error::other(format!("it cannot be unpacked: {}", explain(&error))))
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
