//! Records, and unrolling. The budget is 4,000,000 bytes.

use blockyard::ErrorKind::{Conflict, Invalid, NoSpace};
use blockyard::records::{GetSize, Serializer};
use blockyard::{Placement, Result, StorageLevel as Level};
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::MODE;
use crate::support::{eventually, kind, usage};

const LEVELS: [Level; 5] = [
    Level::MEMORY_ONLY,
    Level::MEMORY_ONLY_SER,
    Level::MEMORY_AND_DISK,
    Level::MEMORY_AND_DISK_SER,
    Level::DURABLE,
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, GetSize)]
struct Row {
    id: u64,
    text: String,
}

fn rows(count: u64, len: usize) -> impl Iterator<Item = Row> + Clone {
    (0..count).map(move |id| Row { id, text: "x".repeat(len) })
}

#[tokio::test]
async fn records_of_any_number_and_size_come_back_in_order() {
    let yard = MODE.open().await;
    let records = yard.records::<Row>();
    for (level, (count, len)) in LEVELS
        .into_iter()
        .flat_map(|it| [(0, 0), (9000, 20), (3, 400_000)].map(|shape| (it, shape)))
    {
        let (name, expected) = (format!("rdd_{count}_0"), Vec::from_iter(rows(count, len)));
        records.put(&name, rows(count, len), level).await.unwrap();
        let read: Vec<Row> =
            records.get(&name).await.unwrap().unwrap().into_stream().try_collect().await.unwrap();
        assert!(read == expected, "{level} {count}");
        assert!(records.put_slice(&name, &expected, level).await.unwrap().existed);
        assert_eq!(
            records.put(&name, rows(count + 1, len), level).await.unwrap_err().error.kind(),
            Conflict
        );
        yard.drop_from_memory(&name).await.unwrap();
        assert!(records.get_all(&name).await.unwrap().is_none_or(|read| *read == expected));
        yard.clear().await.unwrap();
    }
}

#[tokio::test]
async fn a_stream_is_charged_what_it_takes_and_evicts_the_oldest_block() {
    for level in [Level::MEMORY_AND_DISK, Level::MEMORY_AND_DISK_SER] {
        let yard = MODE.open().await;
        yard.records().put("a", rows(40, 40_000), level).await.unwrap();
        assert!((1_600_000..1_610_000).contains(&usage(&yard).await.memory_used));
        for name in ["b", "c"] {
            yard.records().put(name, rows(40, 40_000), level).await.unwrap();
        }
        let places = [yard.place("a").await, yard.place("b").await, yard.place("c").await];
        assert_eq!(places, [Placement::Disk, Placement::Memory, Placement::Memory].map(Some));
    }
}

#[tokio::test]
async fn a_stream_that_does_not_fit_in_memory_comes_back_whole() {
    let yard = MODE.open().await;
    for level in [Level::MEMORY_ONLY, Level::MEMORY_ONLY_SER] {
        let refused = yard.records().put("a", rows(4000, 4000), level).await.unwrap_err();
        assert_eq!((refused.error.kind(), yard.bytes("a").await), (NoSpace, None));
        assert!(refused.records.unwrap().map(Result::unwrap).eq(rows(4000, 4000)));
        eventually(async || usage(&yard).await.memory_used == 0).await;
    }
}

#[tokio::test]
async fn a_stream_that_does_not_fit_goes_on_to_disk_and_is_read_once() {
    let yard = MODE.open().await;
    for level in [Level::MEMORY_AND_DISK, Level::MEMORY_AND_DISK_SER] {
        let (name, mut taken) = (level.to_string(), 0);
        let result = yard
            .records()
            .put(&name, rows(4000, 4000).inspect(|_| taken += 1), level)
            .await
            .unwrap();
        assert_eq!((result.placement, taken), (Placement::Disk, 4000));
        assert!(usage(&yard).await.memory_used < 2000);
        assert!(
            yard.records::<Row>()
                .get_all(&name)
                .await
                .unwrap()
                .unwrap()
                .iter()
                .cloned()
                .eq(rows(4000, 4000))
        );
    }
}

