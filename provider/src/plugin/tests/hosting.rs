use super::*;
use crate::config::Command;

fn supervising(script: &str) -> Host {
    let mut host = Host::new();
    let args = vec!["-c".into(), script.into()];
    host.config.command = Some(Command::of_file("sh", args, host.dir.path()));
    host
}

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn a_plugin_that_we_run_counts_as_starting_before_it_has_a_process() {
    for (host, expected) in [(supervising("exec sleep 600"), true), (Host::new(), false)] {
        let plugin = host.start();
        let down = plugin.health().borrow().facts.clone().unwrap_err();
        assert_eq!(down.is_starting, expected);
        plugin.stop().await;
    }
}

#[tokio::test]
async fn a_missing_socket_is_waited_for() {
    let host = Host::new();
    let plugin = host.start();
    plugin.wait_for_start().await;
    let why_down = async || plugin.probe().await.unwrap_err().why.to_string();
    assert!(why_down().await.contains("csi.sock"));
    assert!(matches!(
        failure_of_create(&plugin).await,
        Failure::NotSent(_)
    ));
    assert!(matches!(
        plugin.list(AssetKind::Disk).await.coverage,
        Coverage::Incomplete(_)
    ));

    let stub = host.stub("good");
    stub.reply::<csi::ProbeRequest>(csi::ProbeResponse { ready: Some(false) });
    until_down(&plugin, "not ready").await;
    stub.reply::<csi::ProbeRequest>(csi::ProbeResponse { ready: None });
    assert_eq!(plugin.probe().await, Ok(()));
    stub.answer::<csi::ProbeRequest>(Answer::Status(Status::failed_precondition("ill")));
    assert!(why_down().await.contains("ill"));
}

#[tokio::test]
async fn another_driver_on_the_same_socket_gets_no_call() {
    let host = Host::new();
    let first = host.stub("good");
    let plugin = host.connect().await;
    drop(first);
    let impostor = host.stub("other");
    impostor.reply::<csi::DeleteVolumeRequest>(Default::default());
    until_down(&plugin, "vetoed").await;
    let (kind, id) = (AssetKind::Disk, id());
    let outcome = plugin
        .call(
            &Call::Delete {
                members: Vec::new(),
                kind,
                id,
            },
            &OWN_SECRETS,
        )
        .await;
    assert!(matches!(outcome, Err(Failure::NotSent(_))));
    assert!(impostor.received::<csi::DeleteVolumeRequest>().is_empty());

    drop(impostor);
    let upgraded = host.stub("good");
    upgraded.advertise(&[1, 1, 999]);
    let expected = Capabilities::from([
        Capability::ControllerService,
        Capability::CreateDeleteVolume,
    ]);
    until(&plugin, |health| health.facts.is_ok()).await;
    assert_eq!(plugin.facts().unwrap().capabilities, expected);
}

#[tokio::test]
async fn both_endpoints_must_be_the_configured_driver() {
    let mut host = Host::new();
    let _controller = host.stub("good");
    host.config.driver = Some("better".into());
    until_down(&host.start(), "driver good, not better").await;

    let _node = Stub::serve(&host.path("node.sock"), "other");
    host.config.node_endpoint = Some(host.path("node.sock"));
    until_down(&host.start(), "node_endpoint is other").await;
}

#[tokio::test]
async fn a_crashing_plugin_is_restarted_and_its_last_line_is_redacted() {
    let mut host =
        supervising(r#"echo "$CSI_ENDPOINT" >> runs; printf 'bad \033 hunter2\n' >&2; exit 3"#);
    std::fs::write(host.path("s.env"), "K=hunter2").unwrap();
    host.config.offer.secrets_file = Some(host.path("s.env"));
    drop(std::os::unix::net::UnixListener::bind(&host.config.endpoint).unwrap());
    let plugin = host.start();
    until_down(
        &plugin,
        r"exit status: 3, after it wrote: bad \u{1b} <hidden>",
    )
    .await;
    until(&plugin, |_| plugin.restarts() >= 2).await;
    plugin.stop().await;
    let runs = std::fs::read_to_string(host.path("runs")).unwrap();
    assert!(runs.starts_with(&format!("unix://{}\n", host.config.endpoint.display()).repeat(2)));
    assert!(
        !host.config.endpoint.exists(),
        "the stale socket was cleared"
    );
}

#[tokio::test]
async fn stopping_ends_the_whole_group_even_if_it_ignores_sigterm() {
    let host =
        supervising(r#"trap '' TERM; sleep 600 & echo $$ $! > pids; ln real.sock csi.sock; wait"#);
    let _stub = Stub::serve(&host.path("real.sock"), "good");
    let plugin = host.connect().await;
    let pids = std::fs::read_to_string(host.path("pids")).unwrap();
    assert!(pids.split_whitespace().all(is_running));
    plugin.stop().await;
    assert!(!pids.split_whitespace().any(is_running));
    assert!(matches!(
        failure_of_create(&plugin).await,
        Failure::NotSent(_)
    ));
}

#[tokio::test]
async fn a_live_socket_that_is_not_ours_is_left_alone() {
    let host = supervising("touch ran");
    let _stub = host.stub("good");
    let plugin = host.start();
    until_down(&plugin, "diskward did not start").await;
    plugin.stop().await;
    assert!(host.config.endpoint.exists() && !host.path("ran").exists());
}
