//! The complete shape of a type as serde sees it: every field, and every variant of every enum.
//!
//! A `Deserialize` implementation shows one variant for each call. So each node of the shape is found by a
//! call of its own, which follows a path to the node and then fails.

use std::any::type_name;

use serde::de::value::StrDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};
use serde_reflection::{Error, Format, Samples, Tracer, TracerConfig};

type Result<T> = std::result::Result<T, Error>;
type Names = &'static [&'static str];

const ANY: &str = "any";

pub(super) struct Shape {
    /// A label for each node, in preorder.
    pub(super) labels: Vec<String>,
}

impl Shape {
    pub(super) fn trace<T: DeserializeOwned>() -> Self {
        let mut labels = Vec::new();
        let mut visited = Vec::new();
        let mut paths = vec![Vec::new()];
        while let Some(path) = paths.pop() {
            let mut found = None;
            let _ = T::deserialize(Probe { path: &path, found: &mut found });
            let Some(Node { label, child_count, identity }) = found else {
                labels.push("unreachable".to_owned());
                continue;
            };
            if let Some(index) = visited.iter().position(|&known| Some(known) == identity) {
                labels.push(format!("type {index}"));
                continue;
            }
            visited.extend(identity);
            labels.push(label);
            paths.extend((0..child_count).rev().map(|child| [&path[..], &[child]].concat()));
        }
        Self { labels }
    }

    /// Whether only a self-describing format can be read as this type.
    pub(super) fn needs_self_description(&self) -> bool {
        self.labels.iter().any(|label| label == ANY)
    }
}

struct Node {
    label: String,
    child_count: usize,
    /// What recognizes a recursive type. It is not stored, since it has module names.
    identity: Option<&'static str>,
}

struct Probe<'a> {
    /// Which child to enter at each level.
    path: &'a [usize],
    found: &'a mut Option<Node>,
}

impl Probe<'_> {
    /// The next child on the path and its probe. At the path's end, it records the node and fails.
    fn enter(
        self,
        label: std::fmt::Arguments<'_>,
        child_count: usize,
        identity: Option<&'static str>,
    ) -> Result<(usize, Self)> {
        let Some((&child, path)) = self.path.split_first() else {
            *self.found = Some(Node { label: label.to_string(), child_count, identity });
            return Err(Error::custom("the node is found"));
        };
        Ok((child, Self { path, found: self.found }))
    }

    fn enter_type<'de, V: Visitor<'de>>(
        self,
        label: std::fmt::Arguments<'_>,
        child_count: usize,
    ) -> Result<(usize, Self)> {
        self.enter(label, child_count, Some(type_name::<(V, V::Value)>()))
    }

    fn record_leaf<T>(self, label: &str) -> Result<T> {
        self.enter(format_args!("{label}"), 0, None)?;
        Err(Error::custom("a leaf has no children"))
    }
}

macro_rules! deserialize_leaves {
    ($($method:ident $label:expr),*) => {$(
        fn $method<V: Visitor<'static>>(self, _: V) -> Result<V::Value> {
            self.record_leaf($label)
        }
    )*};
}

impl Deserializer<'static> for Probe<'_> {
    type Error = Error;

