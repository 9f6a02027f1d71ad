//! Giving older records their own reference to their secrets, while their profile still says.

use crate::{
    model::{Asset, KEY, Member, Range, Result, SecretsRef, Write},
    rules::core::{Env, lookup},
};

/// Does the page of records after `after`, and says where the next starts. Each member does it once.
pub fn record(tx: &mut impl Write, env: &Env<'_>, after: Option<&str>) -> Result<Option<String>> {
    let catalog = env.catalog;
    let me = lookup::me(tx, env)?;
    if me.has_recorded_secrets {
        return Ok(None);
    }
    let page = tx.page::<Asset>(Range::of(KEY, "").after(after))?;
    for mut asset in page.items {
        let (site, profile) = (&asset.site, asset.spec.profile.as_ref());
        if asset.spec.secrets == SecretsRef::Unknown
            && (catalog.plugins.get(&site.plugin)).is_some_and(|offer| offer.site == *site)
            && profile.is_none_or(|name| catalog.profiles.contains_key(name))
        {
            asset.spec.secrets = catalog.secrets_now(&site.plugin, profile);
            tx.put(&asset)?;
        }
    }
    if page.next.is_none() {
        tx.put(&Member {
            has_recorded_secrets: true,
            ..me
        })?;
    }
    Ok(page.next)
}
