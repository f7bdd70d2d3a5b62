//! Serializes names, patterns, filters and delivery ids as text, for the meta store and for other
//! instances.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{DeliveryId, Filter, Name, Pattern, Topics};

macro_rules! as_text {
    ($($type:ty: $write:expr, $read:expr;)*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let write: fn(&Self) -> String = $write;
                serializer.serialize_str(&write(self))
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let read: fn(&str) -> Option<Self> = $read;
                read(&String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom(concat!("not a ", stringify!($type))))
            }
        }
    )*};
}

as_text! {
    Name: |name| name.key().to_string(), |key| Some(Name::from_key(key));
    Topics: |topics| topics.name().key().to_string(), |key| Some(Topics::from_key(key));
    Pattern: Pattern::to_string, |text| Pattern::parse("subject", text).ok();
    Filter: |filter| filter.source().to_owned(), |source| Filter::parse(source).ok();
    DeliveryId: DeliveryId::to_string, |text| text.parse().ok();
}
