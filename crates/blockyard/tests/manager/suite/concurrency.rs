//! Calls that meet each other.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use blockyard::ErrorKind::{Conflict, Invalid, Other, Unavailable};
use blockyard::{BlockManager, Bytes, Result, Source, StorageLevel as Level};
use futures_util::FutureExt;
use futures_util::future::{join_all, select};
use tokio::task::{JoinSet, yield_now};

use super::MODE;
use crate::support::{UNIT, kind, pattern, usage};

/// Polls `calls` until a later call has been answered, which shows that they have arrived and wait.
async fn assert_waits(yard: &BlockManager, calls: &mut (impl Future + Unpin)) {
    assert!((&mut *calls).now_or_never().is_none());
    yard.status().await.unwrap();
    assert!(calls.now_or_never().is_none());
}

#[tokio::test]
async fn readers_wait_for_a_write_and_see_all_of_it_or_nothing() {
    let (yard, bytes) = (MODE.open().await, pattern("a", 600_000));
    for (name, finishes) in [("finished", true), ("abandoned", false)] {
        let mut writer = yard.writer(name, Level::DURABLE).await.unwrap();
        writer.write(bytes.slice(..400_000)).await.unwrap();
        let mut readers = pin!(join_all([yard.bytes(name), yard.bytes(name)]));
        assert_waits(&yard, &mut readers).await;
        assert_eq!(yard.stat(name).await, Ok(None));
        if finishes {
            writer.write(bytes.slice(400_000..)).await.unwrap();
            writer.finish().await.unwrap();
        } else {
            drop(writer);
        }
        assert!(readers.await.iter().all(|read| read.as_ref() == finishes.then_some(&bytes)));
    }
}

#[tokio::test]
async fn waiting_writers_learn_that_the_block_exists() {
    let yard = MODE.open().await;
    let first = yard.writer("a", Level::DURABLE).await.unwrap();
    let exists = async || yard.writer("a", Level::DURABLE).await.unwrap().exists();
    let mut others = pin!(join_all([exists(), exists()]));
    assert_waits(&yard, &mut others).await;
    first.finish().await.unwrap();
    assert_eq!(others.await, [true, true]);
}

#[tokio::test]
async fn exactly_one_waiting_writer_takes_over_from_one_that_fails() {
    let yard = MODE.open().await;
    let first = yard.writer("a", Level::DURABLE).await.unwrap();
    let [one, other] = [(); 2].map(|()| Box::pin(yard.writer("a", Level::DURABLE)));
    let mut either = select(one, other);
    assert_waits(&yard, &mut either).await;
    drop(first);
    let (winner, mut loser) = either.await.factor_first();
    assert_waits(&yard, &mut loser).await;
    assert!(!winner.unwrap().finish().await.unwrap().existed);
    assert!(loser.await.unwrap().exists());
}

#[tokio::test]
async fn a_wait_for_a_write_has_a_deadline() {
    let yard = MODE.open_with(|builder| builder.write_wait(Duration::from_millis(20))).await;
    let _writer = yard.writer("a", Level::DURABLE).await.unwrap();
    assert_eq!(kind(yard.get("a").await), Some(Unavailable));
    assert_eq!(kind(yard.put("a", "x").await), Some(Unavailable));
}

#[tokio::test]
async fn a_put_cancelled_at_any_point_is_whole_or_absent() {
    let yard = MODE.open().await;
    for polls in 0..30 {
        let name = polls.to_string();
        let bytes = pattern(&name, if polls % 2 == 0 { 3_000_000 } else { 3000 });
        let mut put = Box::pin(yard.put(&name, bytes.clone()));
        for _ in 0..polls * polls {
            if (&mut put).now_or_never().is_some() {
                break;
            }
            yield_now().await;
        }
        drop(put);
        assert!(yard.bytes(&name).await.is_none_or(|read| read == bytes));
        yard.put(&name, bytes).await.unwrap();
    }
}

#[tokio::test]
async fn a_writer_cannot_finish_after_a_cancelled_write() {
    let yard = MODE.open().await;
    let mut writer = yard.writer("a", Level::DISK_ONLY).await.unwrap();
    assert!(writer.write(pattern("a", 30_000_000)).now_or_never().is_none());
    assert_eq!(kind(writer.finish().await), Some(Invalid));
    assert_eq!(yard.bytes("a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_racing_puts_with_different_bytes_one_wins() {
    let (yard, mut puts) = (MODE.open().await, JoinSet::new());
    for n in 0..16 {
        let yard = yard.clone();
        puts.spawn(async move { (n, kind(yard.put("a", vec![n; 300_000]).await)) });
    }
    let (won, lost): (Vec<_>, Vec<_>) =
        puts.join_all().await.into_iter().partition(|(_, error)| error.is_none());
    assert!(won.len() == 1 && lost.iter().all(|(_, error)| *error == Some(Conflict)));
    assert!(yard.bytes("a").await.unwrap() == vec![won[0].0; 300_000]);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_callers_compute_once_after_a_failed_attempt() {
    let (yard, runs, mut calls) =
        (MODE.open().await, Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for _ in 0..300 {
        let (yard, runs) = (yard.clone(), Arc::clone(&runs));
        calls.spawn(async move {
            let compute = || async {
                yard.get_many(["an input"]).await?;
                if runs.fetch_add(1, SeqCst) == 0 {
                    Err(Other.because("once"))
                } else {
                    Ok("value")
                }
            };
            yard.get_or_compute("a", Level::MEMORY_AND_DISK, compute).await
        });
    }
    let blocks = Vec::from_iter(calls.join_all().await.into_iter().flatten());
    assert_eq!((blocks.len(), runs.load(SeqCst)), (299, 2));
    assert!(blocks.iter().all(|block| **block == *b"value"));
    assert_eq!(blocks.iter().filter(|block| block.source() == Source::Computed).count(), 1);
}

#[tokio::test]
async fn a_computed_block_that_does_not_fit_is_still_returned() {
    let (yard, bytes) = (MODE.open().await, pattern("a", 1500 * UNIT));
    let compute = || async { Result::<Bytes>::Ok(bytes.clone()) };
    let block = yard.get_or_compute("a", Level::MEMORY_ONLY, compute).await.unwrap();
    assert!(block.source() == Source::ComputedNotStored && *block == bytes);
    assert_eq!(yard.bytes("a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_work_under_pressure_loses_nothing_and_keeps_the_budget() {
    let (yard, mut tasks) = (MODE.open().await, JoinSet::new());
    for task in 0..12 {
        let (yard, mut random) = (yard.clone(), fastrand::Rng::with_seed(task));
        tasks.spawn(async move {
            let mut stored = Vec::new();
            for n in 0..40 {
                let name = format!("rdd_{task}_{n}");
                let bytes = pattern(&name, random.usize(..1_200_000) >> random.u32(..8));
                let level = [Level::MEMORY_AND_DISK, Level::DURABLE][random.usize(..2)];
                yard.put_with(&name, bytes.clone(), level).await.unwrap();
                stored.push((name, bytes));
                let (name, bytes) = &stored[random.usize(..stored.len())];
                assert!(*yard.get(name).await.unwrap().unwrap() == *bytes);
                assert!(usage(&yard).await.memory_used <= 1000 * UNIT as u64);
            }
            assert_eq!(yard.remove_rdd(task as u32).await, Ok(40));
        });
    }
    tasks.join_all().await;
    assert_eq!(yard.status().await.unwrap().blocks, 0);
}
