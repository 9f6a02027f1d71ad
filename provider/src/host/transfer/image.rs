//! Raw images of block devices. Zeros are not written where they need not be, so what is thin stays so.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::FileExt,
};

use super::{Meter, Root};

const CHUNK_BYTES: usize = 256 << 10;
const SECTOR_BYTES: u64 = 512;
static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

fn is_zeros(chunk: &[u8]) -> bool {
    ZEROS.starts_with(chunk)
}

/// Hands on each chunk with its offset, and returns how much there was.
fn each_chunk(
    from: &File,
    meter: &Meter,
    mut take: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<u64> {
    let (mut chunk, mut at) = (Vec::with_capacity(CHUNK_BYTES), 0);
    loop {
        chunk.clear();
        let len = from.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? as u64;
        if len == 0 {
            return Ok(at);
        }
        take(&chunk, at)?;
        meter.add(len);
        at += len;
    }
}

pub fn write(device: &Root, mut to: &File, may_seek: bool, meter: &Meter) -> io::Result<()> {
    let size = device.len()?;
    meter.set_total(size);
    let len = each_chunk(device.file(), meter, |chunk, at| match may_seek {
        true if is_zeros(chunk) => Ok(()),
        true => to.write_all_at(chunk, at),
        false => to.write_all(chunk),
    })?;
    match (len == size, may_seek) {
        (false, _) => Err(io::Error::other(format!(
            "the device ended after {len} of its {size} bytes"
        ))),
        (true, true) => to.set_len(len),
        (true, false) => Ok(()),
    }
}

pub fn read(image: &File, device: &Root, least: u64, meter: &Meter) -> io::Result<()> {
    let (room, device, mut there) = (device.len()?, device.file(), vec![0; CHUNK_BYTES]);
    let len = each_chunk(image, meter, |chunk, at| {
        if at + chunk.len() as u64 > room {
            return Err(io::Error::other(format!(
                "the data does not fit the disk's {room} bytes; give a larger --size"
            )));
        }
        // A new volume need not be blank.
        let there = &mut there[..chunk.len()];
        if is_zeros(chunk) && device.read_exact_at(there, at).map(|()| is_zeros(there))? {
            return Ok(());
        }
        device.write_all_at(chunk, at)
    })?;
    if len < least {
        return Err(io::Error::other(format!(
            "the pipe gave {len} of the {least} bytes of --size, so the image may be truncated; if it is whole, give its own size, and expand the disk afterwards"
        )));
    }
    if len == 0 || !len.is_multiple_of(SECTOR_BYTES) {
        return Err(io::Error::other(format!(
            "the image has {len} bytes, which is no whole number of sectors, so it is truncated or is not a raw image"
        )));
    }
    Ok(())
}
