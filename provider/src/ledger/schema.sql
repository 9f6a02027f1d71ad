-- Format 2, the same in SQLite and PostgreSQL. Each row is one record, as JSON in
-- `body`; the other columns are keys derived from it, and sort bytewise.
-- SQLite keeps a table without row ids in one tree instead of two, which suits few or short rows.

CREATE TABLE operations (key TEXT NOT NULL PRIMARY KEY, recency TEXT NOT NULL UNIQUE, settled TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX operations_settled ON operations (settled) WHERE settled IS NOT NULL;

-- Operation ids that joined another operation.
CREATE TABLE aliases (key TEXT NOT NULL PRIMARY KEY, settled TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

-- Unfinished work only, so that start-up reads nothing else.
CREATE TABLE intents (key TEXT NOT NULL PRIMARY KEY, lane TEXT, source TEXT, unsettled TEXT, eviction TEXT, body TEXT NOT NULL) WITHOUT ROWID;
CREATE UNIQUE INDEX intents_lane ON intents (lane) WHERE lane IS NOT NULL;
CREATE UNIQUE INDEX intents_source ON intents (source) WHERE source IS NOT NULL;
CREATE UNIQUE INDEX intents_unsettled ON intents (unsettled) WHERE unsettled IS NOT NULL;
CREATE UNIQUE INDEX intents_eviction ON intents (eviction) WHERE eviction IS NOT NULL;

-- Disks and snapshots, by id. One in the trash has no name, and a time to be purged.
CREATE TABLE assets (key TEXT NOT NULL PRIMARY KEY, name TEXT, purge TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX assets_name ON assets (name) WHERE name IS NOT NULL;
CREATE UNIQUE INDEX assets_purge ON assets (purge) WHERE purge IS NOT NULL;

-- At most one record, or one delete, for each volume of each plugin.
CREATE TABLE claims (key TEXT NOT NULL PRIMARY KEY, settled TEXT, body TEXT NOT NULL) WITHOUT ROWID;
CREATE UNIQUE INDEX claims_settled ON claims (settled) WHERE settled IS NOT NULL;

CREATE TABLE publications (key TEXT NOT NULL PRIMARY KEY, member TEXT NOT NULL UNIQUE, body TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE findings (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE frameworks (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE updates (key TEXT NOT NULL PRIMARY KEY, queue TEXT, settled TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX updates_queue ON updates (queue) WHERE queue IS NOT NULL;
CREATE UNIQUE INDEX updates_settled ON updates (settled) WHERE settled IS NOT NULL;

CREATE TABLE drivers (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE pauses (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE members (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

-- The history, by time and by disk.
CREATE TABLE events (key TEXT NOT NULL PRIMARY KEY, disk TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX events_disk ON events (disk) WHERE disk IS NOT NULL;

-- How far each snapshot schedule has got, and each of its disks.
CREATE TABLE schedules (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

-- Rows only in a cluster.
CREATE TABLE leases (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

-- About the ledger itself: a cluster's format, how far each member has got, and the time that has passed.
CREATE TABLE formats (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

-- What each member's Mesos resource providers have told their agent.
CREATE TABLE mesos (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL);

-- Sequences of operations, until their owners have taken the results.
CREATE TABLE sequences (key TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL);
