//! How a supervised plugin is started: the keys `command`, `args` and `env`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{Config, Container, Error, Table, Value, container};
use crate::model::Map;

#[derive(Clone, PartialEq, derive_more::Debug)]
// Arguments and the environment can hold credentials.
#[debug("Command({program:?}, ..)")]
pub struct Command {
    pub program: Program,
    pub args: Vec<OsString>,
    pub env: Map,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Program {
    File(Executable),
    Image(Box<Container>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Executable {
    /// Absolute, or a bare name to look for on `PATH`.
    pub path: PathBuf,
    /// Where it runs, so that relative paths among its arguments start at the file too.
    pub dir: PathBuf,
}

impl Executable {
    /// It names the running program even when an upgrade has replaced its file.
    pub const THIS_PROGRAM: &str = "/proc/self/exe";

    fn is_this_program(&self) -> bool {
        self.path == Path::new(Self::THIS_PROGRAM)
    }

    /// What `ps` shows.
    pub fn name(&self) -> &Path {
        match self.is_this_program() {
            true => Path::new("diskward"),
            false => &self.path,
        }
    }
}

impl Command {
    pub fn of_file(path: impl Into<PathBuf>, args: Vec<OsString>, dir: impl Into<PathBuf>) -> Self {
        let (path, dir, env) = (path.into(), dir.into(), Map::new());
        let program = Program::File(Executable { path, dir });
        Self { program, args, env }
    }

    pub(super) fn is_builtin(&self) -> bool {
        matches!(&self.program, Program::File(it) if it.is_this_program())
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.program {
            Program::File(_) => None,
            Program::Image(container) => Some(container),
        }
    }
}

/// `None` if something else runs the plugin.
pub(super) fn read(
    table: &Table<'_>,
    builtin: Option<Command>,
    endpoint: &Path,
    config: &Config,
) -> Result<Option<Command>, Error> {
    let mut command = match container::read(table, config)? {
        Some(container) => Some(Command {
            program: Program::Image(container.into()),
            args: Vec::new(),
            env: Map::new(),
        }),
        None => builtin.or(table.get("command", file)?),
    };
    let Some(Command { program, args, env }) = &mut command else {
        return match ["env", "args"].into_iter().find(|key| table.has(key)) {
            Some(key) => {
                let problem = "it has no effect without a command or an image";
                Err(table.error(key, format!("{problem}; add one, or remove {key}")))
            }
            None => Ok(None),
        };
    };
    let node = match &config.cluster {
        Some(cluster) => cluster.member.to_string(),
        None => rustix::system::uname().nodename().to_string_lossy().into(),
    };
    let url = format!("unix://{}", endpoint.display());
    let mut blanks = vec![
        ("{node}".to_owned(), node),
        ("{socket}".to_owned(), endpoint.display().to_string()),
        ("{endpoint}".to_owned(), url.clone()),
    ];
    *env = table.get_or_default("env", environment)?;
    if let Program::Image(_) = program {
        env.values_mut().for_each(|it| *it = fill(it, &blanks));
    }
    // As Kubernetes does, so that a manifest's arguments can be pasted.
    blanks.push(("$(CSI_ENDPOINT)".to_owned(), url));
    blanks.extend((env.iter()).map(|(name, value)| (format!("$({name})"), value.clone())));
    let more = table.get_or_default("args", Value::words)?;
    args.extend(more.iter().map(|it| fill(it, &blanks).into()));
    Ok(command)
}

/// In one pass, so that a value is never filled in itself. A shell's `${node}` is left alone.
fn fill(mut rest: &str, blanks: &[(String, String)]) -> String {
    let mut filled = String::new();
    while let Some(next) = rest.chars().next() {
        let blank = (blanks.iter())
            .find(|(blank, _)| rest.starts_with(blank))
            .filter(|_| !filled.ends_with('$'));
        match blank {
            Some((_, value)) => filled.push_str(value),
            None => filled.push(next),
        }
        rest = &rest[blank.map_or(next.len_utf8(), |(blank, _)| blank.len())..];
    }
    filled
}

fn file(value: &Value<'_>) -> Result<Command, Error> {
    let words = value.words()?;
    let Some((program, args)) = words.split_first().filter(|it| !it.0.is_empty()) else {
        return Err(value.error(
            "give the program and its arguments as a list, such as [\"/opt/csi\", \"-v\"]",
        ));
    };
    let path = match program.contains('/') {
        true => value.resolve(program)?,
        false => program.into(),
    };
    let args = args.iter().map(OsString::from).collect();
    Ok(Command::of_file(path, args, value.resolve(".")?))
}

fn environment(value: &Value<'_>) -> Result<Map, Error> {
    let env = value.map()?;
    if env.contains_key("CSI_ENDPOINT") {
        return Err(value.error("CSI_ENDPOINT is set from endpoint; remove it here"));
    }
    if env.keys().any(|key| key.contains('=')) {
        return Err(value.error("a variable's name cannot contain `=`; write NAME = \"value\""));
    }
    Ok(env)
}
