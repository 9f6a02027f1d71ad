//! The state in the ledger. Only what has changed is written.

use std::{collections::BTreeMap, fmt::Display};

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{id::MesosUuid, state::ProviderState};
use crate::{
    model::{
        Error, Framework, FrameworkName, KEY, KeyPart, Leader, MemberName, MesosRecord,
        OperationId, OperationKey, PluginName, Read, Result, Text, Update, Write,
    },
    rules::{Env, check_live, frameworks, sequence},
};

const REGISTRATION: &str = "account";
const DISKS: &str = "disk";
const OPERATIONS: &str = "operation";

/// Which provider.
#[derive(Clone)]
pub struct Owner {
    pub member: MemberName,
    pub plugin: PluginName,
}

impl Owner {
    fn key(&self, name: &str) -> String {
        MesosRecord::key_of(&self.member, &self.plugin, name)
    }

    /// The random end keeps it apart from any other framework, and from the providers
    /// of other sidecars that are later imported into one cluster.
    fn new_framework(&self) -> Result<FrameworkName> {
        let (member, plugin, end) = (&self.member, &self.plugin, Uuid::new_v4().as_fields().0);
        Ok(format!("mesos.{member:.50}.{plugin:.50}.{end:08x}").parse()?)
    }

    fn read<K: Ord + DeserializeOwned, V: DeserializeOwned>(
        &self,
        tx: &impl Read,
        section: &str,
    ) -> Result<BTreeMap<K, V>> {
        let records = tx.all::<MesosRecord>(KEY, &self.key(&format!("{section}/")))?;
        let pair = |record: MesosRecord| serde_json::from_value(record.body).map_err(damaged);
        records.into_iter().map(pair).collect()
    }

    fn write<K: Ord + Display + Serialize, V: PartialEq + Serialize>(
        &self,
        tx: &mut impl Write,
        section: &str,
        old: &BTreeMap<K, V>,
        new: &BTreeMap<K, V>,
    ) -> Result<()> {
        // A volume id may be too long for a key.
        let digest = |id: &K| Uuid::new_v5(&Uuid::nil(), id.to_string().as_bytes());
        let name = |id| format!("{section}/{}", digest(id));
        for id in old.keys().filter(|id| !new.contains_key(id)) {
            tx.delete::<MesosRecord>(&self.key(&name(id)))?;
        }
        for pair @ (id, _) in new.iter().filter(|(id, value)| old.get(id) != Some(value)) {
            tx.put(&MesosRecord {
                member: self.member.clone(),
                plugin: self.plugin.clone(),
                name: name(id),
                body: serde_json::to_value(pair).map_err(damaged)?,
            })?;
        }
        Ok(())
    }
}

fn damaged(error: serde_json::Error) -> Error {
    Error::Store(Text::new(format!(
        "a record of table mesos is damaged: {error}"
    )))
}

pub fn load(tx: &impl Read, owner: &Owner) -> Result<ProviderState> {
    let Some((_, registration)) = owner
        .read::<FrameworkName, _>(tx, REGISTRATION)?
        .pop_first()
    else {
        return Ok(ProviderState::new(owner.new_framework()?));
    };
    Ok(ProviderState {
        registration,
        disks: owner.read(tx, DISKS)?,
        operations: owner.read(tx, OPERATIONS)?,
    })
}

/// May be repeated. A sequence is removed in the transaction that records its outcome.
pub fn save(
    tx: &mut impl Write,
    env: &Env<'_>,
    owner: &Owner,
    old: &ProviderState,
    new: &ProviderState,
) -> Result<()> {
    check_live(tx, env)?;
    let framework = &new.registration.framework;
    let registration = [(framework.clone(), new.registration.clone())].into();
    owner.write(tx, REGISTRATION, &BTreeMap::new(), &registration)?;
    owner.write(tx, DISKS, &old.disks, &new.disks)?;
    owner.write(tx, OPERATIONS, &old.operations, &new.operations)?;

    let is_running = |uuid, state: &ProviderState| {
        (state.operations.get(uuid)).is_some_and(|it| it.pending_source().is_some())
    };
    for uuid in old.operations.keys() {
        if is_running(uuid, old) && !is_running(uuid, new) {
            sequence::remove(tx, &sequence_key(framework, *uuid))?;
        }
    }
    // Nobody reads the status updates that the engine keeps for the provider's framework.
    let leader = leader(tx, framework)?;
    for update in tx.all::<Update>(Update::BY_QUEUE, &framework.prefix())? {
        frameworks::acknowledge(tx, env, &leader, update.id)?;
    }
    Ok(())
}

pub fn sequence_key(framework: &FrameworkName, operation: MesosUuid) -> OperationKey {
    OperationKey {
        framework: Some(framework.clone()),
        id: OperationId::generated(operation.into()),
    }
}

/// A provider has no other leader to fence, so whichever epoch is on record is its own.
pub fn leader(tx: &impl Read, framework: &FrameworkName) -> Result<Leader> {
    let known = tx.get::<Framework>(framework.as_str())?;
    Ok(Leader {
        framework: framework.clone(),
        epoch: known.map_or(1, |known| known.epoch),
    })
}
