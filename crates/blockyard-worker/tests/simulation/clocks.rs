//! One wrong clock expires no block.

use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::{Cluster, TIMEOUT, level, simulate};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_ttl_is_measured_in_monotonic_time_whichever_clock_is_wrong() {
    for (is_master, skew_hours, restarts) in [false, true].into_iter().flat_map(|is_master| {
        [(is_master, 2, false), (is_master, -2, false), (is_master, 2, true), (is_master, -2, true)]
    }) {
        simulate(async {
            let mut cluster = Cluster::start("AB").await;
            let options = level("DURABLE_2").with_ttl(HOUR / 30);
            cluster.via('B').put("before", "x", options.clone()).await.unwrap();
            sleep(TIMEOUT).await;
            let clock =
                if is_master { &cluster.master_clock } else { &cluster.machines[&'A'].clock };
            clock.set_skew_hours(skew_hours);
            if restarts {
                cluster.kill_master().await;
                cluster.kill('A').await;
                cluster.start_master().await;
                cluster.restart('A').await.unwrap();
            }
            sleep(TIMEOUT).await;
            cluster.via('A').put("after", "x", options).await.unwrap();
            for (wait_time, expected) in [(HOUR / 60, Some("x".into())), (HOUR / 40, None)] {
                sleep(wait_time).await;
                for (worker, name) in
                    [('A', "before"), ('A', "after"), ('B', "before"), ('B', "after")]
                {
                    let case = format!(
                        "{name} on {worker}; master {is_master}, {skew_hours} h, restart {restarts}"
                    );
                    assert_eq!(
                        cluster.via(worker).read(name).await,
                        Ok(expected.clone()),
                        "{case}"
                    );
                    assert_eq!(cluster.via(worker).holds(name), expected.is_some(), "{case}");
                }
            }
        });
    }
}

#[test]
fn a_master_that_restarts_alone_with_its_clock_ahead_calls_no_block_expired() {
    simulate(async {
        let mut cluster = Cluster::start("A").await;
        cluster.via('A').put("a", "x", level("DURABLE").with_ttl(HOUR)).await.unwrap();
        cluster.stop('A').await;
        cluster.kill_master().await;
        cluster.master_clock.set_skew_hours(2);
        cluster.start_master().await;
        sleep(10 * TIMEOUT).await;
        assert!(!cluster.is_absent("a").await);
        cluster.restart('A').await.unwrap();
        assert_eq!(cluster.via('A').read("a").await, Ok(Some("x".into())));
    });
}
