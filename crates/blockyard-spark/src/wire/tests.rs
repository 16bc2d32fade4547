use serde_json::{Value, from_value};

use super::*;
use crate::vectors::{all, bytes, text};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn frames_are_read_and_written_as_spark_does() {
    for vector in all("frames") {
        let (fields, frame) = (&vector["fields"], bytes(&vector["frame_hex"]));
        let (id, body) = (|| number(&fields["requestId"]), || bytes(&fields["body_hex"]));
        let chunk = || match fields["streamId"].as_str() {
            Some(name) => ChunkName::Text(name),
            None => ChunkName::Numbers(
                number(&fields["streamId"]),
                number(&fields["chunkIndex"]) as u32,
            ),
        };
        let reads = |request| assert_eq!(Request::parse(&frame[8..]).unwrap(), request);
        let writes = |reply: Reply<'_>, then: &[u8]| {
            let mut out = Vec::new();
            reply.encode(&mut out);
            assert_eq!(
                [&out, then].concat(),
                [frame.clone(), bytes(&vector["after_frame_hex"])].concat()
            );
        };
        match text(&vector["name"]) {
            "ChunkFetchRequest" | "StreamRequest" => {
                reads(Request::Chunk(chunk()));
                assert_eq!(chunk().numbers(), Some((1230066625199609624, 2)));
            }
            "RpcRequest" => reads(Request::Rpc { id: id(), body: &body() }),
            "OneWayMessage" => reads(Request::OneWay),
            "UploadStream" => {
                reads(Request::Upload { id: id(), meta: &bytes(&fields["meta_hex"]), len: 5 })
            }
            "MergedBlockMetaRequest" => reads(Request::MergedMeta { id: id() }),
            "ChunkFetchSuccess" | "StreamResponse" => {
                writes(Reply::Chunk(chunk(), body().len() as u64), &body())
            }
            "ChunkFetchFailure" => {
                writes(Reply::NoChunk(chunk(), text(&fields["errorString"])), &[])
            }
            "StreamFailure" => writes(Reply::NoChunk(chunk(), text(&fields["error"])), &[]),
            "RpcResponse" => writes(Reply::Rpc(id(), &body()), &[]),
            "RpcFailure" => writes(Reply::RpcFailure(id(), text(&fields["errorString"])), &[]),
            _ => assert!(Request::parse(&frame[8..]).is_err()),
        }
    }
}

/// As Spark names them.
fn names(blocks: BlockList, batched: bool) -> Vec<String> {
    let name = |block| match block {
        Block::Rdd { rdd, partition } => format!("rdd_{rdd}_{partition}"),
        Block::Shuffle { shuffle, map, partitions } if batched => {
            format!("shuffle_{shuffle}_{map}_{}_{}", partitions.start, partitions.end)
        }
        Block::Shuffle { shuffle, map, partitions } => {
            format!("shuffle_{shuffle}_{map}_{}", partitions.start)
        }
    };
    blocks.map(name).collect()
}

