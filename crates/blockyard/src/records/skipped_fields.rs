//! Finding a field that `skip_serializing_if` leaves out. Postcard writes nothing for it, and would read
//! the bytes that follow in its place. For a type without such fields, the search compiles to nothing.

use std::fmt;

use serde::Serialize;
use serde::ser::{
    SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
    SerializeTupleStruct, SerializeTupleVariant, Serializer,
};

/// The name of the first field of `record` that is skipped.
#[inline]
pub(super) fn find_skipped_field(record: &impl Serialize) -> Option<&'static str> {
    record.serialize(Finder).err().and_then(|SkippedField(name)| name)
}

/// It has no name if the record failed to serialize, which the real serializer then reports.
#[derive(Debug)]
struct SkippedField(Option<&'static str>);

impl fmt::Display for SkippedField {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl std::error::Error for SkippedField {}

impl serde::ser::Error for SkippedField {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }
}

type Result<T = ()> = std::result::Result<T, SkippedField>;

struct Finder;

/// Methods that ignore their arguments.
macro_rules! ignore {
    ($output:ty = $value:expr; $($method:ident($($argument:ty),*)),*) => {$(
        #[inline]
        fn $method(self, $(_: $argument),*) -> Result<$output> {
            Ok($value)
        }
    )*};
}

/// Methods that search their last argument.
macro_rules! search {
    ($($method:ident($receiver:ty $(, $argument:ty)*)),*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $argument,)* value: &T) -> Result {
            value.serialize(Finder)
        }
    )*};
}

impl Serializer for Finder {
    type Ok = ();
    type Error = SkippedField;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    ignore! { () = ();
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_f32(f32), serialize_f64(f64),
        serialize_none(), serialize_unit(), serialize_unit_struct(&str),
        serialize_unit_variant(&str, u32, &str)
    }
    ignore! { Self = Self;
        serialize_seq(Option<usize>), serialize_map(Option<usize>), serialize_tuple(usize),
        serialize_tuple_struct(&str, usize), serialize_tuple_variant(&str, u32, &str, usize),
        serialize_struct(&str, usize), serialize_struct_variant(&str, u32, &str, usize)
    }
    search! {
        serialize_some(Self), serialize_newtype_struct(Self, &str),
        serialize_newtype_variant(Self, &str, u32, &str)
    }

    fn collect_str<T: fmt::Display + ?Sized>(self, _: &T) -> Result {
        Ok(())
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! implement_compound {
    ($($name:ident),+ { $($methods:tt)* }) => {
        implement_compound!(@each [$($methods)*] $($name)+);
    };
    (@each $methods:tt $($name:ident)+) => {
        $(implement_compound!(@one $methods $name);)+
    };
    (@one [$($methods:tt)*] $name:ident) => {
        impl $name for Finder {
            type Ok = ();
            type Error = SkippedField;

            $($methods)*
            ignore! { () = (); end() }
        }
    };
}

implement_compound!(SerializeSeq, SerializeTuple { search! { serialize_element(&mut Self) } });
implement_compound!(SerializeTupleStruct, SerializeTupleVariant {
    search! { serialize_field(&mut Self) }
});
implement_compound!(SerializeMap { search! { serialize_key(&mut Self), serialize_value(&mut Self) } });
implement_compound!(SerializeStruct, SerializeStructVariant {
    search! { serialize_field(&mut Self, &str) }

    fn skip_field(&mut self, name: &'static str) -> Result {
        Err(SkippedField(Some(name)))
    }
});
