use super::*;
use crate::model::{AccessMode, Form, Method, MountFlags, Offer};

const PLUGIN: &str = "[plugins.lvm]\nendpoint = '/run/lvm.sock'\n";

fn parse(text: &str) -> Result<Config, Error> {
    Config::parse(
        &Document::decode(Path::new("/etc/dw/dw.toml"), text.as_bytes())?,
        None,
    )
}

#[test]
fn a_given_socket_takes_the_place_of_the_files_in_defaults_and_clashes() {
    let dir = tempfile::tempdir().unwrap();
    let load = |text: &str, socket: &str| {
        let file = dir.path().join("dw.toml");
        std::fs::write(&file, format!("socket = '/run/file.sock'\n{text}")).unwrap();
        super::load(&file, Some(Path::new(socket)))
    };
    let supervised = "plugins.lvm.command = ['lvm-csi']";
    let config = load(supervised, "/given/api.sock").unwrap();
    let plugin = config.plugins.values().next().unwrap();
    assert_eq!(plugin.endpoint, Path::new("/given/api.lvm.csi"));
    assert!(load(supervised, "api.sock").unwrap().socket.is_absolute());

    load(PLUGIN, "/run/lvm.sock").unwrap_err();
    let docker = format!("docker.socket = '/run/file.sock'\n{PLUGIN}");
    load(&docker, "/given/api.sock").unwrap();
    let docker = format!("docker.socket = '/given/api.sock'\n{PLUGIN}");
    load(&docker, "/given/api.sock").unwrap_err();
}

