//! The `[cluster]` table.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use percent_encoding::percent_decode_str;
use tokio_postgres::config::{Config, Host, SslMode};

use super::{Error, Value};
use crate::model::MemberName;

pub(super) const KEYS: &[&str] = &["postgres", "password_file", "member", "lease"];
const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub database: Database,
    pub member: MemberName,
    pub lease: Duration,
}

/// How to reach PostgreSQL. Neither `Debug` nor `Display` shows the password.
#[derive(Clone, Debug, PartialEq)]
pub struct Database {
    pub connection: Config,
    pub password_file: Option<PathBuf>,
    /// In libpq's format, with a password for each server.
    pub passfile: Option<PathBuf>,
    pub trust: Trust,
}

/// What is checked, and shown, if the link uses TLS.
#[derive(Clone, Debug, PartialEq)]
pub struct Trust {
    /// Who must have signed the server's certificate.
    pub authority: Option<Authority>,
    pub checks_name: bool,
    /// Our certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Authority {
    System,
    File(PathBuf),
}

pub(super) fn read(value: &Value<'_>) -> Result<Cluster, Error> {
    let table = value.table(KEYS)?;
    let missing = |what: &str| value.error(format!("a key is missing; add {what}"));
    let database = table.get("postgres", database)?;
    let database =
        database.ok_or_else(|| missing("postgres = \"postgresql://USER@HOST/DATABASE\""))?;
    let member = table.get("member", Value::parse)?;
    let lease = table.get("lease", Value::duration)?;
    if lease.is_some_and(|lease| !LEASES.contains(&lease)) {
        return Err(table.error("lease", "it is out of range; give from 100ms to 1h"));
    }
    Ok(Cluster {
        database: Database {
            password_file: table.get("password_file", Value::path)?,
            ..database
        },
        member: member
            .ok_or_else(|| missing("member = \"NAME\", with a name that no other member has"))?,
        lease: lease.unwrap_or(Duration::from_secs(5)),
    })
}

