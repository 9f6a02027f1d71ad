//! An in-memory plugin, a sidecar for it, and what can be read off their processes.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
};

use diskward_tests::harness::{Plugin, Sidecar, World};

use crate::{keys::KEYS, load::Caller};

pub const PLUGIN: &str = "fake";

pub fn plugin(world: &World, name: &str, flags: &str) -> Plugin {
    let mut plugin = world.plugin(name);
    plugin.flags(KEYS.plugin_flags()).flags(flags).start();
    plugin
}

/// Not started yet. It logs as by default, to a file.
pub fn sidecar(world: &World, name: &str, plugin: &Plugin) -> Sidecar {
    let mut sidecar = world.sidecar(name);
    sidecar.attach(plugin);
    sidecar
}

/// Starts it, and waits for its first reconciliation to end.
pub fn start(sidecar: &mut Sidecar) -> Caller {
    sidecar.start();
    wait_reconciled(sidecar);
    Caller::pipelined(&sidecar.socket(), PLUGIN)
}

/// With a new plugin and sidecar.
pub fn fresh<T>(measure: impl FnOnce(&Plugin, &mut Sidecar, Caller) -> T) -> T {
    let world = World::new();
    let plugin = plugin(&world, PLUGIN, "");
    let mut sidecar = sidecar(&world, "sidecar", &plugin);
    let client = start(&mut sidecar);
    measure(&plugin, &mut sidecar, client)
}

pub fn wait_reconciled(sidecar: &Sidecar) {
    sidecar.wait_for("status", |status| {
        !status["plugins"][0]["reconciled"].is_null()
    });
}

/// A line of `/proc/PID/status`, such as `VmRSS`, in MiB.
pub fn memory_mib(sidecar: &mut Sidecar, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", sidecar.process().pid())).unwrap();
    number_after(&status, &format!("{field}:")) / 1024.0
}

/// The time that all its threads have spent on a processor.
pub fn cpu_ms(sidecar: &mut Sidecar) -> f64 {
    threads_cpu_ms(&format!("/proc/{}", sidecar.process().pid()), "")
}

/// Likewise for the threads of any process whose names start with `name`.
pub fn threads_cpu_ms(process: &str, name: &str) -> f64 {
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        let read = |file| fs::read_to_string(thread.as_ref().ok()?.path().join(file)).ok();
        read("comm").filter(|it| it.starts_with(name))?;
        Some(number_after(&read("schedstat")?, "") / 1e6)
    };
    fs::read_dir(format!("{process}/task"))
        .unwrap()
        .filter_map(of_thread)
        .sum()
}

pub fn metric(port: u16, name: &str) -> f64 {
    number_after(&scrape(port), name)
}

pub fn scrape(port: u16) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

pub fn number_after(text: &str, start: &str) -> f64 {
    let rest = text
        .lines()
        .find_map(|line| line.strip_prefix(start))
        .unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
