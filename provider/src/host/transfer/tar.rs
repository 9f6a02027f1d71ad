//! Running GNU tar. It only warns of much that loses data, so here whatever it says is a failure.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write},
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError, TryRecvError},
    thread,
    time::Duration,
};

use rustix::{
    fs::{fgetxattr, flistxattr},
    io::Errno,
    pipe::fcntl_setpipe_size,
    process::Signal,
};

use super::{Meter, Root, root::LOST_AND_FOUND};
use crate::host::tied;

const BLOCK_BYTES: u64 = 512;
const RECORD_BLOCKS: u64 = 128;
const CHECKPOINT_RECORDS: u64 = 16;
const CHECKPOINT: &str = "checkpoint";
/// It names the extended headers, which no reader shows, and so marks our own archives.
const OUR_HEADERS: &str = "PaxHeaders.diskward";
const PIPE_BYTES: usize = 1 << 20;
/// A copy that ends sooner needs no estimate.
const MEASURE_AFTER: Duration = Duration::from_secs(2);

/// The xattrs that are the data's own. The others are a file system's view of it, another system's,
/// or a label that the machine gives.
pub const XATTRS: [&str; 4] = ["user.", "trusted.", "security.", "system.posix_acl_"];
pub const FOREIGN_XATTRS: [&str; 2] = ["security.selinux", "trusted.SGI_"];

/// What an entry takes in an archive, with its two headers.
pub fn entry_bytes(data: u64) -> u64 {
    3 * BLOCK_BYTES + data.next_multiple_of(BLOCK_BYTES)
}

fn tar(root: &Root) -> Command {
    let mut tar = tied::command("tar");
    tar.current_dir(root.path())
        .env("LC_ALL", "C")
        .env_remove("TAR_OPTIONS")
        .env_remove("POSIXLY_CORRECT")
        .args(["--file=-", "--numeric-owner", "--xattrs"])
        .arg(format!("--blocking-factor={RECORD_BLOCKS}"))
        .arg(format!("--checkpoint={CHECKPOINT_RECORDS}"))
        .arg(format!("--checkpoint-action=echo={CHECKPOINT}"))
        .stderr(Stdio::piped());
    tar
}

fn packing(root: &Root, to: impl Into<Stdio>) -> Command {
    let mut tar = tar(root);
    // A socket means nothing without its process.
    tar.args([
        "--create",
        "--format=posix",
        "--sparse",
        "--sort=inode",
        "--warning=no-file-ignored",
    ]);
    tar.arg(format!("--pax-option=exthdr.name=%d/{OUR_HEADERS}/%f"));
    // Or tar complains of every file, as on many FUSE file systems.
    if flistxattr(root.file(), &mut [0u8; 0]) == Err(Errno::OPNOTSUPP) {
        tar.arg("--no-xattrs");
    }
    if root.has_empty_lost_and_found() {
        tar.arg("--anchored")
            .arg(format!("--exclude=./{LOST_AND_FOUND}"));
    }
    tar.arg(".").stdin(Stdio::null()).stdout(to);
    tar
}

fn unpacking(root: &Root, from: impl Into<Stdio>) -> Command {
    let mut tar = tar(root);
    tar.args([
        "--extract",
        "--read-full-records",
        "--preserve-permissions",
        "--same-owner",
    ])
    .args(["--warning=no-timestamp", "--warning=no-unknown-keyword"])
    .args(XATTRS.map(|it| format!("--xattrs-include={it}*")))
    .args(FOREIGN_XATTRS.map(|it| format!("--xattrs-exclude={it}*")))
    .stdin(from)
    .stdout(Stdio::null());
    tar
}

/// With `--acls`, tar complains of every file on a file system that has none.
fn acls(root: &Root) -> Option<&'static str> {
    let answer = fgetxattr(root.file(), "system.posix_acl_access", &mut [0u8; 0]);
    (answer != Err(Errno::OPNOTSUPP)).then_some("--acls")
}

