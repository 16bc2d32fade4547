//! Disks that fail or fill up while the node runs.

use blockyard_core::{App, ErrorKind, IncidentFilter, IncidentKind, Selector, StorageLevel};
use blockyard_store::Node;
use blockyard_store::fs::FileSystem;
use fastrand::Rng;

use crate::support::{TestNode, key, pattern, settings, wait};
use blockyard_simfs::{Fault, SimFs};

#[test]
fn a_put_whose_eviction_fails_leaves_the_other_blocks_in_memory_and_unlocked() {
    let small = pattern(1, 100_000);
    // The fault comes one call later each time, until it falls in the fourth eviction.
    for changes in 0.. {
        let fs = SimFs::default();
        let node = TestNode::open(&settings(&fs, 1_030_000, 64 << 20));
        for n in 0..10 {
            node.put(&format!("b{n}"), &small, StorageLevel::MEMORY_AND_DISK).unwrap();
        }
        fs.plan(changes, Fault::Once);
        let result = node.put("large", &pattern(2, 1_000_000), StorageLevel::MEMORY_ONLY);
        let blocks = node.0.list(&App::default(), |name| name.starts_with('b')).unwrap();
        let in_memory = blocks.iter().filter(|block| block.placement.in_memory()).count();
        if in_memory == 7 {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Unavailable);
            assert_eq!((blocks.len(), node.stat("large")), (10, None));
            let retried = node.put("large", &pattern(2, 1_000_000), StorageLevel::MEMORY_ONLY);
            assert_eq!(retried.unwrap().evicted.len(), 7);
            return;
        }
        assert!(changes < 100);
    }
}

#[test]
fn puts_go_to_every_directory_and_round_one_that_fails() {
    let fs = SimFs::default();
    let mut settings = settings(&fs, 1 << 20, 64 << 20);
    settings.directories.push("/b".into());
    let node = TestNode::open(&settings);
    let put_all = |names: std::ops::Range<u64>| {
        for n in names {
            let bytes = pattern(n, 1000 << (n % 10));
            node.put(&n.to_string(), &bytes, StorageLevel::DURABLE).unwrap();
            assert_eq!(node.get(&n.to_string()).unwrap(), Some(bytes));
        }
    };
    put_all(0..10);
    for directory in ["/a", "/b"] {
        assert!(fs.contents().keys().any(|path| path.starts_with(directory)));
    }
    fs.break_directory("/a");
    put_all(10..30);
    assert_eq!(node.0.usage().unwrap().failing_directories, 1);
    let failures = IncidentFilter { kind: Some(IncidentKind::DiskFailed), ..Default::default() };
    let [incident] = &node.0.activity().incidents(&failures)[..] else { panic!() };
    assert!(incident.reason.contains("\"/a\""));
}

#[test]
fn a_full_disk_refuses_puts_keeps_its_blocks_and_takes_as_many_again_as_are_removed() {
    for (limit, len) in [(1 << 20, 0), (1 << 20, 3000), (4 << 20, 15_000), (4 << 20, 100_000)] {
        let fs = SimFs::default();
        let node = TestNode::open(&settings(&fs, 8 << 20, limit));
        let put = |n: u64| node.put(&format!("{n:06}"), &pattern(n, len), StorageLevel::DISK_ONLY);
        let count = (0..).find(|&n| put(n).is_err()).unwrap();
        assert_eq!(put(count).unwrap_err().kind(), ErrorKind::NoSpace);
        assert!(node.0.usage().unwrap().disk_used > limit * 2 / 3);

        // Removals spread over all segments leave none of them sparse, so puts have to compact.
        let (mut alive, mut random) = (Vec::from_iter(0..count), Rng::with_seed(1));
        for n in count..count + (3 * count).min(2000) {
            let old = std::mem::replace(&mut alive[random.usize(..count as usize)], n);
            assert_eq!(node.remove(&format!("{old:06}")), Ok(1));
            put(n).unwrap();
        }
        assert!(fs.used().1 <= limit, "{} of {limit}", fs.used().1);
        for n in alive {
            assert_eq!(node.get(&format!("{n:06}")).unwrap(), Some(pattern(n, len)));
        }
    }
}