#[tokio::test]
async fn a_put_hands_its_values_back_whether_or_not_they_are_stored() {
    let yard = MODE.open().await;
    for (level, (len, error)) in LEVELS[..2]
        .iter()
        .flat_map(|it| [(10, None), (500_000, Some(NoSpace))].map(|case| (*it, case)))
    {
        let (result, values) = yard
            .records()
            .put_and_return(format!("{level}{len}"), rows(10, len).collect(), level)
            .await;
        assert!(kind(result) == error && values.iter().cloned().eq(rows(10, len)));
    }
}

#[tokio::test]
async fn reading_with_another_type_or_format_is_an_error() {
    mod changed {
        #[derive(Clone, serde::Serialize, serde::Deserialize)]
        pub struct Row {
            id: i64,
            text: String,
        }
    }
    let yard = MODE.open().await;
    yard.put("bytes", "plain").await.unwrap();
    assert_eq!(kind(yard.records::<u8>().get("bytes").await), Some(Invalid));
    for level in [Level::MEMORY_ONLY, Level::DISK_ONLY] {
        let name = level.to_string();
        yard.records().put(&name, rows(5, 5), level).await.unwrap();
        assert_eq!(kind(yard.records::<(u64, String)>().get(&name).await), Some(Invalid));
        assert_eq!(kind(yard.records::<changed::Row>().get(&name).await), Some(Invalid));
        assert_eq!(
            kind(yard.records::<Row>().with_serializer(Json).get(&name).await),
            Some(Invalid)
        );
    }
}

#[derive(Clone)]
struct Json;

impl Serializer for Json {
    fn name(&self) -> &str {
        "json"
    }

    fn write<T: Serialize>(&self, record: &T, out: &mut Vec<u8>) -> Result<()> {
        serde_json::to_writer(out, record).map_err(|error| Invalid.because(error.to_string()))
    }

    fn read<T: DeserializeOwned>(&self, bytes: &mut &[u8]) -> Result<T> {
        let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
        let record = values.next().unwrap().unwrap();
        *bytes = &bytes[values.byte_offset()..];
        Ok(record)
    }
}

#[tokio::test]
async fn another_serializer_takes_types_that_postcard_cannot() {
    let (yard, values) =
        (MODE.open().await, [serde_json::json!({"a": [1, null]}), serde_json::json!("b")]);
    let records = yard.records().with_serializer(Json);
    records.put_slice("a", &values, Level::DURABLE).await.unwrap();
    assert!(*records.get_all("a").await.unwrap().unwrap() == values);
}

#[tokio::test]
async fn postcard_names_the_way_out_for_a_type_that_it_cannot_read() {
    let yard = MODE.open().await;
    let records = yard.records::<serde_json::Value>();
    let error =
        records.put_slice("a", &[serde_json::json!("b")], Level::DURABLE).await.unwrap_err();
    assert!(error.to_string().contains("needs another serializer"), "{error}");
    assert!(yard.get("a").await.unwrap().is_none());
}

#[tokio::test]
async fn postcard_rejects_a_record_whose_field_is_skipped() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Sparse {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
    }
    let yard = MODE.open().await;
    let records = yard.records::<(u8, Vec<Sparse>)>();
    records.put_slice("a", &[(0, vec![Sparse { note: Some(1) }])], Level::DURABLE).await.unwrap();
    let skipped = [(0, vec![Sparse { note: None }])];
    let error = records.put_slice("b", &skipped, Level::DURABLE).await.unwrap_err();
    assert!(error.to_string().contains("`note` is skipped"), "{error}");
}

/// Types with equal names, whose differences lie where a single trace does not reach.
macro_rules! define_nested_types {
    ($module:ident, $deep:ty, $validated:ty) => {
        mod $module {
            #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
            pub enum Inner {
                Empty,
                Value { value: $deep },
            }

            #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
            pub enum Outer {
                Empty,
                Children(Vec<Outer>),
                Pair(u8, Inner),
            }

            #[derive(Clone, serde::Serialize, serde::Deserialize)]
            pub struct Validated {
                id: std::num::NonZeroU32,
                pair: (std::num::NonZeroU32, $validated),
            }
        }
    };
}
define_nested_types!(original, u32, u32);
define_nested_types!(moved, u32, u32);
define_nested_types!(retyped, i32, i32);

