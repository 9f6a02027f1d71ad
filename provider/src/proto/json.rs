//! How times and states are written when a message is serialized.

use serde::{Serialize, Serializer};

/// RFC 3339, in UTC.
pub(super) fn time<S: Serializer>(
    time: &Option<prost_types::Timestamp>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    time.and_then(|time| jiff::Timestamp::new(time.seconds, time.nanos).ok())
        .serialize(serializer)
}

/// A state's lower-case word. One that this version does not know is `unspecified`.
pub(super) fn word<State, S>(number: &i32, serializer: S) -> Result<S::Ok, S::Error>
where
    State: TryFrom<i32> + Default + Serialize,
    S: Serializer,
{
    State::try_from(*number)
        .unwrap_or_default()
        .serialize(serializer)
}