#[test]
fn removals_give_real_space_back() {
    let fs = SimFs::default();
    let node = TestNode::open(&settings(&fs, 8 << 20, 64 << 20));
    for n in 0..1000 {
        let name = format!("rdd_{}_{n}", u64::from(n % 10 == 0));
        node.put(&name, &pattern(n, 10_000), StorageLevel::DISK_ONLY).unwrap();
    }
    let most = Selector::Family(App::default(), blockyard_core::Family::Rdd(0));
    assert_eq!(wait(node.0.remove(&most)), Ok(900));
    assert!(fs.used().0 < 3_000_000, "{:?}", fs.used());
}

#[test]
fn a_lowered_budget_keeps_every_block_and_admits_puts_after_removals() {
    let fs = SimFs::default();
    let node = TestNode::open(&settings(&fs, 8 << 20, 1 << 30));
    for n in 0..300 {
        node.put(&n.to_string(), &pattern(n, 10_000), StorageLevel::DISK_ONLY).unwrap();
    }
    drop(node);
    let node = TestNode::open(&settings(&fs, 8 << 20, 2 << 20));
    let put = || node.put("new", &pattern(0, 10_000), StorageLevel::DISK_ONLY);
    assert_eq!(put().unwrap_err().kind(), ErrorKind::NoSpace);
    (160..300).for_each(|n| assert_eq!(node.remove(&n.to_string()), Ok(1)));
    put().unwrap();
    assert!(fs.used().0 <= 2 << 20);
    (0..160).for_each(|n| assert_eq!(node.get(&n.to_string()).unwrap(), Some(pattern(n, 10_000))));
}

#[tokio::test]
async fn concurrent_durable_puts_share_syncs_and_all_survive_a_power_cut() {
    let fs = SimFs::default();
    let settings = settings(&fs, 8 << 20, 1 << 30);
    let node = TestNode::open(&settings);
    fs.slow_syncs(std::time::Duration::from_millis(2));
    let mut puts = tokio::task::JoinSet::new();
    for n in 0..200 {
        let (node, options) = (node.0.clone(), StorageLevel::DURABLE.into());
        puts.spawn(async move { node.put(key(&n.to_string()), pattern(n, 99), &options).await });
    }
    puts.join_all().await.into_iter().for_each(|put| drop(put.unwrap()));
    assert!(fs.syncs() < 100, "{} syncs", fs.syncs());
    node.kill(&fs);
    fs.cut_power(&mut Rng::with_seed(0), 0.0);
    assert_eq!(TestNode::open(&settings).0.usage().unwrap().blocks, 200);
}

#[test]
fn a_directory_of_another_format_or_node_is_refused_untouched() {
    let fs = SimFs::default();
    let mut settings = settings(&fs, 1 << 20, 8 << 20);
    for directory in ["/b", "/a"] {
        settings.directories = vec![directory.into()];
        TestNode::open(&settings).put("a", &pattern(1, 10), StorageLevel::DURABLE).unwrap();
    }
    let refusal = |directories: &[&str]| {
        let directories = directories.iter().map(Into::into).collect();
        let before = [fs.list("/a".as_ref()).unwrap(), fs.list("/b".as_ref()).unwrap()];
        let opened = Node::open(blockyard_store::Settings { directories, ..settings.clone() });
        assert_eq!(before, [fs.list("/a".as_ref()).unwrap(), fs.list("/b".as_ref()).unwrap()]);
        opened.map(drop).unwrap_err().to_string()
    };
    assert!(refusal(&["/a", "/b"]).contains("different nodes"));
    assert!(refusal(&["/a", "/a"]).contains("named twice"));
    fs.rename("/a/blockyard-format-1".as_ref(), "/a/blockyard-format-99".as_ref()).unwrap();
    assert!(refusal(&["/a"]).contains("format 99"));
}
