//! The tensors of a manifest's file, which are nearly all of it. Python reads and writes the rest.

use std::borrow::Cow;
use std::fmt::{self, Write};

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Scheme, Shape, Table, Tensor, from_hex, hex};
use crate::dtype;

/// As Python's `json.dumps` writes a string, so that a manifest's file is ASCII.
fn quote(out: &mut String, text: &str) {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\') {
        out.extend(["\"", text, "\""]);
        return;
    }
    for unit in serde_json::Value::from(text).to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => out.push(byte.into()),
            _ => drop(write!(out, "\\u{unit:04x}")),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Shape,
    digest: &'a str,
    nbytes: Option<u64>,
}

impl Fields<'_> {
    fn nbytes(&self) -> Option<u64> {
        let Some(dtype) = dtype::find(&self.dtype) else { return self.nbytes };
        Some(self.shape.iter().try_fold(dtype.bits, |bits, &size| bits.checked_mul(size))? / 8)
    }
}

struct Rows(Table);

impl<'de> Visitor<'de> for &mut Rows {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, fields)) = map.next_entry::<String, Fields>()? {
            let (Some(nbytes), Some(digest)) = (fields.nbytes(), from_hex(fields.digest)) else {
                return Err(A::Error::custom("not a plain entry"));
            };
            let dtype = dtype::intern(&fields.dtype);
            self.0.push(Tensor { name, dtype, shape: fields.shape, nbytes }, digest, None);
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut rows = Self(Table::new(Scheme::Tree));
        deserializer.deserialize_map(&mut rows)?;
        Ok(rows)
    }
}

struct Document;

impl<'de> Visitor<'de> for Document {
    type Value = Option<(Table, String)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a manifest")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut table, mut scheme, mut others) = (None, None, Vec::new());
        while let Some(key) = map.next_key::<&str>()? {
            let mut value = "null";
            if key == "tensors" {
                table = Some(map.next_value::<Rows>()?.0);
            } else {
                value = map.next_value::<&RawValue>()?.get();
            }
            if key == "scheme" {
                scheme = Scheme::named(value.trim_matches('"')).ok();
            }
            others.push(format!("\"{key}\":{value}"));
        }
        Ok(table.zip(scheme).map(|(mut table, scheme)| {
            table.scheme = scheme;
            (table, format!("{{{}}}", others.join(",")))
        }))
    }
}

impl Table {
    /// A line for each tensor, in the order of their names.
    pub fn to_json(&self) -> String {
        let mut out = String::with_capacity(176 * self.tensors.len());
        for &at in self.name_order() {
            let Tensor { name, dtype, shape, nbytes } = &self.tensors[at];
            out.push_str(if out.is_empty() { "    " } else { ",\n    " });
            quote(&mut out, name);
            out.push_str(": {\"dtype\": ");
            quote(&mut out, dtype);
            out.push_str(", \"shape\": [");
            for (axis, size) in shape.iter().enumerate() {
                let _ = write!(out, "{}{size}", if axis == 0 { "" } else { ", " });
            }
            out.extend(["], \"digest\": \"", &hex(&self.digests[at]), "\""]);
            if dtype::find(dtype).is_none() {
                let _ = write!(out, ", \"nbytes\": {nbytes}");
            }
            out.push('}');
        }
        out
    }

    /// A manifest's tensors, and its text with null in their place. None for all that needs a closer look.
    pub fn from_json(text: &[u8]) -> Option<(Self, String)> {
        let mut deserializer = serde_json::Deserializer::from_slice(text);
        let (table, rest) = deserializer.deserialize_map(Document).ok()??;
        (deserializer.end().is_ok() && table.repeated_name().is_none()).then_some((table, rest))
    }
}
