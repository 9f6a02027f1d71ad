//! The TCP listener, with certificates made by the manual's own commands.

use std::{fs, io::Read, net::TcpStream, path::Path};

use diskward::proto::GetStatusRequest;
use tonic::{
    client::Grpc,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::*;

const MANUAL: &str = include_str!("../../../../docs/remote.md");
const SCHEMA: &str = include_str!("../../../../provider/proto/diskward.proto");

struct Remote {
    plugin: Plugin,
    sidecar: Sidecar,
    port: u16,
}

/// Runs the manual's commands in a folder of the world, and issues three more certificates.
fn make_certificates(world: &World, folder: &str) {
    let mut blocks = MANUAL.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    let commands = blocks.find(|block| block.contains("openssl")).unwrap();
    let script = format!(
        "mkdir -p {folder}; cd {folder}\n{commands}
        issue zoo clientAuth URI:diskward://framework/zoo
        issue monitor clientAuth URI:diskward://read-only
        issue nameless clientAuth DNS:web"
    );
    let made = world
        .spawn(world.command("sh").args(["-ec", &script]))
        .wait();
    assert_eq!(made.code(), Some(0), "{made}");
}

impl Remote {
    fn start() -> Option<Self> {
        Need::new("openssl", "openssl").meet()?;
        let (plugin, mut sidecar) = prepared();
        make_certificates(sidecar.world(), "tls");
        let port = free_port();
        sidecar.configure(format!(
            "[remote]
            listen = '127.0.0.1:{port}'
            cert_file = '../tls/sidecar.pem'
            key_file = '../tls/sidecar.key'
            client_ca_file = '../tls/ca.pem'"
        ));
        sidecar.start();
        Some(Self {
            plugin,
            sidecar,
            port,
        })
    }

    fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// `who` is a certificate's path from the `tls` folder, less its ending.
    fn options(&self, who: &str) -> String {
        let url = self.url();
        format!(
            "--server {url} --tls-ca tls/ca.pem --tls-cert tls/{who}.pem --tls-key tls/{who}.key"
        )
    }

    #[track_caller]
    fn run(&self, who: &str, line: impl AsRef<str>) -> Output {
        (self.sidecar).run(format!("{} {}", line.as_ref(), self.options(who)))
    }

    fn channel(&self, who: Option<&str>) -> Channel {
        let read = |name: String| {
            fs::read(self.sidecar.world().path(Path::new("tls").join(name))).unwrap()
        };
        let mut tls =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read("ca.pem".into())));
        if let Some(who) = who {
            let [pem, key] = ["pem", "key"].map(|ending| read(format!("{who}.{ending}")));
            tls = tls.identity(Identity::from_pem(pem, key));
        }
        let endpoint = Endpoint::from_shared(self.url()).unwrap().tls_config(tls);
        block_on(async { endpoint.unwrap().connect_lazy() })
    }

    /// The calls that get past authorisation with an empty message, or need only a leader.
    fn calls_open_to(&self, who: &str) -> Vec<&'static str> {
        let mut grpc = Grpc::new(self.channel(Some(who)));
        let calls =
            (SCHEMA.lines()).filter_map(|line| line.strip_prefix("  rpc ")?.split('(').next());
        let is_open = |call: &&str| {
            let path = format!("/diskward.v1.Diskward/{call}").parse().unwrap();
            let answer = block_on(async {
                grpc.ready().await.unwrap();
                let codec = ProstCodec::<(), ()>::default();
                grpc.server_streaming(tonic::Request::new(()), path, codec)
                    .await
            });
            answer.err().is_none_or(|status| {
                word(&status) != "forbidden" || status.message().contains("as the leader")
            })
        };
        calls.filter(is_open).collect()
    }
}

