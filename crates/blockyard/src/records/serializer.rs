//! How records become bytes, and how a block says what its records are.

use blockyard_core::checksum::checksum;
use blockyard_core::{Error, ErrorKind, Result, TypeDescription};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_reflection::{ContainerFormat, Tracer, TracerConfig};

use super::shape::Shape;
use super::skipped_fields::find_skipped_field;

/// A format for records.
pub trait Serializer: Clone + Send + Sync + 'static {
    /// What tells this format from others. It is stored with each block.
    fn name(&self) -> &str;
    /// Appends a record to `out`. Equal records must give equal bytes.
    fn write<T: Serialize>(&self, record: &T, out: &mut Vec<u8>) -> Result<()>;
    /// Takes a record from the start of `bytes`.
    fn read<T: DeserializeOwned>(&self, bytes: &mut &[u8]) -> Result<T>;
    /// Whether `read` supports `deserialize_any`. If not, puts of a type that needs it are rejected.
    fn is_self_describing(&self) -> bool {
        true
    }
}

/// The default: [postcard](https://postcard.rs), which is compact and stable. It is not
/// self-describing, so it rejects untagged enums, flattened fields and fields that are skipped at times.
#[derive(Clone, Copy, Debug, Default)]
pub struct Postcard;

impl Serializer for Postcard {
    fn name(&self) -> &str {
        "postcard"
    }

    #[inline]
    fn write<T: Serialize>(&self, record: &T, out: &mut Vec<u8>) -> Result<()> {
        if let Some(field) = find_skipped_field(record) {
            return Err(failure("write", &format_args!("its field `{field}` is skipped")));
        }
        let written = postcard::to_extend(record, out);
        written.map_err(|error| failure("write", &error))
    }

    #[inline(always)]
    fn read<T: DeserializeOwned>(&self, bytes: &mut &[u8]) -> Result<T> {
        let read = postcard::take_from_bytes(bytes);
        let (record, rest) = read.map_err(|error| failure("read", &error))?;
        *bytes = rest;
        Ok(record)
    }

    fn is_self_describing(&self) -> bool {
        false
    }
}

#[cold]
fn failure(verb: &str, error: &dyn std::fmt::Display) -> Error {
    ErrorKind::Invalid.because(format!(
        "cannot {verb} a record with postcard: {error}. A type with untagged enums, or with \
         flattened or skipped fields, needs another serializer"
    ))
}

/// How blocks of one type and serializer are described: the version, the serializer's name, and the type as
/// serde sees it. Unlike Rust's name for a type, that changes with its fields, and not when it moves to
/// another module.
#[derive(Clone)]
pub(super) struct Descriptions {
    /// For new blocks. It is an error if they could not be read.
    pub(super) current: Result<TypeDescription>,
    /// Version 1 misses parts of some types, such as the variants of a nested enum. New blocks of those
    /// types get version 2, and their stored blocks of version 1 are still read.
    pub(super) version_1: String,
}

impl Descriptions {
    pub(super) fn new<T: DeserializeOwned>(serializer: &impl Serializer) -> Self {
        let name = serializer.name();
        let (summary, is_complete) = summarize_type::<T>();
        let version_1 = format!("records 1 {name} {summary}");
        let current = if is_complete {
            TypeDescription::new(&version_1)
        } else {
            let shape = Shape::trace::<T>();
            if shape.needs_self_description() && !serializer.is_self_describing() {
                Err(ErrorKind::Invalid.because(format!(
                    "{name} could not read records of type {}, which needs another serializer: one that \
                     is self-describing",
                    short_name::<T>()
                )))
            } else {
                let shape = checksum(shape.labels.join("\n").as_bytes());
                TypeDescription::new(format!("records 2 {name} {summary} {shape:016x}"))
            }
        };
        Self { current, version_1 }
    }

    pub(super) fn accepts(&self, description: &[u8]) -> bool {
        description == self.version_1.as_bytes()
            || self.current.as_ref().is_ok_and(|current| current.as_bytes() == description)
    }
}

/// A checksum of what one trace sees of `T`, or else its name, and whether that is all of the type.
fn summarize_type<T: DeserializeOwned>() -> (String, bool) {
    let mut tracer = Tracer::new(TracerConfig::default());
    let Ok((format, _)) = tracer.trace_simple_type::<T>() else {
        return (short_name::<T>(), false);
    };
    let registry = tracer.registry_unchecked();
    // The tracer leaves an enum that is inside another type unfinished, and numbers its variants from the top.
    let is_complete = registry.values().all(|container| match container {
        ContainerFormat::Enum(variants) => variants.keys().copied().eq(0..variants.len() as u32),
        _ => true,
    });
    match postcard::to_vec(&(format, registry)) {
        Ok(bytes) => (format!("{:016x}", checksum(&bytes)), is_complete),
        Err(_) => (short_name::<T>(), false),
    }
}

/// A type's name without its modules.
pub(super) fn short_name<T>() -> String {
    let words =
        std::any::type_name::<T>().split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.ends_with(':')).collect()
}
