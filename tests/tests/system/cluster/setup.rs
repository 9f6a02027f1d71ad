//! Reaching the database, and moving into it.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    thread,
};

use super::*;

fn import(sidecar: &Sidecar) -> Output {
    sidecar.run(format!(
        "cluster import --config {}",
        sidecar.config_file().display()
    ))
}

#[track_caller]
fn assert_refuses_to_start(sidecar: &mut Sidecar, why: &str) {
    let earlier = sidecar.log().len();
    sidecar.launch();
    assert_eq!(sidecar.wait().code(), Some(1));
    assert_contains(&sidecar.log()[earlier..], &[why]);
}

#[test]
fn an_imported_ledger_goes_on_in_the_cluster_and_the_old_copy_refuses_to_serve() {
    let (plugin, mut sidecar) = started();
    let Some(database) = Database::new(sidecar.world()) else {
        return;
    };
    let table = database.table("node-a", NEVER, database.port());
    let volume = sidecar.create("data --framework scheduler --epoch 3");
    let path = sidecar
        .run("disk publish data --holder app")
        .ok()
        .text("path");
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("gate")),
    );
    sidecar.begin("disk create pending --size 1GiB --id pending");
    plugin.wait_held("gate");
    sidecar.configure(&table);
    assert_contains(import(&sidecar).refused("failed"), &["another diskward"]);
    sidecar.kill();
    plugin.release("gate");

    assert_refuses_to_start(&mut sidecar, "cluster import");
    assert!(import(&sidecar).ok().number("records") > 0);
    assert!(import(&sidecar).ok().field("records").is_null());
    assert_eq!(
        database.sql(
            "SELECT string_agg(tablename, ' ' ORDER BY tablename) \
             FROM pg_tables WHERE schemaname = 'public'"
        ),
        "aliases assets claims drivers events findings formats frameworks intents leases members mesos operations pauses publications schedules sequences turns updates",
        "the import must copy a new table"
    );
    assert_refuses_to_start(sidecar.unset("cluster"), "moved into a cluster");

    sidecar.configure(&table).start();
    wait_finished(&sidecar, "pending");
    let disk = sidecar.run("disk show data").ok();
    assert_eq!(
        [disk.text("volume_id"), disk.text("member")],
        [&volume, "node-a"]
    );
    assert_eq!(
        [
            disk["holds"][0].text("path"),
            disk["holds"][0].text("member")
        ],
        [&path, "node-a"]
    );
    assert_eq!(
        sidecar.run("framework list").ok()[0].number("unacknowledged"),
        2
    );
    sidecar.run("reconcile").ok();
    sidecar.run("disk unpublish data --holder app").ok();
    sidecar.run("disk destroy data --yes").ok();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn an_import_whose_names_clash_moves_nothing() {
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    cluster.start();
    cluster.members[0].create("data");
    let (_plugin, mut sidecar) = started();
    sidecar.create("another");
    sidecar.create("data");
    sidecar.stop();
    sidecar.configure(
        cluster
            .database
            .table("node-a", NEVER, cluster.database.port()),
    );
    assert_contains(import(&sidecar).refused("failed"), &["disk/data"]);
    cluster.assert_settled(0, 1);
    sidecar.unset("cluster").start();
    assert_eq!(
        sidecar.run("disk list").ok().column("name"),
        ["another", "data"]
    );
}

#[test]
fn a_member_waits_for_an_absent_database_but_not_for_a_wrong_password() {
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    let Cluster {
        members, database, ..
    } = &mut cluster;
    let password = fs::read_to_string(database.password_file()).unwrap();
    members[0]
        .unset("cluster.password_file")
        .env("PGPASSWORD", "mistaken");
    assert_refuses_to_start(&mut members[0], "password authentication failed");

    database.crash();
    members[0].env("PGPASSWORD", password.trim()).launch();
    members[0].wait_for("status", |status| {
        status["not_ready"]
            .to_string()
            .contains("waits for its database")
    });
    database.start();
    members[0].wait_healthy();
    assert!(!members[0].log().contains(password.trim()));
}

#[test]
fn a_url_may_have_the_keys_of_libpq_and_needs_no_tls_on_a_socket() {
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    let (member, database) = (&mut cluster.members[0], &cluster.database);
    let password = fs::read_to_string(database.password_file()).unwrap();
    let passwords = format!("db:*:*:*:mistaken\r\nlocalhost:*:*:diskward:{password}");
    member.world().write("pgpass", passwords);
    let (dir, port) = (database.dir().display().to_string(), database.port());
    member.unset("cluster.password_file").configure(format!(
        "cluster.postgres = 'postgresql://diskward@{}:{port},127.0.0.1:{}/postgres?sslmode=require\
         &passfile=../pgpass&target_session_attrs=primary&keepalives_count=3'",
        dir.replace('/', "%2F"),
        free_port()
    ));
    member.start();
}