#[test]
fn block_messages_are_read_and_written_as_spark_does() {
    for vector in all("block_messages") {
        let (fields, body) = (&vector["fields"], bytes(&vector["hex"]));
        let texts = |key: &str| from_value::<Vec<String>>(fields[key].clone()).unwrap();
        let writes = |answer: Answer| assert_eq!(answer.encode(), body);
        let parsed = Message::parse(&body).inspect(|(app, _)| assert_eq!(*app, fields["appId"]));
        match (text(&vector["name"]), parsed.map(|(_, message)| message)) {
            ("OpenBlocks", Ok(Message::Fetch { executor: "12", blocks })) => {
                assert_eq!(names(blocks, false), texts("blockIds"))
            }
            ("FetchShuffleBlocks", Ok(Message::Fetch { executor: "12", blocks })) => {
                match fields["batchFetchEnabled"] == true {
                    true => assert_eq!(names(blocks, true), ["shuffle_3_7_0_3", "shuffle_3_8_2_4"]),
                    false => assert_eq!(
                        names(blocks, false),
                        [
                            "shuffle_3_7_0",
                            "shuffle_3_7_1",
                            "shuffle_3_7_4",
                            "shuffle_3_5000000000_2"
                        ]
                    ),
                }
            }
            ("RegisterExecutor", Ok(Message::Register { executor: "12", registration })) => {
                assert!(
                    registration.directories == texts("localDirs")
                        && registration.subdirectories == 64
                );
            }
            ("RemoveBlocks", Ok(Message::Remove { executor: "12", files })) => {
                assert_eq!(files, texts("blockIds"))
            }
            ("GetLocalDirsForExecutors", Ok(Message::LocalDirs { executors })) => {
                assert_eq!(executors, texts("execIds"))
            }
            ("DiagnoseCorruption", Ok(Message::Diagnose { executor: "12", diagnosis })) => {
                let (readers_checksum, algorithm) = (number(&fields["checksum"]), "ADLER32");
                assert_eq!(
                    diagnosis,
                    Diagnosis { shuffle: 3, map: 7, partition: 2, readers_checksum, algorithm }
                );
            }
            ("StreamHandle", _) => {
                writes(Answer::Stream { id: number(&fields["streamId"]), chunks: 4 })
            }
            ("BlocksRemoved", _) => writes(Answer::Removed(3)),
            ("CorruptionCause", _) => writes(Answer::Cause(body[1])),
            ("LocalDirsForExecutors", _) => {
                let (executors, directories) = (texts("execIds"), texts("allLocalDirs"));
                writes(Answer::LocalDirs(
                    executors.into_iter().zip(directories.chunks(2).map(Vec::from)).collect(),
                ));
            }
            (
                "FinalizeShuffleMerge"
                | "FetchShuffleBlockChunks"
                | "PushBlockStream"
                | "RemoveShuffleMerge",
                Err(error),
            ) => {
                assert_eq!(error, Message::no_push());
            }
            (
                "UploadBlock"
                | "UploadBlockStream"
                | "RegisterDriver"
                | "ShuffleServiceHeartbeat"
                | "MergeStatuses"
                | "BlockPushReturnCode",
                Err(_),
            ) => {}
            (name, parsed) => panic!("{name} gives {parsed:?}"),
        }
    }
}

#[test]
fn a_list_gives_its_blocks_back_whatever_their_order() {
    let maps = [5, 4, u64::MAX, 0, 1 << 63, 7];
    let blocks =
        BlockList::new::<()>(Some(1), maps.iter().map(|&map| Ok((map, 3..1 << 30)))).unwrap();
    assert!(blocks.eq(maps.map(|map| Block::Shuffle { shuffle: 1, map, partitions: 3..1 << 30 })));
}

#[test]
fn no_bytes_make_a_parser_panic_or_take_more_than_a_multiple_of_their_length() {
    let mut seeds = Vec::from_iter(all("block_messages").iter().map(|it| bytes(&it["hex"])));
    seeds.extend(all("frames").iter().map(|it| bytes(&it["frame_hex"])[8..].to_vec()));
    let upload = [
        &b"\x60\x02\0\0\0\x01a\0\0\0\0\x01"[..],
        &[0; 8],
        b"\0\0\0\x07DURABLE",
        &[0; 29],
        b"\0\0\0\x01",
        &[0; 8],
    ]
    .concat();
    assert!(matches!(Message::parse(&upload), Ok(("a", Message::Upload(..)))));
    seeds.push(upload);
    let (random, mut accepted) = (&mut fastrand::Rng::with_seed(1), 0);
    for _ in 0..200_000 {
        let mut input = seeds[random.usize(..seeds.len())].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=input.len());
            let end = input.len().min(at + 4);
            match random.u8(..4) {
                0 => input.truncate(at),
                1 => input.insert(at, random.u8(..)),
                2 => input[at..end].fill_with(|| random.u8(..)),
                _ => {
                    drop(input.splice(
                        at..end,
                        [i32::MAX, -1, 65_536, 0][random.usize(..4)].to_be_bytes(),
                    ))
                }
            }
        }
        // A count that was believed would ask for gigabytes here, or run for minutes.
        let weight = weight_of_parsed(&input);
        assert!(weight <= 4 * input.len(), "{input:?}");
        accepted += usize::from(weight > 1);
    }
    assert!(accepted > 1000);
}
