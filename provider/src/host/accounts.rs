//! This machine's users and groups. Every call blocks, since the answer may come from a directory server.

use nix::unistd::{Group, Uid, User};

/// The number, for a user without a name.
pub fn user_name(uid: u32) -> String {
    let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    user.map_or_else(|| format!("uid {uid}"), |it| it.name)
}

/// To `chown`, the highest means "leave it".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|it| *it != u32::MAX)
}

/// A name comes before a number, as for `chown`.
pub fn group(text: &str) -> Result<u32, String> {
    let found = Group::from_name(text).map(|it| it.map(|it| it.gid.as_raw()));
    (found.ok().flatten().or(number(text))).ok_or_else(|| unknown("group", text, found.err()))
}

/// Reads `USER`, `USER:GROUP` or `:GROUP`. `USER:` means that user's own group.
pub fn owner(text: &str) -> Result<(Option<u32>, Option<u32>), String> {
    let (user, group_name) = match text.trim().split_once(':') {
        Some((user, group)) => (user.trim(), Some(group.trim())),
        None => (text.trim(), None),
    };
    if user.is_empty() {
        return Ok((None, Some(group(group_name.unwrap_or_default())?)));
    }
    let found = User::from_name(user);
    let named = found.clone().ok().flatten();
    let uid = named.as_ref().map(|it| it.uid.as_raw()).or(number(user));
    let uid = uid.ok_or_else(|| unknown("user", user, found.err()))?;
    let gid = match group_name {
        None => None,
        Some("") => {
            let account = named.or_else(|| User::from_uid(Uid::from_raw(uid)).ok()?);
            let none = || format!("the user {user} has no account, and so no group; name one");
            Some(account.ok_or_else(none)?.gid.as_raw())
        }
        Some(name) => Some(group(name)?),
    };
    Ok((Some(uid), gid))
}

fn unknown(what: &str, name: &str, error: Option<nix::Error>) -> String {
    match error {
        Some(error) => format!("the {what} {name:?} cannot be looked up: {error}"),
        None => format!(
            "the sidecar's machine has no {what} {name:?}; give one that it has, or a number"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_is_read_as_chown_reads_it() {
        let cases = [
            ("root", Some(0), None),
            ("root:", Some(0), Some(0)),
            ("0:", Some(0), Some(0)),
            (" root : root ", Some(0), Some(0)),
            ("70001:70002", Some(70001), Some(70002)),
            (":70002", None, Some(70002)),
        ];
        for (text, user, group) in cases {
            assert_eq!(owner(text), Ok((user, group)), "{text}");
        }
        for text in [
            ":",
            " ",
            "no-such-user",
            "root:no-such",
            "70001:",
            "-1",
            "4294967295",
            "a\0b",
        ] {
            assert!(owner(text).is_err(), "{text}");
        }
    }
}
