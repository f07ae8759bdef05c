use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// The first field of a stored format. It is written as `V`, and versions 1 to `V` are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Version<const V: u32> {
    /// The version that was read.
    pub number: u32,
}

impl<const V: u32> Default for Version<V> {
    fn default() -> Self {
        Self { number: V }
    }
}

impl<const V: u32> Serialize for Version<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(V)
    }
}

impl<'de, const V: u32> Deserialize<'de> for Version<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            number if (1..=V).contains(&number) => Ok(Self { number }),
            number => {
                Err(D::Error::custom(format!("it has format version {number}, and this dspk reads versions 1 to {V}")))
            }
        }
    }
}