/// A new call lands here too, so it cannot be opened to frameworks by accident.
#[test]
fn every_call_takes_an_operator_unless_it_is_listed_here() {
    let Some(remote) = Remote::start() else {
        return;
    };
    let for_frameworks = [
        "Submit",
        "SubmitStream",
        "GetOperation",
        "FollowOperation",
        "ListOperations",
        "CancelOperation",
        "RetryOperation",
        "GetDisk",
        "ListDisks",
        "GetSnapshot",
        "ListSnapshots",
        "ListPools",
        "ListTrash",
        "GetStatus",
        "Subscribe",
        "Acknowledge",
        "ReconcileOperations",
    ];
    assert_eq!(remote.calls_open_to("web"), for_frameworks);
    assert_eq!(remote.calls_open_to("nameless"), [""; 0]);
    let looks = |call: &&str| {
        ["Get", "List", "Follow", "Read"]
            .iter()
            .any(|it| call.starts_with(it))
    };
    let mut for_readers = remote.calls_open_to("operator");
    for_readers.retain(|call| looks(call) && *call != "GetPluginLog");
    assert_eq!(remote.calls_open_to("monitor"), for_readers);
    let all = SCHEMA.matches("\n  rpc ").count();
    assert_eq!(remote.calls_open_to("operator").len(), all);
    assert_contains(
        remote.run("nameless", "disk list").refused("forbidden"),
        &["names no role", "diskward://operator"],
    );
    wait_logged(&remote.sidecar, &["refused", "Backup", "forbidden"]);
}

#[test]
fn a_frameworks_certificate_sees_and_touches_only_its_own() {
    let Some(remote) = Remote::start() else {
        return;
    };
    let (own, zoo) = (web(1), "--framework zoo --epoch 1");
    let create = |name| format!("disk create {name} --size 1GiB --id {name}");
    remote.run("web", format!("{} {own}", create("mine"))).ok();
    remote
        .run("zoo", format!("{} {zoo}", create("theirs")))
        .ok();
    remote
        .run("zoo", format!("snapshot create shot --disk theirs {zoo}"))
        .ok();
    remote.run("operator", create("nobodys")).ok();
    let volumes = remote.plugin.volumes();

    assert_eq!(remote.run("web", "disk list").ok().column("name"), ["mine"]);
    assert_eq!(remote.run("web", "op list").ok().column("id"), ["mine"]);
    assert!(remote.run("web", "snapshot list").ok().items().is_empty());
    remote.run("web", "disk show mine").ok();
    remote.run("web", "op show mine").ok();
    remote.run("web", "op show nobodys").refused("not_found");
    let status = remote.run("web", "status").ok();
    assert_eq!(
        (status.text("ledger"), status["plugins"][0].text("endpoint")),
        Default::default()
    );

    let mut refused = vec![
        // As an operator, or as another framework.
        create("more"),
        "disk destroy nobodys".into(),
        "disk list --framework zoo".into(),
        "op list --framework zoo".into(),
        "op show theirs --framework zoo".into(),
        "op wait theirs --framework zoo".into(),
        format!("disk destroy theirs {zoo}"),
        format!("op cancel theirs {zoo}"),
        format!("ack 00000000-0000-0000-0000-000000000000 {zoo}"),
        "watch --framework zoo --epoch 99".into(),
        // Repairs and overrides, even of its own.
        format!("disk forget mine --yes {own}"),
        format!("disk unprotect mine {own}"),
        format!("disk unpublish mine --holder h --force --yes {own}"),
        format!("disk adopt more --volume-id v {own}"),
        format!("plugin pause fake {own}"),
        format!("framework retire zoo --yes {own}"),
        format!("snapshot destroy shot {own}"),
        format!("disk create more --from-snapshot shot {own}"),
    ];
    for disk in ["theirs", "nobodys"] {
        refused.extend([
            format!("disk show {disk}"),
            format!("disk destroy {disk} {own}"),
            format!("disk publish {disk} --holder h {own}"),
            format!("disk expand {disk} --size 2GiB {own}"),
            format!("disk create more --from-disk {disk} {own}"),
            format!("snapshot create more --disk {disk} {own}"),
        ]);
    }
    for line in refused {
        remote.run("web", line).refused("forbidden");
    }
    assert_eq!(remote.plugin.volumes(), volumes);

    let watch = (remote.sidecar).spawn(format!("watch --ack {own} {}", remote.options("web")));
    eventually("its updates", || unacknowledged(&remote.sidecar) == 0);
    assert!(!watch.stdout().contains("theirs"));
    remote.run("web", format!("disk destroy mine {own}")).ok();
    remote.run("operator", "disk forget nobodys --yes").ok();
    remote
        .run("operator", format!("snapshot destroy shot {zoo}"))
        .ok();
    assert_eq!(remote.plugin.volumes().len(), 2);
}

