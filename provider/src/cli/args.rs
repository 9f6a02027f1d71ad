//! Arguments that several commands take, checked before anything is sent.

use std::{path::Path, time::Duration};

use clap::ValueEnum;

use super::{Failure, output::optional};
use crate::{
    model::{FrameworkName, Map, PluginName},
    proto::{AssetState, Leader, ListRequest, Named, Rename},
    support::parse,
};

/// Acts for a framework, or for nobody.
#[derive(clap::Args)]
pub struct AsLeader {
    /// Act for this framework, which then gets the status updates
    #[arg(long, requires = "epoch", value_name = "NAME")]
    framework: Option<FrameworkName>,
    /// The framework leader's epoch
    #[arg(long, requires = "framework", value_name = "N")]
    epoch: Option<u64>,
}

impl AsLeader {
    pub fn leader(&self) -> Option<Leader> {
        Some(Leader {
            framework: self.framework.as_ref()?.to_string(),
            epoch: self.epoch?,
        })
    }
}

/// Always acts for a framework.
#[derive(clap::Args)]
pub struct Leadership {
    /// The framework
    #[arg(long, value_name = "NAME")]
    framework: FrameworkName,
    /// Its leader's epoch; a higher one replaces all lower ones
    #[arg(long, value_name = "N")]
    epoch: u64,
}

impl Leadership {
    pub fn leader(&self) -> Leader {
        Leader {
            framework: self.framework.to_string(),
            epoch: self.epoch,
        }
    }
}

/// Narrows a list of disks or snapshots.
#[derive(clap::Args)]
pub struct AssetFilter {
    /// Only this plugin's
    #[arg(long)]
    plugin: Option<PluginName>,
    /// Only those in this state
    #[arg(long, ignore_case = true)]
    state: Option<State>,
    /// Only this framework's
    #[arg(long, value_name = "NAME")]
    framework: Option<FrameworkName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum State {
    Creating = AssetState::Creating as isize,
    Ready = AssetState::Ready as isize,
    Destroying = AssetState::Destroying as isize,
    Missing = AssetState::Missing as isize,
}

impl From<AssetFilter> for ListRequest {
    fn from(filter: AssetFilter) -> Self {
        Self {
            plugin: optional(&filter.plugin),
            state: filter.state.map_or(0, |state| state as i32),
            framework: optional(&filter.framework),
            ..Self::default()
        }
    }
}

pub fn named(name: impl ToString) -> Named {
    Named {
        name: name.to_string(),
    }
}

pub fn rename(name: impl ToString, new_name: impl ToString) -> Rename {
    Rename {
        name: name.to_string(),
        new_name: new_name.to_string(),
    }
}

/// A file to read, where `-` is standard input.
pub fn or_stdin(file: &Path) -> &Path {
    if file == "-" {
        "/dev/stdin".as_ref()
    } else {
        file
    }
}

pub type Pair = (String, String);

pub fn pair(text: &str) -> Result<Pair, &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("write it as KEY=VALUE"),
    }
}

/// Refuses a key with two values, since either could be the one that was meant.
pub fn map(pairs: Vec<Pair>) -> Result<Map, Failure> {
    let mut map = Map::new();
    for (key, value) in pairs {
        let earlier = map.insert(key.clone(), value.clone());
        if earlier.is_some_and(|earlier| earlier != value) {
            return Err(Failure::usage(format!(
                "the key {key:?} has two values; give it once"
            )));
        }
    }
    Ok(map)
}

pub fn duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    parse::duration(text, Duration::ZERO).map_err(|why| format!("it {why}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_duration_is_written_as_in_the_configuration_and_may_be_zero() {
        assert_eq!(duration("1d"), Ok(Duration::from_hours(24)));
        assert!(duration("1,500s").unwrap_err().contains("comma"));
        for zero in ["0", "0s"] {
            assert_eq!(duration(zero), Ok(Duration::ZERO));
        }
    }

    proptest! {
        #[test]
        fn a_pair_splits_at_its_first_equals_sign(key in "[^=]{0,8}", value in "(?s)(=|.){0,8}") {
            let expected = (!key.is_empty()).then(|| (key.clone(), value.clone()));
            prop_assert_eq!(pair(&format!("{key}={value}")).ok(), expected);
            prop_assert!(pair(&key).is_err());
        }

        #[test]
        fn a_duration_needs_a_unit_and_is_never_negative(
            count in 1..1_000_000u64,
            junk in ".{0,20}",
        ) {
            prop_assert_eq!(duration(&format!("{count}ms")), Ok(Duration::from_millis(count)));
            for bad in [format!("{count}"), format!("-{count}s"), format!("{junk}?")] {
                prop_assert!(duration(&bad).is_err(), "{}", bad);
            }
        }
    }
}
