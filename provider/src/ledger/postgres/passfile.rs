//! libpq's password file, whose lines are `HOST:PORT:DATABASE:USER:PASSWORD`.

use tokio_postgres::{Config, config::Host};

/// The password on the first line that matches, for a configuration with one host.
pub fn find(text: &str, config: &Config) -> Option<String> {
    let hosts = match config.get_hosts().first()? {
        Host::Tcp(name) => vec![name.clone()],
        Host::Unix(dir) => vec![dir.display().to_string(), "localhost".into()],
    };
    let (port, user) = (config.get_ports().first()?.to_string(), config.get_user());
    let database = config.get_dbname().or(user);
    let lines = text.lines().filter(|it| !it.starts_with('#'));
    lines.map(fields).find_map(|fields| {
        let [its_host, its_port, its_database, its_user, password, ..] = &fields[..] else {
            return None;
        };
        let fits = |field: &str, wanted: Option<&str>| field == "*" || Some(field) == wanted;
        let is_match = hosts.iter().any(|it| fits(its_host, Some(it)))
            && fits(its_port, Some(&port))
            && fits(its_database, database)
            && fits(its_user, user);
        is_match.then(|| password.clone())
    })
}

/// A backslash escapes the next character.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut chars) = (Vec::new(), String::new(), line.chars());
    while let Some(next) = chars.next() {
        match next {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(chars.next().unwrap_or(next)),
            _ => field.push(next),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let file = "# a:*:*:*:comment\na:1:db:other:no\na:1:*:me:p\\:a\\\\ss\n\
            localhost:*:db:me:socket\n*:2:*:*:any";
        let password = |place: &str| {
            let url = format!("postgresql://me@{place}/db");
            find(file, &url.parse().unwrap())
        };
        assert_eq!(password("a:1").unwrap(), "p:a\\ss");
        assert_eq!(password("%2Frun:1").unwrap(), "socket");
        assert_eq!(password("a:2").unwrap(), "any");
        assert_eq!(password("b:1"), None);
    }
}