fn wide_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    io::pipe().inspect(|it| _ = fcntl_setpipe_size(&it.1, PIPE_BYTES))
}

/// Dropping the command closes our ends of its pipes.
fn start(mut command: Command) -> io::Result<Child> {
    command.spawn()
}

/// Follows it to its end. Unless it is `forgiving`, it is stopped at its first complaint.
fn finish(mut tar: Child, meter: Option<&Meter>, is_forgiving: bool) -> io::Result<()> {
    let mut complaint = None;
    for line in lines(tar.stderr.take()) {
        let line = line.strip_prefix("tar: ").unwrap_or(&line);
        match (line, meter) {
            (CHECKPOINT, Some(meter)) => {
                meter.add(BLOCK_BYTES * RECORD_BLOCKS * CHECKPOINT_RECORDS)
            }
            (CHECKPOINT, None) => {}
            _ if is_forgiving => {
                complaint = complaint
                    .or(Some(line.to_owned()))
                    .filter(|it| !is_of_a_change(it))
            }
            _ => {
                complaint.get_or_insert_with(|| line.to_owned());
                tar.kill()?;
            }
        }
    }
    let status = tar.wait()?;
    match (status.code(), complaint) {
        (Some(0), None) => Ok(()),
        (Some(0 | 1), _) if is_forgiving => Ok(()),
        (_, Some(complaint)) => Err(io::Error::other(explain(&complaint))),
        _ if status.signal() == Some(Signal::PIPE.as_raw()) => Err(io::Error::other(
            "whatever read the archive has closed the pipe",
        )),
        (_, None) => Err(io::Error::other(format!("tar failed ({status})"))),
    }
}

fn is_of_a_change(complaint: &str) -> bool {
    [
        "changed as we read it",
        "removed before we read it",
        "File shrank",
    ]
    .iter()
    .any(|it| complaint.contains(it))
}

fn lines(stream: Option<impl Read>) -> impl Iterator<Item = String> {
    let lines = stream
        .into_iter()
        .flat_map(|it| BufReader::new(it).split(b'\n').map_while(Result::ok));
    lines.map(|it| String::from_utf8_lossy(&it).into_owned())
}

fn explain(complaint: &str) -> String {
    const OUTSIDE: &str = "an entry's name leads outside the disk; if that is meant, unpack the archive and import the directory";
    const FULL_OUTPUT: &str = "the output takes no more";
    const FULL_DISK: &str = "the data does not fit; give a larger --size";
    let meanings = [
        (
            "Archive is compressed",
            "the archive is compressed; give its file a name that ends in .zst or .gz, or decompress it in a pipe",
        ),
        (
            "does not look like a tar",
            "that is not a tar archive; a raw image needs --block",
        ),
        ("Unexpected EOF", "the archive is truncated"),
        (
            "Skipping to next header",
            "the archive is damaged, or was not written to its end",
        ),
        ("Removing leading", OUTSIDE),
        ("contains '..'", OUTSIDE),
        (
            "acl_from_text",
            "an ACL names a user or group that this machine lacks",
        ),
        (
            "setxattr",
            "the disk's file system cannot keep an xattr or ACL",
        ),
        ("-: Cannot write", FULL_OUTPUT),
        ("-: Wrote only", FULL_OUTPUT),
        ("No space left", FULL_DISK),
        ("Wrote only", FULL_DISK),
        (
            "cannot run tar",
            "it takes GNU tar; install the package tar",
        ),
        ("unrecognized option", "it takes GNU tar, 1.28 or later"),
    ];
    match meanings.iter().find(|it| complaint.contains(it.0)) {
        Some((_, meaning)) => format!("{meaning} (tar: {complaint})"),
        None => format!("tar: {complaint}"),
    }
}

