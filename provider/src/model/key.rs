//! How stored keys are spelled. They do not go through `Display`, which is for people,
//! may be reworded, and is slow.

use super::Time;

/// Room for most keys.
const USUAL_BYTES: usize = 80;

pub trait KeyPart {
    fn spell(&self, key: &mut String);

    /// The key that is this part alone.
    fn key(&self) -> String
    where
        Self: Sized,
    {
        join_key(&[self])
    }

    /// How every key starts whose first part this is.
    fn prefix(&self) -> String
    where
        Self: Sized,
    {
        join_key(&[self, &""])
    }
}

/// The parts, with `/` between them. An empty last part makes a prefix.
pub fn join_key(parts: &[&dyn KeyPart]) -> String {
    let mut key = String::with_capacity(USUAL_BYTES);
    for (n, part) in parts.iter().enumerate() {
        if n > 0 {
            key.push('/');
        }
        part.spell(&mut key);
    }
    key
}

impl KeyPart for &str {
    fn spell(&self, key: &mut String) {
        key.push_str(self);
    }
}

impl KeyPart for String {
    fn spell(&self, key: &mut String) {
        key.push_str(self);
    }
}

/// Sixteen hexadecimal digits, which sort as the number does.
impl KeyPart for u64 {
    fn spell(&self, key: &mut String) {
        let digits = (0..16)
            .rev()
            .map(|place| (self >> (4 * place) & 0xf) as u32);
        key.extend(digits.filter_map(|digit| char::from_digit(digit, 16)));
    }
}

impl KeyPart for Time {
    fn spell(&self, key: &mut String) {
        self.0.spell(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AssetKind, IntentId, Site};

    proptest::proptest! {
        #[test]
        fn keys_are_spelled_as_format_1_has_them(number: u64, id: u128) {
            let site = Site { plugin: "lvm".parse().unwrap(), member: "a".parse().ok() };
            let id = uuid::Uuid::from_u128(id);
            assert_eq!(
                join_key(&[&site, &AssetKind::Disk, &Time(number), &IntentId(id), &""]),
                format!("lvm@a/disk/{number:016x}/{id}/")
            );
            assert_eq!(Site { member: None, ..site }.prefix(), "lvm/");
            assert_eq!(AssetKind::Snapshot.key(), "snapshot");
        }
    }
}
