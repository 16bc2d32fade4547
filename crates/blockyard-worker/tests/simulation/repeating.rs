//! Requests that arrive twice, or after their caller has moved on.

use std::sync::Arc;

use blockyard_core::{Selector, Timestamp};
use blockyard_master::DedupCache;
use blockyard_net::CallId;
use blockyard_net::messages::{CallRecord, Put, Remove};
use blockyard_simfs::SimFs;
use blockyard_store::{Node, Settings};
use blockyard_worker::{Client, Host};
use tokio::time::sleep;

use crate::cluster::{Cluster, TIMEOUT, Via, eventually, key, level, pattern, simulate};

/// A client whose worker has taken a call, and cannot pass it on until the cluster is healed.
async fn client_of_a_stalled_worker(cluster: &Cluster, life: &Arc<()>) -> Arc<Client> {
    let client = Client::connect("A:1", cluster.net.port("client:1", life)).await.unwrap();
    cluster.isolate("A:1");
    client
}

#[test]
fn a_removal_that_was_given_up_on_one_worker_spares_the_next_block() {
    simulate(async {
        let (cluster, life) = (Cluster::start("AB").await, Arc::new(()));
        let client = client_of_a_stalled_worker(&cluster, &life).await;
        let remove = Remove::of(&Selector::Block(key("a")));
        client.call(&remove).await.unwrap();
        client.put(&key("a"), "new".into(), &level("DURABLE")).await.unwrap();
        cluster.heal();
        cluster.via('A').ask(remove).await.unwrap();
        sleep(2 * TIMEOUT).await;
        assert_eq!(cluster.via('B').get("a").await.unwrap().unwrap(), "new");
    });
}

#[test]
fn a_put_that_was_given_up_on_one_worker_does_not_bring_its_block_back() {
    simulate(async {
        let (cluster, life) = (Cluster::start("AB").await, Arc::new(()));
        let client = client_of_a_stalled_worker(&cluster, &life).await;
        client.put(&key("a"), "old".into(), &level("DURABLE")).await.unwrap();
        assert_eq!(cluster.via('B').remove(Selector::Block(key("a"))).await.unwrap(), 1);
        cluster.heal();
        sleep(2 * TIMEOUT).await;
        assert_eq!(cluster.holders("a"), "");
    });
}

#[test]
fn a_removal_whose_answer_was_lost_gives_it_again_and_removes_nothing_more() {
    simulate(async {
        let cluster = Cluster::start("A").await;
        let (worker, remove) = (cluster.via('A'), Remove::of(&Selector::Block(key("a"))));
        worker.put("a", "old", level("DURABLE")).await.unwrap();
        assert_eq!(worker.ask(remove.clone()).await.unwrap(), 1);
        worker.put("a", "new", level("DURABLE")).await.unwrap();
        assert_eq!(worker.ask(remove).await.unwrap(), 1);
        assert_eq!(worker.get("a").await.unwrap().unwrap(), "new");
    });
}

#[test]
fn a_put_whose_answer_was_lost_does_not_undo_another_clients_removal() {
    simulate(async {
        let cluster = Cluster::start("A").await;
        let worker = cluster.via('A');
        let put = Put { call: Some(CallId::fresh()), ..Put::new(&key("a"), &level("DURABLE")) };
        worker.ask(put.clone()).await.unwrap();
        assert!(worker.ask(put.clone()).await.is_ok());
        worker.remove(Selector::Block(key("a"))).await.unwrap();
        assert!(worker.ask(put).await.is_err() && !worker.holds("a"));
    });
}

#[test]
fn a_retry_of_a_put_that_the_cache_has_evicted_does_not_undo_a_delete() {
    let mut cache = DedupCache::default();
    let now = Timestamp::now();
    let first_call = CallId::fresh();
    for call in std::iter::once(first_call).chain((0..40_000).map(|_| CallId::fresh())) {
        cache.insert(CallRecord { call, delete_number: None, deleted_count: 0 }, now);
    }
    let retry = CallId { repeated: true, age_millis: 3000, ..first_call };
    cache.record_delete_time(&Selector::Block(key("removed")), now);
    assert!(cache.get_result(retry).is_none());
    assert!(cache.check_put(retry, &key("removed"), true, now).is_err());
    assert!(cache.check_put(retry, &key("other"), true, now).is_ok());
    assert!(cache.check_put(CallId::fresh(), &key("removed"), true, now).is_ok());
}

#[test]
fn a_standalone_node_deduplicates_retried_puts_and_deletes() {
    simulate(async {
        let settings = Settings {
            file_system: Arc::new(SimFs::default()),
            disk: Some(64 << 20),
            ..Settings::new("/data")
        };
        let host = Host::alone(Node::open(settings).unwrap());
        let worker = Via(Arc::clone(&host.worker));
        let put = Put { call: Some(CallId::fresh()), ..Put::new(&key("a"), &level("DURABLE")) };
        let remove = Remove::of(&Selector::Block(key("a")));
        worker.ask(put.clone()).await.unwrap();
        assert_eq!(worker.ask(remove.clone()).await, Ok(1));
        assert!(worker.ask(put).await.is_err() && !worker.holds("a"));
        worker.put("a", "new", level("DURABLE")).await.unwrap();
        assert_eq!(worker.ask(remove).await, Ok(1));
        assert!(worker.holds("a"));
    });
}

#[test]
fn a_put_of_any_size_whose_response_was_lost_does_not_undo_a_later_delete() {
    for len in [0, 1000, 256 << 10, (256 << 10) + 1, 1 << 20, 3 << 20] {
        for restarts_master in [false, true] {
            simulate(async {
                let (mut cluster, process) = (Cluster::start("AB").await, Arc::new(()));
                let client =
                    Client::connect("A:1", cluster.net.port("client:1", &process)).await.unwrap();
                let worker = cluster.via('A');
                cluster.net.0.lock().conditional_drop =
                    Some(("client:1".into(), Box::new(move || worker.holds("a"))));
                let put = tokio::spawn(async move {
                    client.put(&key("a"), pattern(1, len), &level("DURABLE")).await
                });
                eventually(async || cluster.listed("a").await == "A").await;
                cluster.isolate("client:1");
                assert_eq!(cluster.via('B').remove_block("a").await, Ok(1));
                if restarts_master {
                    cluster.restart_master().await;
                    eventually(async || cluster.via('B').read("a").await == Ok(None)).await;
                }
                cluster.net.reject("client:1", "A:1");
                cluster.net.0.lock().isolated.clear();
                let error = put.await.unwrap().unwrap_err();
                assert!(error.message().contains("has been done before"), "{len} bytes: {error}");
                assert_eq!(cluster.via('B').read("a").await, Ok(None));
            });
        }
    }
}
