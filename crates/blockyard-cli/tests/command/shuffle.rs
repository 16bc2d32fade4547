//! Shuffles on real daemons.

use blockyard::blocking::BlockManager;
use blockyard::{Access, StorageLevel};
use rustix::process::Signal;

use crate::support::{Daemon, User, assert_fails, stdout, text};

fn connect(daemon: &Daemon<'_>) -> BlockManager {
    BlockManager::connect_with(&daemon.address, Access::Insecure).unwrap()
}

#[test]
fn an_output_outlives_its_writer_and_a_kill_of_the_master() {
    let user = User::new();
    let master = user.start("master --listen 127.0.0.1:0 --insecure");
    let address = master.address.clone();
    let [a, b] = ["a", "b"]
        .map(|it| user.start(&format!("worker --master {address} --dir {it} --insecure")));
    let parts = ["first", "", "third"];
    connect(&a).shuffle(4, 1, 3).unwrap().write(0, parts, StorageLevel::MEMORY_ONLY).unwrap();

    master.stop(Signal::KILL);
    let _master = user.start(&format!("master --listen {address} --insecure"));
    let pieces = connect(&b).open_shuffle(4).unwrap().read_range(0..3).unwrap();
    assert!(pieces.map(|piece| piece.unwrap().data.into_bytes()).eq(["first", "third"]));
    assert_eq!(stdout(b.run("get shuffle_4_0_2 --insecure")), b"third");

    assert_eq!(text(b.run("rm --shuffle 4 --insecure")), "removed 1 block\n");
    assert_fails(b.run("get shuffle_4_0_2 --insecure"), 3, "shuffle_4_0_2");
    assert!(connect(&a).open_shuffle(4).is_err());
}

#[test]
fn four_million_pieces_need_few_descriptors_and_little_of_the_masters_memory() {
    const COUNT: u32 = 2000;
    let user = User::new().with_descriptors(256);
    let master = user.start("master --listen 127.0.0.1:0 --insecure");
    let worker =
        |it| user.start(&format!("worker --master {} --dir {it} --insecure", master.address));
    let workers = ["a", "b"].map(worker);
    let shuffles =
        workers.each_ref().map(|it| connect(it).shuffle(1, u64::from(COUNT), COUNT).unwrap());
    let before = master.peak_memory();

    let mark = |map: u64, partition: u32| (map as u32 * COUNT + partition).to_le_bytes();
    std::thread::scope(|scope| {
        for (first, shuffle) in (0..).zip(&shuffles) {
            scope.spawn(move || {
                for map in (first..COUNT.into()).step_by(2) {
                    let parts = (0..COUNT).map(|partition| mark(map, partition).to_vec());
                    shuffle.write(map, parts, StorageLevel::DISK_ONLY).unwrap();
                }
            });
        }
    });
    let mut count = 0;
    let runs = (0..10).map(|it| it..it + 1).chain((10..COUNT).step_by(199).map(|it| it..it + 199));
    for (run, shuffle) in runs.zip(shuffles.iter().cycle()) {
        for piece in shuffle.read_range(run).unwrap().map(Result::unwrap) {
            assert!(*piece.data == mark(piece.map, piece.partition));
            count += 1;
        }
    }
    assert_eq!(count, COUNT * COUNT);
    // One byte for each piece would be twice this.
    let grown = master.peak_memory() - before;
    assert!(grown < u64::from(COUNT) * 1000, "the master has grown by {grown} bytes");
}