#[test]
fn every_key_is_read() {
    let config = parse(
        r#"
        state_dir = "state"
        socket = "unix:api.sock"
        reconcile_interval = "5M"
        retention = "7d"
        mount_root = "/mnt/dw"
        metrics_listen = "localhost:9810"

        [plugins.lvm]
        endpoint = "unix:///run/lvm.sock"
        node_endpoint = "unix:/run/node.sock"
        command = ["bin/lvm-csi", "-v", 5]
        env = { VG = "data", DEBUG = true }
        driver = "lvm.csi.example"
        scope = "Shared"
        rpc_timeout = "30s"
        rpc_timeouts = { create_volume = "10m" }
        retry_initial = "1s"
        retry_max = "2s"
        give_up_after = "3s"
        settle_window = "4s"
        park_after = "5s"
        max_in_flight = 1
        secrets_file = "lvm.env"
        verify_mounts = false
        outlives_sidecar = true

        [profiles.fast]
        access_mode = "MULTI_NODE_READER_ONLY"
        fs_type = "xfs"
        mount_flags = ["noatime"]
        topology = { zone = "a" }
        parameters = { version = 1.10 }
        snapshot_parameters = { thin = true }
        secrets_file = "/fast.env"

        [profiles.raw]
        plugin = "lvm"
        block = true
        "#,
    )
    .unwrap();
    let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    assert_eq!(config.state_dir, Path::new("/etc/dw/state"));
    assert_eq!(config.socket, Path::new("/etc/dw/api.sock"));
    assert_eq!(config.reconcile_interval, Duration::from_mins(5));
    assert_eq!(config.retention, Duration::from_hours(7 * 24));
    assert_eq!(config.catalog.mount_root, Path::new("/mnt/dw"));
    assert_eq!(config.metrics_listen, "127.0.0.1:9810".parse().ok());

    let lvm = "lvm".parse().unwrap();
    let expected = PluginConfig {
        endpoint: "/run/lvm.sock".into(),
        node_endpoint: Some("/run/node.sock".into()),
        command: Some(Command {
            env: [pair("VG", "data"), pair("DEBUG", "true")].into(),
            ..Command::of_file(
                "/etc/dw/bin/lvm-csi",
                vec!["-v".into(), "5".into()],
                "/etc/dw",
            )
        }),
        driver: Some("lvm.csi.example".into()),
        scope: Some(plugins::Scope::Shared),
        rpc_timeout: Duration::from_secs(30),
        rpc_timeouts: [("CreateVolume".into(), Duration::from_mins(10))].into(),
        max_in_flight: 1,
        offer: Offer {
            name_format: None,
            snapshots_outlive_volumes: None,
            secrets_file: Some("/etc/dw/lvm.env".into()),
            ..config.catalog.plugins[&lvm].clone()
        },
        verify_mounts: false,
        lifetime: Lifetime::Always,
    };
    assert_eq!(config.plugins[&lvm], expected);
    assert_eq!(
        expected.timeout(Method::CreateVolume),
        Duration::from_mins(10)
    );
    assert_eq!(
        expected.timeout(Method::DeleteVolume),
        Duration::from_secs(30)
    );
    let p = config.catalog.plugins[&lvm].policy;
    let spans = [
        p.retry_initial,
        p.retry_max,
        p.give_up_after,
        p.settle_window,
        p.park_after,
    ];
    assert_eq!(spans, [1, 2, 3, 4, 5].map(Duration::from_secs));

    let fast = &config.catalog.profiles[&"fast".parse().unwrap()];
    assert_eq!(fast.plugin, lvm);
    assert_eq!(fast.access.mode, AccessMode::MultiNodeReaderOnly);
    let form = Form::Mount {
        fs_type: Some("xfs".into()),
        flags: MountFlags(vec!["noatime".into()]),
    };
    assert_eq!(fast.access.form, form);
    assert_eq!(
        fast.topology.as_ref().unwrap().required,
        [[pair("zone", "a")].into()]
    );
    assert_eq!(fast.parameters, [pair("version", "1.10")].into());
    assert_eq!(fast.snapshot_parameters, [pair("thin", "true")].into());
    assert_eq!(fast.secrets.general, Some("/fast.env".into()));
    assert_eq!(
        config.catalog.profiles[&"raw".parse().unwrap()].access.form,
        Form::Block
    );
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let written = format!(
        "state_dir = '/var/lib/diskward'\nsocket = '/run/diskward/api.sock'\n\
         reconcile_interval = '1m'\nretention = '30d'\nmount_root = '/var/lib/diskward/mounts'\n\
         {PLUGIN}scope = 'node'\nrpc_timeout = '60s'\nretry_initial = '200ms'\nretry_max = '1m'\n\
         give_up_after = '2m'\nsettle_window = '10m'\npark_after = '24h'\nmax_in_flight = 64\n\
         verify_mounts = true"
    );
    let mut written = parse(&written).unwrap();
    (written.plugins.values_mut()).for_each(|plugin| plugin.scope = None);
    assert_eq!(parse(PLUGIN).unwrap(), written);
}

