//! A real database on a real disk.

use super::*;

const WRITERS: usize = 3;
/// Each statement commits, and then prints its row's number.
const LOAD: &str = r"select 'insert into rows (text) values (repeat(md5(random()::text), 30)) returning n'
    from generate_series(1, 500000) \gexec";

#[test]
fn postgres_starts_from_a_snapshot_taken_under_load_with_all_that_was_committed() {
    for (host, kind) in [("ext4", "ext4"), ("xfs", "xfs")] {
        let Some(local) = Local::started(Some((host, "3G"))) else {
            return;
        };
        local.create("db", kind, 400);
        let Some(database) = Database::in_dir(&local.world, &local.publish("db")) else {
            return;
        };
        database.sql("create table rows (n serial primary key, text text)");
        local.world.write("load.sql", LOAD);
        let write = |_| database.spawn_client("psql", &["-XAtq", "-f", "load.sql"]);
        let mut writers = [(); WRITERS].map(write);
        let committed = |writers: &[Process]| {
            let printed = String::from_iter(writers.iter().map(|it| {
                let mut text = it.stdout();
                text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
                text
            }));
            Vec::from_iter(printed.lines().map(str::to_owned))
        };
        eventually("the load", || committed(&writers).len() > 300);

        let before = committed(&writers);
        local.snapshot("s", "db");
        let after = committed(&writers).len();
        eventually("the load to go on", || committed(&writers).len() > after);
        assert!(writers.iter_mut().all(|it| it.status().is_none()));
        drop(writers);

        let copy = database.start_copy(&local.restore("s"));
        let rows = copy.sql("select n from rows where length(text) = 960");
        let rows = std::collections::HashSet::<_>::from_iter(rows.lines());
        assert!(before.iter().all(|it| rows.contains(it.as_str())));
        copy.sql("create extension amcheck; select bt_index_check('rows_pkey', true)");
    }
}
