//! The header's JSON, read straight into entries with no tree in between.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Entry, invalid};
use crate::error::{printable, quoted};
use crate::scheme::{Shape, Tensor};
use crate::{Result, dtype};

#[derive(Default)]
pub(super) struct Parsed {
    pub entries: Vec<Entry>,
    pub metadata: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct Fields<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Shape,
    data_offsets: (u64, u64),
}

/// Leaves behind the name of the entry that it could not read.
struct Entries<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = Parsed;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Parsed, A::Error> {
        let (mut parsed, mut has_metadata) = (Parsed::default(), false);
        while let Some(key) = map.next_key::<String>()? {
            if self.0.insert(key) == "__metadata__" {
                if std::mem::replace(&mut has_metadata, true) {
                    return Err(A::Error::custom("it is given twice"));
                }
                let metadata: Option<HashMap<String, String>> = map.next_value()?;
                parsed.metadata = metadata.unwrap_or_default();
                *self.0 = None;
                continue;
            }
            let Fields { dtype, shape, data_offsets: (offset, end) } = map.next_value()?;
            let nbytes =
                end.checked_sub(offset).ok_or_else(|| A::Error::custom("it ends before it starts"))?;
            let name = self.0.take().unwrap_or_default();
            let tensor = Tensor { name, dtype: dtype::intern(&dtype), shape, nbytes };
            parsed.entries.push(Entry { tensor, offset });
        }
        Ok(parsed)
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Parsed> {
    if bytes.starts_with(b"\xef\xbb\xbf") {
        return Err(invalid("the header starts with a byte order mark, which safetensors forbids"));
    }
    let text =
        str::from_utf8(bytes).map_err(|error| invalid(format!("the header is not UTF-8 ({error})")))?;
    let mut entry = None;
    let mut json = serde_json::Deserializer::from_str(text);
    let parsed = json.deserialize_map(Entries(&mut entry)).and_then(|parsed| json.end().map(|()| parsed));
    parsed.map_err(|error| {
        // serde quotes the value that it refused, which may be of any length.
        let cause = printable(&error.to_string().chars().take(300).collect::<String>());
        match entry {
            Some(name) => invalid(format!("the header's entry {} is not valid ({cause})", quoted(&name))),
            None => invalid(format!("the header is not valid JSON ({cause})")),
        }
    })
}
