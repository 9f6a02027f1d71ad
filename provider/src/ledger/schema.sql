-- Format 1, the same in SQLite and PostgreSQL. Each row is one record, as JSON in
-- `body`; the other columns are keys derived from it, and sort bytewise.

CREATE TABLE operations (key TEXT NOT NULL UNIQUE, recency TEXT NOT NULL UNIQUE, settled TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX operations_settled ON operations (settled) WHERE settled IS NOT NULL;

-- Operation ids that joined another operation.
CREATE TABLE aliases (key TEXT NOT NULL UNIQUE, settled TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

-- Unfinished work only, so that start-up reads nothing else.
CREATE TABLE intents (key TEXT NOT NULL UNIQUE, lane TEXT, source TEXT, unsettled TEXT, eviction TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX intents_lane ON intents (lane) WHERE lane IS NOT NULL;
CREATE UNIQUE INDEX intents_source ON intents (source) WHERE source IS NOT NULL;
CREATE UNIQUE INDEX intents_unsettled ON intents (unsettled) WHERE unsettled IS NOT NULL;
CREATE UNIQUE INDEX intents_eviction ON intents (eviction) WHERE eviction IS NOT NULL;

-- Disks and snapshots.
CREATE TABLE assets (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

-- At most one record, or one delete, for each volume of each plugin.
CREATE TABLE claims (key TEXT NOT NULL UNIQUE, settled TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX claims_settled ON claims (settled) WHERE settled IS NOT NULL;

CREATE TABLE publications (key TEXT NOT NULL UNIQUE, node TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

CREATE TABLE findings (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

CREATE TABLE frameworks (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

CREATE TABLE updates (key TEXT NOT NULL UNIQUE, queue TEXT, settled TEXT, body TEXT NOT NULL);
CREATE UNIQUE INDEX updates_queue ON updates (queue) WHERE queue IS NOT NULL;
CREATE UNIQUE INDEX updates_settled ON updates (settled) WHERE settled IS NOT NULL;

CREATE TABLE drivers (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

CREATE TABLE pauses (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

CREATE TABLE members (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

-- These two have rows only in a cluster.
CREATE TABLE leases (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);
CREATE TABLE formats (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);

-- What each member's Mesos resource providers have told their agent.
CREATE TABLE mesos (key TEXT NOT NULL UNIQUE, body TEXT NOT NULL);
