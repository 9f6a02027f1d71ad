//! Durations, paths and socket addresses, as written in a file or on the command line.

use std::{path::Path, time::Duration};

use jiff::{Span, SpanRelativeTo};

/// What `sun_path` holds, less its terminator.
const MAX_SOCKET_BYTES: usize = 107;
/// Short enough to be added to any clock.
const MAX_DURATION: Duration = Duration::from_hours(36_500 * 24);

/// An error is a sentence without its subject.
pub fn duration(text: &str, shortest: Duration) -> Result<Duration, &'static str> {
    const FORM: &str =
        "is not a number and a unit; write it like \"200ms\", \"90s\", \"10m\", \"24h\" or \"30d\"";
    if text.contains(',') {
        return Err(
            "has a comma, which could mean decimals or thousands; write \"1.5s\" or \"1500ms\"",
        );
    }
    let span: Span = text.to_ascii_lowercase().parse().map_err(|_| FORM)?;
    let signed = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| FORM)?;
    Duration::try_from(signed)
        .ok()
        .filter(|duration| (shortest..=MAX_DURATION).contains(duration))
        .ok_or("is out of range; give between \"1ms\" and \"36500d\"")
}

/// The path in `unix:///p`, `unix:/p` or `/p`. It may be relative.
pub fn socket_path(text: &str) -> Result<&str, &'static str> {
    let path = match text.split_once(':') {
        _ if text.starts_with(['/', '.']) => text,
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => {
            match rest.strip_prefix("//") {
                Some(path) if path.starts_with(['/', '.']) => path,
                // Programs disagree on whether this is absolute.
                Some(_) => {
                    return Err(
                        "two slashes are ambiguous; write unix:///absolute/path or ./relative/path",
                    );
                }
                None => rest,
            }
        }
        Some((_, rest)) if rest.starts_with("//") || rest.parse::<u16>().is_ok() => {
            return Err("only Unix sockets are supported; write unix:///path/to/socket");
        }
        _ => text,
    };
    if path.is_empty() || path.ends_with('/') {
        return Err("the socket path has no file name; write unix:///path/to/socket");
    }
    check_path(path).map(|()| path)
}

pub fn check_path(path: &str) -> Result<(), &'static str> {
    if path.starts_with(['~', '$']) {
        return Err("neither ~ nor $ is expanded; write the path in full");
    }
    if path.contains('\0') {
        return Err("a path cannot hold a NUL character; remove it");
    }
    Ok(())
}

pub fn check_socket_length(path: &Path) -> Result<(), String> {
    match path.as_os_str().len() {
        ..=MAX_SOCKET_BYTES => Ok(()),
        bytes => Err(format!(
            "the socket path {path:?} is too long: {bytes} bytes, where Linux allows \
             {MAX_SOCKET_BYTES}; use a shorter one, such as one under /run"
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UNITS: [(&str, u64); 6] = [
        ("ms", 1),
        ("s", 1000),
        ("m", 60_000),
        ("h", 3_600_000),
        ("d", 86_400_000),
        ("w", 604_800_000),
    ];

    proptest! {
        #[test]
        fn a_duration_reads_in_any_case(
            count in 1..5000u64,
            (unit, millis) in prop::sample::select(&UNITS),
            space in " ?",
            upper: bool,
        ) {
            let text = format!("{count}{space}{unit}");
            let text = if upper { text.to_uppercase() } else { text };
            let expected = Duration::from_millis(count * millis);
            prop_assert_eq!(duration(&text, Duration::ZERO), Ok(expected));
        }
    }
}
