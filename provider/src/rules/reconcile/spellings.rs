//! Finding the record that has a volume, when its id can be spelled in several ways.

use std::collections::{BTreeMap, btree_map::Entry};

use crate::{
    model::{
        AssetKey, AssetRef, BackendId, Claim, ClaimState, Driver, KEY, KeyPart, Naming, Object,
        Quirks, Read, Result, Site,
    },
    rules::core::{claims, lookup},
};

pub fn naming(tx: &impl Read, site: &Site) -> Result<Naming> {
    let driver = tx.get::<Driver>(&site.key())?;
    Ok(Naming(
        driver.and_then(|it| Quirks::of(it.name.as_str()).layout),
    ))
}

type ByPath = BTreeMap<String, Vec<(BackendId, AssetKey)>>;

/// Reads a site's claims at most once, for all the look-ups of one transaction.
#[derive(Default)]
pub struct Holders(BTreeMap<String, ByPath>);

impl Holders {
    pub fn of(&mut self, tx: &impl Read, object: &Object) -> Result<Option<AssetRef>> {
        if let Some(ClaimState::Held(at)) = claims::get(tx, object)?.map(|it| it.state) {
            return Ok(Some(lookup::name(tx, at)));
        }
        let naming = naming(tx, &object.site)?;
        let Some(layout) = naming.0 else {
            return Ok(None);
        };
        let by_path = match self.0.entry(Object::prefix(&object.site, object.kind)) {
            Entry::Occupied(read) => read.into_mut(),
            Entry::Vacant(unread) => {
                let mut by_path = ByPath::new();
                tx.each(KEY, unread.key(), |Claim { object, state, .. }| {
                    if let ClaimState::Held(at) = state {
                        let path = layout.directory(&object.id).path;
                        by_path.entry(path).or_default().push((object.id, at));
                    }
                    Ok(())
                })?;
                unread.insert(by_path)
            }
        };
        let mut there = by_path
            .get(&layout.directory(&object.id).path)
            .into_iter()
            .flatten();
        Ok(there
            .find(|(id, _)| naming.is_same(id, &object.id))
            .map(|(_, at)| lookup::name(tx, *at)))
    }
}