/// Does the work, and meanwhile tells the meter how large the tree's archive will be.
fn measuring<T>(root: &Root, meter: &Meter, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if ended.recv_timeout(MEASURE_AFTER) == Err(RecvTimeoutError::Timeout) {
                let entries = root
                    .entries()
                    .take_while(|_| ended.try_recv() == Err(TryRecvError::Empty));
                let sizes = entries.filter_map(|it| it.ok()?.metadata().ok());
                let data = sizes.map(|it| {
                    if it.is_file() {
                        it.len().min(it.blocks() * 512)
                    } else {
                        0
                    }
                });
                meter.set_total(data.map(entry_bytes).sum());
            }
        });
        let done = work();
        drop(working);
        done
    })
}

pub fn write(root: &Root, to: File, is_live: bool, meter: &Meter) -> io::Result<()> {
    let _ = fcntl_setpipe_size(&to, PIPE_BYTES);
    let mut tar = packing(root, to);
    tar.args(acls(root));
    measuring(root, meter, || finish(start(tar)?, Some(meter), is_live))
}

pub fn read(mut archive: File, root: &Root, meter: &Meter) -> io::Result<()> {
    let _ = fcntl_setpipe_size(&archive, PIPE_BYTES);
    let mut head = Vec::new();
    (&archive).take(BLOCK_BYTES).read_to_end(&mut head)?;
    if head.iter().all(|it| *it == 0) {
        return Err(io::Error::other(
            "the archive is empty, or begins with zeros instead of a tar's first entry",
        ));
    }
    let is_ours = head.starts_with(format!("./{OUR_HEADERS}/").as_bytes());
    let (reader, mut writer) = wide_pipe()?;
    // It is not waited for, since its input may stall. An error shows as an early end.
    thread::spawn(move || {
        writer
            .write_all(&head)
            .and_then(|()| io::copy(&mut archive, &mut writer))
    });

    let mut tar = unpacking(root, reader);
    tar.args(["--ignore-zeros", "--block-number"])
        .stdout(Stdio::piped());
    // Ours have each ACL as an xattr too, in numbers, which mean the same on every machine.
    if !is_ours {
        // bsdtar does not keep a directory's entries together.
        tar.arg("--delay-directory-restore").args(acls(root));
    }
    let mut tar = start(tar)?;
    let blocks = tar.stdout.take();
    let is_whole = thread::spawn(|| ends_in_zeros(lines(blocks)));
    finish(tar, Some(meter), false)?;
    match is_whole.join() {
        Ok(true) => Ok(()),
        _ => Err(io::Error::other(
            "the archive is truncated: it lacks the zeros that end a tar",
        )),
    }
}

/// tar takes the end of its input between two entries for the end of the archive. It names each
/// block of zeros, and then the block at which the input ended.
fn ends_in_zeros(lines: impl Iterator<Item = String>) -> bool {
    let (mut after_zeros, mut is_whole) = (None, false);
    for line in lines {
        let Some((block, what)) = line
            .strip_prefix("block ")
            .and_then(|it| it.split_once(": "))
        else {
            continue;
        };
        let block = block.parse::<u64>().ok();
        is_whole = what.contains("End of File") && block.is_some() && block == after_zeros;
        after_zeros = block
            .filter(|_| what.contains("Block of NULs"))
            .map(|it| it + 1);
    }
    is_whole
}

/// ACLs go as the xattrs that they are, in numbers.
pub fn copy(from: &Root, to: &Root, meter: &Meter) -> io::Result<()> {
    let (reader, writer) = wide_pipe()?;
    measuring(from, meter, || {
        let (packer, unpacker) = (start(packing(from, writer))?, start(unpacking(to, reader))?);
        let packed = thread::spawn(|| finish(packer, None, false));
        let unpacked = finish(unpacker, Some(meter), false);
        // Each fails when the other does. One that says nothing was only cut off.
        match packed.join().unwrap_or(Ok(())) {
            Err(error) if unpacked.is_ok() || error.to_string().contains("tar: ") => Err(error),
            _ => unpacked,
        }
    })
}