#[test]
fn nobody_gets_in_without_a_certificate_from_the_authority() {
    let Some(remote) = Remote::start() else {
        return;
    };
    make_certificates(remote.sidecar.world(), "other");
    let plain = Endpoint::from_shared(remote.url().replace("https", "http")).unwrap();
    let strangers = [
        (block_on(async { plain.connect_lazy() }), "corrupt message"),
        (remote.channel(None), "no certificates"),
        (
            remote.channel(Some("../other/operator")),
            "invalid peer certificate",
        ),
        (remote.channel(Some("sidecar")), "extended key usage"),
    ];
    for (channel, why) in strangers {
        let mut stub = DiskwardClient::new(channel);
        // One line a second is logged.
        eventually(why, || {
            block_on(stub.get_status(GetStatusRequest {})).unwrap_err();
            is_logged(&remote.sidecar, &["refused a connection", "127.0.0.1", why])
        });
    }
}

#[test]
fn stalled_handshakes_are_bounded_and_keep_nobody_out() {
    let Some(remote) = Remote::start() else {
        return;
    };
    let connect = |_| TcpStream::connect(("127.0.0.1", remote.port)).unwrap();
    let idle: Vec<_> = (0..140).map(connect).collect();
    remote.run("operator", "disk create a --size 1GiB").ok();
    for mut stream in idle {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    wait_logged(&remote.sidecar, &["too_many_handshakes"]);
    wait_logged(&remote.sidecar, &["handshake_timeout"]);
}

#[test]
fn sighup_takes_new_certificates_and_unusable_ones_are_named() {
    let Some(mut remote) = Remote::start() else {
        return;
    };
    let world = remote.sidecar.world().clone();
    make_certificates(&world, "tls");
    remote.run("operator", "disk list").error(4, "unreachable");
    remote.sidecar.signal(Signal::HUP);
    wait_logged(&remote.sidecar, &["reloaded the certificates"]);
    remote.run("operator", "disk list").ok();

    fs::copy(world.path("tls/web.key"), world.path("tls/sidecar.key")).unwrap();
    remote.sidecar.signal(Signal::HUP);
    wait_logged(
        &remote.sidecar,
        &["keeping the old certificates", "sidecar.key"],
    );
    let refusal = remote.run("operator", "config reload");
    assert_contains(refusal.error(2, "invalid_argument"), &["sidecar.key"]);
    remote.run("operator", "disk list").ok();

    remote.sidecar.stop();
    let assert_refused = |sidecar: &Sidecar, why| {
        let start = world.spawn(&mut sidecar.serve_command()).wait();
        assert_eq!(start.code(), Some(2), "{start}");
        assert_contains(start.stderr, &[why]);
    };
    assert_refused(&remote.sidecar, "remote.key_file");
    assert_refused(
        remote.sidecar.unset("remote.client_ca_file"),
        "client_ca_file is missing",
    );
}

#[test]
fn a_remote_caller_is_named_by_its_subject_and_gets_only_the_configured_directories() {
    let (Some(mut remote), true) = (Remote::start(), need_root()) else {
        return;
    };
    let created = remote.run("operator", "disk create data --size 1GiB").ok();
    assert_eq!(created["requested_by"], "CN=operator");
    let publish = "disk publish data --holder h --at srv/data";
    assert_contains(
        remote.run("operator", publish).refused("forbidden"),
        &["publish_dirs (none)"],
    );

    let srv = remote.sidecar.world().path("srv");
    remote
        .sidecar
        .configure(format!("publish_dirs = {srv:?}"))
        .run("reload")
        .ok();
    remote.run("operator", publish).ok();
    assert!(remote.sidecar.world().mounts().contains(&srv.join("data")));
}