#[test]
fn a_mistake_names_its_line_and_cause_but_no_credential() {
    let long = "hunter2".repeat(600);
    for (text, line, cause) in [
        ("endpont = 'x'", 3, "plugins.lvm.endpont: unknown key"),
        ("\n[dockr]", 4, "dockr: unknown key"),
        ("endpoint = 'x'", 3, "duplicate"),
        (
            &format!("node_endpoint = '/{}'", "s".repeat(107)),
            3,
            "too long",
        ),
        ("rpc_timeout = '0s'", 3, "out of range"),
        (
            "retry_initial = '2s'\nretry_max = '1s'",
            3,
            "longer than retry_max",
        ),
        (
            "rpc_timeouts = { MakeVolume = '1s' }",
            3,
            "unknown CSI method",
        ),
        ("max_in_flight = 0", 3, "from 1 to"),
        ("env = { A = 'hunter2' }", 3, "without a command"),
        ("command = 'csi --token hunter2'", 3, "as a list"),
        (
            "[plugins.b]\nendpoint = 'unix:/run//lvm.sock'",
            4,
            "lvm has the same socket",
        ),
        ("[plugins.b]", 3, "no endpoint"),
        ("[plugins.'a b']", 3, "plugin name"),
        ("[profiles.p]\nplugin = 'zfs'", 4, "no plugin zfs"),
        (
            "[plugins.b]\ncommand = 'b'\n[profiles.p]",
            5,
            "one of b, lvm",
        ),
        ("[profiles.p]\naccess_mode = 'rw'", 4, "single-node-writer"),
        (
            "[profiles.p]\nblock = true\nfs_type = 'xfs'",
            4,
            "not mounted",
        ),
        (
            "[profiles.p]\nmount_flags = [password=hunter2]",
            4,
            "not valid TOML",
        ),
        (
            "[profiles.p]\nmount_flags = [['hunter2']]",
            4,
            "expected a string",
        ),
        (
            &format!("[profiles.p]\nmount_flags = ['{long}']"),
            4,
            "CSI allows 4096",
        ),
        (
            &format!("[profiles.p]\nparameters.a = '{long}'"),
            4,
            "CSI allows 4096",
        ),
    ] {
        let message = parse(&format!("{PLUGIN}{text}")).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("/etc/dw/dw.toml, line {line}: ")),
            "{message}"
        );
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn the_built_in_driver_is_the_plugin_when_none_is_named() {
    let bare = parse("").unwrap();
    assert_eq!(
        Vec::from_iter(bare.plugins.keys().map(|it| it.as_str())),
        ["local"]
    );
    // So that naming it later moves no disk.
    assert_eq!(
        bare.plugins,
        parse("[plugins.local]\nbuiltin = 'local'").unwrap().plugins
    );
    assert_eq!(bare.plugins, packaged(None).unwrap().plugins);
}

