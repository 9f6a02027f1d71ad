//! The bytes that a check writes to a scratch disk, and looks for in its copies.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use super::{
    SCRATCH,
    report::{Status, Verdict},
};
use crate::cli::output;

pub struct Marker {
    /// Different in each run, so that stale data cannot pass.
    pub text: String,
    /// It goes at the start of the device, and not into a file.
    pub block: bool,
}

impl Marker {
    pub fn write(&self, path: &Path) -> Verdict {
        match self.put(path) {
            Ok(()) => Status::Ok.because(""),
            Err(error) => failed("write", &error),
        }
    }

    pub fn read(&self, path: &Path) -> Verdict {
        let mut found = vec![0; self.text.len()];
        match File::open(self.place(path)).and_then(|mut file| file.read_exact(&mut found)) {
            Ok(()) if found == self.text.as_bytes() => Status::Ok.because("data read back"),
            Ok(()) => Status::Broken.because("the data is not what was written"),
            Err(error) => failed("read", &error),
        }
    }

    /// A new volume has no marker, and no file but those that file systems and servers add.
    pub fn expect_nothing(&self, path: &Path) -> Verdict {
        if self.read(path).result == Status::Ok {
            return Status::Broken.because("a new volume shows what was written to another");
        }
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let mut names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        match names.find(|name| name != "lost+found" && !name.starts_with('.')) {
            Some(name) => Status::Broken.because(format!("a new volume has {name:?} in it")),
            None => Status::Ok.because(""),
        }
    }

    pub fn read_but_not_write(&self, path: &Path) -> Verdict {
        self.read(path).and(match self.put(path) {
            Ok(()) => Status::Quirk.because("a write succeeded"),
            Err(_) => Status::Ok.because(""),
        })
    }

    fn put(&self, path: &Path) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.write(true).create(!self.block).truncate(false);
        let mut file = options.open(self.place(path))?;
        file.write_all(self.text.as_bytes())?;
        file.sync_all()
    }

    fn place(&self, path: &Path) -> PathBuf {
        match self.block {
            true => path.to_owned(),
            false => path.join(SCRATCH),
        }
    }
}

/// Some drivers say that they have expanded a device, and leave it as it was.
pub fn measure(device: &Path, expected: u64) -> Verdict {
    match File::open(device).and_then(|mut device| device.seek(SeekFrom::End(0))) {
        Ok(real) if real >= expected => Status::Ok.because(output::bytes(real)),
        Ok(real) => Status::Broken.because(format!(
            "the plugin says {}, but the device holds {}",
            output::bytes(expected),
            output::bytes(real)
        )),
        Err(error) => failed("read", &error),
    }
}

fn failed(verb: &str, error: &io::Error) -> Verdict {
    match error.kind() {
        ErrorKind::PermissionDenied => Status::Skipped.because(format!(
            "you may not {verb} the disk; run the check as root to test its data"
        )),
        _ => Status::Broken.because(format!("cannot {verb} the data: {error}")),
    }
}