#[tokio::test]
async fn the_type_check_sees_every_variant_and_field() {
    let yard = MODE.open().await;
    let values = [(1_u8, original::Outer::Pair(2, original::Inner::Value { value: 3 }))];
    yard.records().put_slice("enum", &values, Level::DURABLE).await.unwrap();
    let read = yard.records::<(u8, moved::Outer)>().get_all("enum").await.unwrap().unwrap();
    assert_eq!(*read, [(1, moved::Outer::Pair(2, moved::Inner::Value { value: 3 }))]);
    assert_eq!(kind(yard.records::<(u8, retyped::Outer)>().get("enum").await), Some(Invalid));

    yard.records::<original::Validated>().put_slice("struct", &[], Level::DURABLE).await.unwrap();
    assert!(yard.records::<moved::Validated>().get("struct").await.unwrap().is_some());
    assert_eq!(kind(yard.records::<retyped::Validated>().get("struct").await), Some(Invalid));
}

#[tokio::test]
async fn records_with_a_nested_enum_have_a_stable_description_and_version_1_is_read() {
    let yard = MODE.open().await;
    let values = [(1_u8, original::Inner::Value { value: 3 })];
    yard.records().put_slice("new", &values, Level::DURABLE).await.unwrap();
    let block = yard.get("new").await.unwrap().unwrap();
    let description = String::from_utf8_lossy(block.type_description().as_bytes());
    assert_eq!(description, "records 2 postcard eb1870e0b90107d6 c9df2283bd0b8768");

    let version_1 = blockyard::TypeDescription::new("records 1 postcard eb1870e0b90107d6").unwrap();
    let options = blockyard::PutOptions::default().with_type_description(version_1);
    yard.put_with("old", &b"\x03\0\0\0\x01\0\0\0\x01\x01\x03"[..], options).await.unwrap();
    assert_eq!(
        *yard.records::<(u8, original::Inner)>().get_all("old").await.unwrap().unwrap(),
        values
    );
}

/// Libraries make both the description and the bytes, and stored blocks must outlive their upgrades.
#[tokio::test]
async fn the_stored_form_of_records_does_not_change() {
    #[derive(Clone, Serialize, Deserialize, GetSize)]
    enum Shape {
        Point,
        Line(i64, Option<String>),
        Area { sides: Vec<f32> },
    }
    let shapes =
        [Shape::Point, Shape::Line(-300, Some("a".into())), Shape::Area { sides: vec![1.0] }];
    let yard = MODE.open().await;
    yard.records().put_slice("a", &shapes, Level::DURABLE).await.unwrap();
    let block = yard.get("a").await.unwrap().unwrap();
    assert_eq!(block.type_description().as_bytes(), b"records 1 postcard 7e7917093ba4c747");
    assert_eq!(&block[..], b"\x0d\0\0\0\x03\0\0\0\0\x01\xd7\x04\x01\x01a\x02\x01\0\0\x80\x3f");
}

#[tokio::test]
async fn frames_that_lie_about_their_length_are_an_error() {
    let yard = MODE.open().await;
    yard.records().put_slice("real", &[1u8], Level::DURABLE).await.unwrap();
    let described = blockyard::PutOptions::default()
        .with_type_description(yard.get("real").await.unwrap().unwrap().type_description().clone());
    for bytes in [
        &b"\xff\xff\xff\xff\x01\0\0\0x"[..],
        b"\x02\0\0\0\x01\0\0\0xy",
        b"\x01\0\0\0\xff\0\0\0x",
        b"\x01\0",
    ] {
        yard.put_with("forged", bytes, described.clone()).await.unwrap();
        assert_eq!(kind(yard.records::<u8>().get_all("forged").await), Some(Invalid));
        yard.remove("forged").await.unwrap();
    }
}

#[test]
fn a_blocking_put_can_be_fed_from_a_blocking_get() {
    let yard = MODE.open_blocking();
    let (source, lengths) = (yard.records::<Row>(), yard.records::<usize>());
    source.put("rows", rows(3000, 2000), Level::DISK_ONLY).unwrap();
    lengths
        .put(
            "lengths",
            source.get("rows").unwrap().unwrap().map(|row| row.unwrap().text.len()),
            Level::MEMORY_ONLY,
        )
        .unwrap();
    assert_eq!(lengths.get("lengths").unwrap().unwrap().sum::<Result<usize>>(), Ok(6_000_000));
}