    deserialize_leaves! {
        deserialize_any ANY, deserialize_identifier ANY, deserialize_ignored_any ANY,
        deserialize_bool "bool", deserialize_char "char", deserialize_unit "unit",
        deserialize_i8 "i8", deserialize_i16 "i16", deserialize_i32 "i32", deserialize_i64 "i64",
        deserialize_u8 "u8", deserialize_u16 "u16", deserialize_u32 "u32", deserialize_u64 "u64",
        deserialize_i128 "i128", deserialize_u128 "u128",
        deserialize_f32 "f32", deserialize_f64 "f64",
        deserialize_str "str", deserialize_string "str",
        deserialize_bytes "bytes", deserialize_byte_buf "bytes"
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self.enter_type::<V>(format_args!("option"), 1)?.1)
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(self, name: &str, _: V) -> Result<V::Value> {
        self.record_leaf(&format!("unit {name}"))
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self.enter_type::<V>(format_args!("newtype {name}"), 1)?.1)
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements::new(self.enter_type::<V>(format_args!("seq"), 1)?))
    }

    fn deserialize_tuple<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple_struct("", len, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        self,
        name: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_seq(Elements::new(
            self.enter_type::<V>(format_args!("tuple {name} {len}"), len)?,
        ))
    }

    fn deserialize_map<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Elements::new(self.enter_type::<V>(format_args!("map"), 2)?))
    }

    fn deserialize_struct<V: Visitor<'static>>(
        self,
        name: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        let label = format_args!("struct {name} {}", fields.join(","));
        visitor.visit_map(Member::new(fields, self.enter_type::<V>(label, fields.len())?))
    }

    fn deserialize_enum<V: Visitor<'static>>(
        self,
        name: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        let label = format_args!("enum {name} {}", variants.join(","));
        visitor.visit_enum(Member::new(variants, self.enter_type::<V>(label, variants.len())?))
    }
}

impl VariantAccess<'static> for Probe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.record_leaf("unit")
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.enter(format_args!("newtype"), 1, None)?.1)
    }

    fn tuple_variant<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements::new(self.enter(format_args!("tuple {len}"), len, None)?))
    }

    fn struct_variant<V: Visitor<'static>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        let label = format_args!("struct {}", fields.join(","));
        visitor.visit_map(Member::new(fields, self.enter(label, fields.len(), None)?))
    }
}

/// Gives sample values for the elements that precede the probed one.
struct Elements<'a> {
    preceding_count: usize,
    probe: Option<Probe<'a>>,
}

impl<'a> Elements<'a> {
    fn new((preceding_count, probe): (usize, Probe<'a>)) -> Self {
        Self { preceding_count, probe: Some(probe) }
    }

    fn deserialize_next<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        static SAMPLES: std::sync::LazyLock<Samples> = std::sync::LazyLock::new(Samples::new);
        if self.preceding_count == 0 {
            return seed.deserialize(self.probe.take().ok_or_else(|| Error::custom("no element"))?);
        }
        self.preceding_count -= 1;
        // Non-zero integers and UUIDs accept these.
        let config = TracerConfig::default()
            .default_u8_value(1)
            .default_u16_value(1)
            .default_u32_value(1)
            .default_u64_value(1)
            .default_i32_value(1)
            .default_i64_value(1)
            .default_borrowed_bytes_value(&[0; 16]);
        let mut tracer = Tracer::new(config);
        seed.deserialize(serde_reflection::Deserializer::new(
            &mut tracer,
            &SAMPLES,
            &mut Format::unknown(),
        ))
    }
}

impl SeqAccess<'static> for Elements<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>> {
        self.deserialize_next(seed).map(Some)
    }
}

impl MapAccess<'static> for Elements<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.deserialize_next(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        self.deserialize_next(seed)
    }
}

/// Gives one field of a struct, or one variant of an enum, by name.
struct Member<'a> {
    name: &'static str,
    value: Elements<'a>,
}

impl<'a> Member<'a> {
    fn new(names: Names, (index, probe): (usize, Probe<'a>)) -> Self {
        Self { name: names[index], value: Elements::new((0, probe)) }
    }
}

impl MapAccess<'static> for Member<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        seed.deserialize(StrDeserializer::new(self.name)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        self.value.deserialize_next(seed)
    }
}

impl<'a> EnumAccess<'static> for Member<'a> {
    type Error = Error;
    type Variant = Probe<'a>;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Probe<'a>)> {
        let probe = self.value.probe.ok_or_else(|| Error::custom("no variant"))?;
        Ok((seed.deserialize(StrDeserializer::<Error>::new(self.name))?, probe))
    }
}
