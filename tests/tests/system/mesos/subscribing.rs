//! Getting, keeping and replacing a subscription.

use super::*;

#[test]
fn every_refusal_is_explained_and_retried() {
    let mut site = Site::prepared();
    site.agent.behave(|it| it.refusal = Some(404));
    site.sidecar.start();
    for (status, cause) in [
        (404, "still starting"),
        (503, "its master"),
        (401, "credentials_file"),
    ] {
        site.agent.behave(|it| it.refusal = Some(status));
        let shown = site.wait_detail(|it| it.contains(cause) && it.contains("next attempt"));
        assert_eq!(
            (&shown["name"], &shown["up"]),
            (&json!("mesos/fake"), &json!(false))
        );
        assert_contains(site.sidecar.log(), &[cause]);
    }
    site.agent.behave(|it| it.refusal = None);
    assert_eq!(
        site.wait_detail(|it| it.starts_with("subscribed"))["up"],
        true
    );
}

#[test]
fn credentials_are_read_for_each_attempt_and_never_shown() {
    let mut site = Site::prepared();
    site.agent
        .behave(|it| it.authorization = Some("Basic ZHc6aHVzaA==".into()));
    let file = site.sidecar.world().write("credential", "dw mistaken\r\n");
    (site
        .sidecar
        .configure(format!("mesos.credentials_file = {file:?}")))
    .start();
    site.wait_detail(|it| it.contains("401"));
    (site.sidecar.world()).write("credential", r#"{"principal": "dw", "secret": "hush"}"#);
    site.pool(POOL_MIB);
    let log = site.sidecar.log();
    assert!(!log.contains("hush") && !log.contains("mistaken"), "{log}");
}

#[test]
fn nothing_subscribes_while_an_older_stream_is_open() {
    let mut site = Site::started();
    site.agent.behave(|it| it.inattentive = true);
    site.sidecar.restart();
    site.wait_detail(|it| it.contains("still lists"));
    assert_eq!(site.agent.calls("SUBSCRIBE").len(), 1);
    site.agent.behave(|it| it.inattentive = false);
    site.assert_settled();
    assert_eq!(site.agent.providers().len(), 1);
}

#[test]
fn a_dead_provider_id_is_replaced_whether_or_not_the_teardown_arrives() {
    let site = Site::started();
    site.create_disk("MOUNT");
    for told in [true, false] {
        site.assert_settled();
        let old = site.agent.providers().remove(0);
        if told {
            site.agent.send(&old, "TEARDOWN", json!({}));
        }
        site.agent.remove(&old);
        site.agent
            .wait_offer(|it| it["provider_id"]["value"] != old);
        assert_eq!(site.sidecar.log().contains("without an event"), !told);
    }
    site.assert_settled();
}

#[test]
fn each_plugin_is_a_provider_that_comes_and_goes_with_a_reload() {
    let mut site = Site::started();
    let mut other = site.sidecar.world().plugin("other");
    other.start();
    (site
        .sidecar
        .attach(&other)
        .configure("profiles.fast.plugin = 'fake'"))
    .signal(Signal::HUP);
    let mut pool = site.agent.wait_offer(|it| source(it)["vendor"] == "other");
    assert_eq!(source(&pool)["profile"], "default");
    pool["scalar"]["value"] = json!(0.5);
    (site.agent).run(
        "CREATE_DISK",
        json!({ "source": pool, "target_type": "MOUNT" }),
    );
    assert_eq!(other.state().volumes[0].capacity_bytes, 512 << 10);

    site.sidecar.unset("plugins.other").signal(Signal::HUP);
    site.assert_settled();
    assert_eq!(site.agent.calls("SUBSCRIBE").len(), 2);
}