#[test]
fn an_old_copy_of_a_ledger_is_not_imported_before_it_has_been_paused() {
    let (_plugin, mut sidecar) = started();
    let Some(database) = Database::new(sidecar.world()) else {
        return;
    };
    sidecar.create("data");
    sidecar.kill();
    fs::remove_file(sidecar.ledger().with_extension("db-wal")).unwrap();
    sidecar.configure(database.table("node-a", NEVER, database.port()));
    assert_contains(import(&sidecar).refused("failed"), &["lost its log"]);
}

/// A server that takes connections, answers the first request with `answer`, and says no more.
fn hanging(answer: &'static [u8]) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut held = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let _ = stream
                .read(&mut [0; 8])
                .and_then(|_| stream.write_all(answer));
            held.push(stream);
        }
    });
    port
}

#[test]
fn hosts_that_hang_do_not_keep_a_member_from_the_one_that_answers() {
    let Some(mut cluster) = Cluster::prepared(1, LEASE) else {
        return;
    };
    // Silent from the first, in the TLS handshake, and in start-up; then two ways to the server.
    let second_way = Cable::to(cluster.database.port());
    let hung = [&b""[..], b"S", b"N"].map(hanging);
    let hosts = (hung.into_iter())
        .chain([cluster.cables[0].port(), second_way.port()])
        .map(|port| format!("127.0.0.1:{port}"));
    let hosts = hosts.collect::<Vec<_>>().join(",");
    second_way.cut();
    cluster.members[0].configure(format!(
        "cluster.postgres = 'postgresql://diskward@{hosts}/postgres'"
    ));
    cluster.start();
    cluster.members[0].wait_for("disk create before --size 1GiB --id before", |_| true);

    cluster.cables[0].cut();
    second_way.mend();
    cluster.members[0].wait_for("disk create after --size 1GiB --id after", |_| true);
    cluster.assert_settled(0, 2);
}

#[test]
fn tls_is_checked_as_far_as_sslmode_asks() {
    let Some(openssl) = Need::new("openssl", "openssl").meet() else {
        return;
    };
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    let Cluster {
        members, database, ..
    } = &mut cluster;
    let (member, port) = (&mut members[0], database.port());
    let url = |query: &str| {
        format!("cluster.postgres = 'postgresql://diskward@127.0.0.1:{port}/postgres?{query}'")
    };
    assert_refuses_to_start(
        member.configure(url("sslmode=require")),
        "does not support TLS",
    );

    let world = member.world().clone();
    let issue = |name: &str, more: &str| {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        );
        let made = world
            .spawn(world.command(&openssl).args(line.split_whitespace()))
            .wait();
        assert!(made.status.success(), "{made}");
        world.path(format!("{name}.pem")).display().to_string()
    };
    let (ca, stranger) = (issue("ca", ""), issue("stranger", ""));
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let (ours, key) = (issue("diskward", signed), world.path("server.key"));
    let identity = format!(
        "sslcert={ours}&sslkey={}",
        world.path("diskward.key").display()
    );
    let mut serve_as = |host: &str, method: &str| {
        let certificate = issue("server", &format!("{signed} -addext subjectAltName={host}"));
        database.give(&key);
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        let settings = format!(
            "ssl=on\nssl_cert_file='{certificate}'\nssl_key_file='{}'\nssl_ca_file='{ca}'",
            key.display()
        );
        fs::write(database.dir().join("postgresql.auto.conf"), settings).unwrap();
        fs::write(
            database.dir().join("pg_hba.conf"),
            format!("hostssl all all 127.0.0.1/32 {method}\n"),
        )
        .unwrap();
        database.crash();
        database.start();
    };
    let assert_works = |member: &mut Sidecar, query: &str| {
        member.configure(url(query)).start();
        member.stop();
    };

    serve_as("DNS:elsewhere.example", "scram-sha-256");
    assert_refuses_to_start(member.configure(url("sslmode=disable")), "no encryption");
    assert_refuses_to_start(
        member.configure(url(&format!("sslmode=verify-ca&sslrootcert={stranger}"))),
        "UnknownIssuer",
    );
    let full = format!("sslmode=verify-full&sslrootcert={ca}");
    assert_refuses_to_start(member.configure(url(&full)), "not valid for name");
    assert_works(member, "");
    assert_works(member, &format!("sslmode=verify-ca&sslrootcert={ca}"));

    serve_as("IP:127.0.0.1", "cert");
    assert_refuses_to_start(member.configure(url(&full)), "client certificate");
    assert_works(member, &format!("{full}&{identity}"));
}
