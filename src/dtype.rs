//! Element types, by the names that a safetensors header gives them.

pub struct Dtype {
    pub name: &'static str,
    pub bits: u64,
    /// torch's name without its prefix, which is also NumPy's where NumPy has the type.
    pub torch: Option<&'static str>,
}

const fn dtype(name: &'static str, bits: u64, torch: &'static str) -> Dtype {
    let torch = if torch.is_empty() { None } else { Some(torch) };
    Dtype { name, bits, torch }
}

pub const DTYPES: &[Dtype] = &[
    dtype("BF16", 16, "bfloat16"),
    dtype("F32", 32, "float32"),
    dtype("F16", 16, "float16"),
    dtype("F64", 64, "float64"),
    dtype("F8_E4M3", 8, "float8_e4m3fn"),
    dtype("F8_E5M2", 8, "float8_e5m2"),
    dtype("F8_E8M0", 8, "float8_e8m0fnu"),
    dtype("F8_E4M3FNUZ", 8, "float8_e4m3fnuz"),
    dtype("F8_E5M2FNUZ", 8, "float8_e5m2fnuz"),
    dtype("F6_E2M3", 6, ""),
    dtype("F6_E3M2", 6, ""),
    dtype("F4", 4, "float4_e2m1fn_x2"),
    dtype("BOOL", 8, "bool"),
    dtype("U8", 8, "uint8"),
    dtype("I8", 8, "int8"),
    dtype("U16", 16, "uint16"),
    dtype("I16", 16, "int16"),
    dtype("U32", 32, "uint32"),
    dtype("I32", 32, "int32"),
    dtype("U64", 64, "uint64"),
    dtype("I64", 64, "int64"),
    dtype("C32", 32, "complex32"),
    dtype("C64", 64, "complex64"),
    dtype("C128", 128, "complex128"),
];

pub fn find(name: &str) -> Option<&'static Dtype> {
    DTYPES.iter().find(|dtype| dtype.name == name)
}

/// A dtype's name, with no allocation for the known ones.
pub fn intern(name: &str) -> std::borrow::Cow<'static, str> {
    find(name).map_or_else(|| name.to_owned().into(), |dtype| dtype.name.into())
}