/// The driver knows neither `verify-ca` and `verify-full` nor the files, so those are read here.
fn database(value: &Value<'_>) -> Result<Database, Error> {
    let url = value.word()?;
    let refuse = |why: &dyn fmt::Display| {
        value.error(format!(
            "{why}; write postgresql://USER@HOST/DATABASE?sslmode=verify-full"
        ))
    };
    if !url.starts_with("postgresql://") && !url.starts_with("postgres://") {
        return Err(refuse(&"this is not a PostgreSQL URL"));
    }
    let (base, query) = url.split_once('?').unwrap_or((&url, ""));
    // The driver would take the rest of such a password for the host, which is shown.
    let (_, place) = url.split_once('@').unwrap_or_default();
    if place.split('?').next().is_some_and(|it| it.contains('@')) {
        return Err(refuse(
            &"every @ except the one before the host must be written as %40",
        ));
    }
    let (mut ours, mut theirs) = (BTreeMap::new(), Vec::new());
    // What looks like a key could be part of a password in which `?` or `&` is not escaped.
    let mut may_quote = !query.contains('@');
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, text) = pair.split_once('=').unwrap_or((pair, ""));
        match (key, text) {
            ("sslmode" | "sslrootcert" | "sslcert" | "sslkey" | "passfile", _) => {
                ours.insert(key, percent_decode_str(text).decode_utf8_lossy());
            }
            // We always need the primary, which each of these allows.
            ("target_session_attrs", "primary" | "read-write" | "any" | "prefer-standby")
            // These ask for what happens anyway.
            | ("gssencmode", "disable" | "prefer")
            | ("client_encoding", "UTF8" | "utf8" | "UTF-8" | "utf-8" | "auto")
            | ("sslcompression", "0")
            | ("sslsni", "1")
            | ("keepalives_count", "0") => {}
            ("target_session_attrs", _) => {
                return Err(value.error(
                    "diskward writes to its database, so target_session_attrs must be primary or read-write",
                ));
            }
            ("channel_binding", "require") => {
 return Err(value.error("diskward has no channel_binding; remove it, and use sslmode=verify-full"));
}
("keepalives_count", _) => theirs.push(format!("keepalives_retries={text}")),
            ("fallback_application_name", _) => theirs.insert(0, format!("application_name={text}")),
            _ if may_quote && format!("postgresql://?{pair}").parse::<Config>().is_err() => {
                return Err(value.error(format!(
                    "diskward does not know the parameter {key:?}, or cannot use its value; correct it, or remove it"
                )));
            }
            _ => theirs.push(pair.to_owned()),
        }
        may_quote &= key != "password";
    }
    // The driver's own message could quote part of a password.
    let parsed = format!("{base}?{}", theirs.join("&")).parse::<Config>();
    let mut connection =
        parsed.map_err(|_| refuse(&"the URL is malformed, or has an unknown parameter"))?;
    if connection.get_hosts().is_empty() {
        return Err(refuse(&"the URL names no host"));
    }

    let file = |key| ours.get(key).map(|path| value.resolve(path)).transpose();
    let is_system = ours.get("sslrootcert").is_some_and(|it| it == "system");
    let default = if is_system { "verify-full" } else { "prefer" };
    let mode = ours.get("sslmode").map_or(default, |mode| mode);
    connection.ssl_mode(match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(refuse(
                &"sslmode must be disable, prefer, require, verify-ca or verify-full",
            ));
        }
    });
    // As with libpq, TLS is never used on a Unix socket.
    let is_local = connection.get_hostaddrs().is_empty()
        && (connection.get_hosts().iter()).all(|it| matches!(it, Host::Unix(_)));
    let mode = if is_local { "disable" } else { mode };
    let authority = match (mode, file("sslrootcert")?.filter(|_| !is_system)) {
        ("disable", _) => None,
        (_, Some(file)) => Some(Authority::File(file)),
        ("verify-full", None) => Some(Authority::System),
        // Anybody can get a certificate from a public authority.
        (_, None) if is_system || mode == "verify-ca" => {
            return Err(refuse(
                &"the system's CA certificates can only be used with sslmode=verify-full",
            ));
        }
        (_, None) => None,
    };
    let identity = match (file("sslcert")?, file("sslkey")?) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (None, None) => None,
        _ => return Err(value.error("sslcert and sslkey go together; give both")),
    };
    let checks_name = mode == "verify-full";
    Ok(Database {
        connection,
        password_file: None,
        passfile: file("passfile")?,
        trust: Trust {
            authority,
            checks_name,
            identity,
        },
    })
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (connection, ports) = (&self.connection, self.connection.get_ports());
        f.write_str("postgresql://")?;
        if let Some(user) = connection.get_user() {
            write!(f, "{user}@")?;
        }
        for (nth, host) in connection.get_hosts().iter().enumerate() {
            f.write_str(if nth > 0 { "," } else { "" })?;
            match host {
                Host::Tcp(name) => f.write_str(name)?,
                Host::Unix(dir) => write!(f, "[{}]", dir.display())?,
            }
            if let Some(port) = ports.get(nth) {
                write!(f, ":{port}")?;
            }
        }
        write!(f, "/{}", connection.get_dbname().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;
    use crate::config::file::Document;

    fn parse(url: &str) -> Result<Database, Error> {
        let text = format!("postgres = {}", toml::Value::from(url));
        let document = Document::decode("/etc/d.toml".as_ref(), text.as_bytes())?;
        let toml = document.toml()?;
        Ok(toml.table(KEYS)?.get("postgres", database)?.unwrap())
    }

    #[test]
    fn the_usual_keys_of_libpq_are_taken_and_any_other_is_named() {
        let keys = "passfile=pass&target_session_attrs=primary&keepalives=1&keepalives_idle=7\
            &keepalives_count=3&application_name=a&fallback_application_name=b&gssencmode=disable";
        let database = parse(&format!("postgresql://me@db/name?{keys}")).unwrap();
        assert_eq!(database.passfile, Some("/etc/pass".into()));
        let connection = database.connection;
        assert_eq!(connection.get_keepalives_retries(), Some(3));
        assert_eq!(connection.get_keepalives_idle(), Duration::from_secs(7));
        assert_eq!(connection.get_application_name(), Some("a"));

        for key in [
            "sslcrl=x",
            "gssencmode=require",
            "keepalives_idle=soon",
            "target_session_attrs=standby",
        ] {
            let refused = parse(&format!("postgresql://me@db/name?{key}")).unwrap_err();
            let name = key.split('=').next().unwrap();
            assert!(refused.to_string().contains(name), "{refused}");
        }
    }

    proptest! {
        #[test]
        fn a_url_gives_its_parts(
            place in "[a-z]{1,8}\\.example:[1-9][0-9]{0,3}/[a-z]{1,8}",
            password in "\\PC{1,12}",
            authority in "/[a-z&=?@% ]{1,8}",
        ) {
            let escape = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
            let query = format!("sslrootcert={}&sslmode=verify-ca", escape(&authority));
            let url = format!("postgres://me:{}@{place}?{query}", escape(&password));
            let database = parse(&url).unwrap();
            prop_assert_eq!(database.to_string(), format!("postgresql://me@{place}"));
            prop_assert_eq!(database.connection.get_password(), Some(password.as_bytes()));
            prop_assert_eq!(database.trust.authority, Some(Authority::File(authority.into())));
        }

        #[test]
        fn no_part_of_a_password_is_shown_even_if_it_is_not_escaped(
            password in "(SECRET|@|\\?|[:/&=%#, \\[]){1,6}",
            query in "(\\?(sslmode=require|sslmode=no|unknown=1|password=SECRET(&SECRET)?))?",
        ) {
            let shown = match parse(&format!("postgresql://me:{password}@db/name{query}")) {
                Ok(database) => format!("{database} {database:?}"),
                Err(error) => error.to_string(),
            };
            prop_assert!(!shown.contains("SECRET"), "{}", shown);
        }
    }
}
