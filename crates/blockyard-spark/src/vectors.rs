//! Golden bytes, made with the classes of Spark 4.3.0.

use serde_json::Value;

pub(crate) fn all(section: &str) -> Vec<Value> {
    let vectors: Value = serde_json::from_str(include_str!("../tests/vectors.json")).unwrap();
    Some(vectors[section].as_array().unwrap().clone()).filter(|it| !it.is_empty()).unwrap()
}

pub(crate) fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(text(hex)).unwrap()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