#[test]
fn a_pool_that_cannot_work_is_refused_with_its_cause() {
    for (keys, cause) in [
        ("builtin = 'zfs'", "use one of local"),
        ("directory = '/mnt/big'", "add builtin"),
        ("builtin = 'local'\ncommand = ['x']", "no use for it"),
        ("builtin = 'local'\nscope = 'shared'", "on one machine"),
        ("builtin = 'local'\novercommit = 0.5", "from 1 to 100"),
        ("builtin = 'local'\novercommit = nan", "from 1 to 100"),
        (
            "builtin = 'local'\ndirectory = '/a'\n[plugins.b]\nbuiltin = 'local'\ndirectory = '/a/'",
            "same directory",
        ),
    ] {
        let message = parse(&format!("[plugins.a]\n{keys}"))
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_dev_plugin_listens_beside_the_api_however_deep_the_state_is() {
    let deep = PathBuf::from("/deep".repeat(40));
    let config = Config::dev(deep.clone(), "/tmp/api.sock".into(), "/bin/fake".into()).unwrap();
    let fake = &config.plugins[&"fake".parse().unwrap()];
    assert_eq!(fake.endpoint, Path::new("/tmp/api.fake.csi"));
    assert_eq!(fake.command.as_ref().unwrap().args[1], deep.join("fake"));
    let refused = Config::dev(deep.clone(), deep.join("api.sock"), "/bin/fake".into());
    assert!(refused.unwrap_err().to_string().contains("too long"));
}

#[test]
fn the_manual_has_every_key_and_its_examples_load() {
    let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/configuration.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    for key in [
        KEYS,
        cluster::KEYS,
        docker::KEYS,
        plugins::KEYS,
        profiles::KEYS,
        mesos::KEYS,
        mesos::PROVIDER_KEYS,
        remote::KEYS,
    ]
    .concat()
    {
        assert!(
            manual.contains(&format!("`{key}`")) || manual.contains(&format!("[{key}")),
            "{key}"
        );
    }
    let examples: Vec<_> = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("toml\n"))
        .collect();
    assert!(!examples.is_empty());
    for example in examples {
        parse(example).unwrap();
    }
}

#[test]
fn what_mesos_would_discard_or_never_hear_is_refused() {
    let agent = "agent = 'localhost:5051'\n";
    assert!(parse(&format!("{PLUGIN}[mesos]\n{agent}")).is_ok());
    for (lines, cause) in [
        (String::new(), "add agent"),
        ("agent = 'zk://a:2181'".into(), "give a URL"),
        ("agent = 'http://a:70000'".into(), "give a URL"),
        ("agent = 'http://me:pw@a'".into(), "credentials_file"),
        (format!("{agent}ca_file = 'ca.pem'"), "https"),
        (format!("{agent}providers.zfs.name = 'a'"), "no such plugin"),
        (
            format!("{agent}default_reservations.role = '*'"),
            "this role",
        ),
        (
            format!("{agent}default_reservations = [{{role = 'a'}}, {{role = 'b'}}]"),
            "child of the previous role",
        ),
    ] {
        let message = parse(&format!("{PLUGIN}[mesos]\n{lines}"))
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_database_url_is_checked_and_its_password_is_never_shown() {
    let with = |rest: &str| {
        parse(&format!(
            "[cluster]\nmember = 'a'\npostgres = 'postgresql://me:hunter2@{rest}'\n[plugins.p]\nendpoint = 'unix:///p'"
        ))
    };
    let config = with("one,two:5433/db?sslmode=verify-full&connect_timeout=3").unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
    let database = config.cluster.unwrap().database;
    assert_eq!(database.to_string(), "postgresql://me@one:5432,two:5433/db");
    assert_eq!(database.trust.authority, Some(Authority::System));

    for bad in [
        "h/db?sslmode=on",
        "h/db?sslmode=verify-ca",
        "h/db?sslcert=c",
        "h/db?x=1",
        "h:port/db",
    ] {
        let message = with(bad).unwrap_err().to_string();
        assert!(
            message.contains("line 3") && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn an_image_gets_its_own_socket_and_has_its_arguments_filled_in() {
    let config = parse(
        r#"cluster = { postgres = "postgresql://db/name", member = "m1" }
        [plugins.p]
        image = "docker://example.com:5000/csi/p:v1"
        args = ["{node} {socket}", "$(CSI_ENDPOINT)", "$(ID) $(OTHER) ${node} {}"]
        env = { ID = "id-{node}" }
        host_paths = ["/a", "b:/c:ro", "/d:rshared"]"#,
    );
    let plugin = config.unwrap().plugins.into_values().next().unwrap();
    let (command, socket) = (plugin.command.unwrap(), "/run/diskward/api.p.d/csi.sock");
    let args = [
        &format!("m1 {socket}"),
        &format!("unix://{socket}"),
        "id-m1 $(OTHER) ${node} {}",
    ];
    assert_eq!(command.args, args);
    let container = command.container().unwrap();
    assert_eq!(container.image.to_string(), "example.com:5000/csi/p:v1");
    let binds = Vec::from_iter(container.host_paths.iter().map(ToString::to_string));
    assert_eq!(binds, ["/a:/a:rw", "/etc/dw/b:/c:ro", "/d:/d:rshared"]);
    assert_eq!(plugin.lifetime, Lifetime::Always);

    for (keys, cause) in [
        ("image = 'p'\nendpoint = '/run/p/socket'", ".sock"),
        ("image = 'docker-archive:/p.tar'", "oci:DIRECTORY"),
        ("image = 'Not A Name'", "REGISTRY/NAME"),
        ("image = 'p'\nhost_paths = ['/a:b']", "/CONTAINER/PATH"),
        ("image = 'p'\nhost_paths = ['/']", "/:/host"),
        ("image = 'p'\nargs = '-v 5'", "as a list"),
        ("command = ['p']\nhost_paths = ['/a']", "without an image"),
        ("builtin = 'local'\nimage = 'p'", "no use for it"),
    ] {
        let refused = parse(&format!("[plugins.p]\n{keys}"))
            .unwrap_err()
            .to_string();
        assert!(refused.contains(cause), "{refused}");
    }
}
