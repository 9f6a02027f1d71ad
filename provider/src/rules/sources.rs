//! A replay needs its source as the first attempt found it, so what a snapshot, restore or
//! clone reads is neither destroyed nor outgrown until that has settled.

use super::lookup;
use crate::model::{Asset, Intent, Item, Order, Read, Reason, Result, Size, Work, refuse};

const READERS_NAMED: usize = 10;

pub fn check_unread(tx: &impl Read, source: &Asset) -> Result<()> {
    check(tx, source, "work that has", |_| true)
}

/// A plugin refuses a clone that is smaller than its source, even one that it has made.
pub fn check_may_grow(tx: &impl Read, source: &Asset, to: Size) -> Result<()> {
    let outgrown = |order: &Order| matches!(order.item, Item::Volume { size, .. } if size < to);
    check(tx, source, "a smaller clone that has", outgrown)
}

/// The same, for a clone that is asked for after the expansion.
pub fn check_not_growing(tx: &impl Read, source: &Asset, past: Size) -> Result<()> {
    for intent in lookup::lane(tx, source.at.id)? {
        if let Work::Expand { size, .. } = intent.work
            && size > past
        {
            refuse!(
                Reason::InUse,
                "{} is being expanded to {size}; wait for that, or ask for at least that size",
                source.at
            );
        }
    }
    Ok(())
}

fn check(
    tx: &impl Read,
    source: &Asset,
    what: &str,
    matters: impl Fn(&Order) -> bool,
) -> Result<()> {
    let (mut names, mut unnamed) = (Vec::new(), 0);
    tx.each(
        Intent::BY_SOURCE,
        &Intent::prefix(source.at.id),
        |reader: Intent| {
            match reader.order().is_some_and(&matters) {
                true if names.len() < READERS_NAMED => names.push(name(&reader)),
                true => unnamed += 1,
                false => {}
            }
            Ok(())
        },
    )?;
    if names.is_empty() {
        return Ok(());
    }
    names.extend((unnamed > 0).then(|| format!("{unnamed} more")));
    refuse!(
        Reason::InUse,
        "{} is the source of {what} not settled: {}",
        source.at,
        lookup::listed(names)
    )
}

fn name(reader: &Intent) -> String {
    match (reader.leftover(), &reader.operation) {
        (None, Some(key)) => format!("operation {key}"),
        (Some(leftover), _) if leftover.is_final => {
            format!("leftover {} (due {})", reader.id, leftover.since)
        }
        _ => format!("leftover {}", reader.id),
    }
}
