//! Trying the hosts of a URL, so that one that hangs holds up no other.
//!
//! The driver tries them in turn, and limits only the time for TCP to connect.

use std::{net::IpAddr, time::Duration};

use tokio::{task::JoinSet, time::timeout};
use tokio_postgres::{
    Config,
    config::{Host, LoadBalanceHosts, SslMode},
};
use uuid::Uuid;

const DEFAULT_PORT: u16 = 5432;

/// A configuration for each host, in the order in which to try them.
pub fn split(config: &Config) -> Vec<Config> {
    let (hosts, addresses, ports) = (
        config.get_hosts(),
        config.get_hostaddrs(),
        config.get_ports(),
    );
    if ![0, hosts.len()].contains(&addresses.len()) || ![0, 1, hosts.len()].contains(&ports.len()) {
        // The driver says what is wrong with it.
        return vec![config.clone()];
    }
    let one = |(nth, host)| {
        let port = ports.get(nth).or(ports.first()).copied();
        at(config, host, port, addresses.get(nth).copied())
    };
    let mut each: Vec<_> = hosts.iter().enumerate().map(one).collect();
    if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
        each.sort_by_cached_key(|_| Uuid::new_v4());
    }
    each
}

/// A configuration for each address of one host. The driver reports a name that has none.
pub async fn resolve(config: Config) -> Vec<Config> {
    let ([Host::Tcp(name)], []) = (config.get_hosts(), config.get_hostaddrs()) else {
        return vec![config];
    };
    let found = tokio::net::lookup_host((name.as_str(), 0)).await;
    let each: Vec<_> = (found.into_iter().flatten())
        .map(|address| {
            let mut config = config.clone();
            config.hostaddr(address.ip());
            config
        })
        .collect();
    if each.is_empty() { vec![config] } else { each }
}

/// The driver's configuration can gain hosts but not lose them, so the rest is copied.
fn at(all: &Config, host: &Host, port: Option<u16>, address: Option<IpAddr>) -> Config {
    let mut one = Config::new();
    match host {
        Host::Tcp(name) => one.host(name),
        Host::Unix(dir) => one.host_path(dir),
    };
    // PostgreSQL offers no TLS on a Unix socket.
    match (host, address) {
        (Host::Unix(_), None) => one.ssl_mode(SslMode::Disable),
        _ => (one.ssl_mode(all.get_ssl_mode())).ssl_negotiation(all.get_ssl_negotiation()),
    };
    one.port(port.unwrap_or(DEFAULT_PORT))
        .keepalives(all.get_keepalives())
        .keepalives_idle(all.get_keepalives_idle())
        .target_session_attrs(all.get_target_session_attrs())
        .channel_binding(all.get_channel_binding());
    macro_rules! copy {
        ($($set:ident($value:expr)),* $(,)?) => {$(
            if let Some(value) = $value {
                one.$set(value);
            }
        )*};
    }
    copy!(
        hostaddr(address),
        user(all.get_user()),
        password(all.get_password()),
        dbname(all.get_dbname()),
        options(all.get_options()),
        application_name(all.get_application_name()),
        connect_timeout(all.get_connect_timeout().copied()),
        tcp_user_timeout(all.get_tcp_user_timeout().copied()),
        keepalives_interval(all.get_keepalives_interval()),
        keepalives_retries(all.get_keepalives_retries()),
    );
    one
}

/// The first attempt to succeed, or all their errors. Each starts when an earlier one
/// fails, or `head_start` after the one before it, which goes on.
pub async fn race<T: Send + 'static, E: Send + 'static>(
    attempts: impl IntoIterator<Item = impl Future<Output = Result<T, Vec<E>>> + Send + 'static>,
    head_start: Duration,
) -> Result<T, Vec<E>> {
    let (mut waiting, mut running, mut errors) = (attempts.into_iter(), JoinSet::new(), Vec::new());
    loop {
        if let Some(attempt) = waiting.next() {
            running.spawn(attempt);
        }
        match timeout(head_start, running.join_next()).await {
            Ok(Some(Ok(Ok(won)))) => return Ok(won),
            Ok(Some(Ok(Err(more)))) => errors.extend(more),
            Ok(None) => return Err(errors),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_keeps_every_other_setting() {
        let config = |hosts: &str| {
            let settings = "options=-cx%3Dy&application_name=app&sslmode=require&sslnegotiation=direct\
                &connect_timeout=1&tcp_user_timeout=2&keepalives=0&keepalives_idle=3\
                &keepalives_interval=4&keepalives_retries=5&target_session_attrs=read-write\
                &channel_binding=disable";
            let url = format!("postgresql://me:secret@{hosts}/db?{settings}");
            url.parse::<Config>().unwrap()
        };
        let each = split(&config("a:1,b,%2Frun:3"));
        assert_eq!(each[..2], ["a:1", "b"].map(config));
        assert_eq!(each[2].get_ssl_mode(), SslMode::Disable);
    }
}
