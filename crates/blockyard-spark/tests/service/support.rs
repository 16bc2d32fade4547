//! A service on a temporary directory, and a client.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockyard::{Access, BlockManager, Timing, blocking};
use blockyard_spark::{Settings, SparkListener, SparkServer};
use tempfile::TempDir;

pub struct Service {
    server: Option<SparkServer>,
    pub yard: blocking::BlockManager,
    pub settings: Settings,
    pub home: TempDir,
}

impl Service {
    pub fn start() -> Self {
        let home = TempDir::new().unwrap();
        let timing = Timing { worker_timeout: Duration::from_secs(3), ..Timing::default() };
        let builder = BlockManager::builder(home.path().join("data")).memory(64 << 20);
        let yard = builder.access(Access::Insecure).lead(timing).open_blocking().unwrap();
        let (state, roots) = (home.path().join("state"), vec![home.path().join("root")]);
        let mut service = Self {
            server: None,
            yard,
            settings: Settings { state, roots, ..Settings::default() },
            home,
        };
        service.restart().unwrap();
        service
    }

    pub fn restart(&mut self) -> blockyard::Result<()> {
        let (yard, settings) = (self.yard.as_async().clone(), &self.settings);
        let start = async { SparkListener::bind("127.0.0.1:0", settings).await?.serve(yard) };
        self.server = Some(self.yard.wait(start)?);
        Ok(())
    }

    pub fn connect(&self) -> Client {
        Client::new(TcpStream::connect(self.server.as_ref().unwrap().address()).unwrap())
    }

    /// Connects from a socket that belongs to `user_id`, which needs root.
    pub fn connect_as(&self, user_id: u32) -> Client {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        std::os::unix::fs::fchown(&socket, Some(user_id), None).unwrap();
        let address = self.server.as_ref().unwrap().address();
        let socket = self.yard.wait(async { socket.connect(address).await?.into_std() }).unwrap();
        socket.set_nonblocking(false).unwrap();
        Client::new(socket)
    }

    /// Registers executor "1" of application "app". It gives the one directory that has all its files.
    pub fn with_executor(&self) -> (Client, PathBuf) {
        let (mut client, directory) = (self.connect(), self.home.path().join("root/blockmgr"));
        std::fs::create_dir_all(directory.join("00")).unwrap();
        assert_eq!(client.register("1", &directory), Ok(Vec::new()));
        (client, directory.join("00"))
    }
}

pub fn int(number: usize) -> Vec<u8> {
    (number as u32).to_be_bytes().into()
}

pub fn text(text: &str) -> Vec<u8> {
    [int(text.len()), text.into()].concat()
}

pub fn texts(items: &[&str]) -> Vec<u8> {
    [int(items.len()), items.iter().flat_map(|it| self::text(it)).collect()].concat()
}

pub fn longs(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|it| it.to_be_bytes()).collect()
}

/// The files of map `map` of shuffle 3, put in place as Spark does.
pub fn write_output(directory: &Path, map: u64, partitions: &[&[u8]]) {
    let offsets =
        (0..=partitions.len()).map(|end| partitions[..end].iter().map(|it| it.len() as u64).sum());
    for (extension, bytes) in
        [("data", partitions.concat()), ("index", longs(&Vec::from_iter(offsets)))]
    {
        std::fs::write(directory.join("draft"), bytes).unwrap();
        std::fs::rename(
            directory.join("draft"),
            directory.join(format!("shuffle_3_{map}_0.{extension}")),
        )
        .unwrap();
    }
}

/// A failure has its text. A closed connection has "closed".
pub type Outcome = Result<Vec<u8>, String>;

pub struct Client(pub BufReader<TcpStream>);

impl Client {
    fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, parts: &[&[u8]]) {
        let len = 8 + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let _closed = self.0.get_mut().write_all(&[longs(&[len]), parts.concat()].concat());
    }

    fn take(&mut self, len: u64) -> Outcome {
        let mut bytes = vec![0; len as usize];
        self.0.read_exact(&mut bytes).map(|()| bytes).map_err(|_| "closed".to_owned())
    }

    /// The next frame, without its length.
    pub fn frame(&mut self) -> Outcome {
        let len = u64::from_be_bytes(self.take(8)?.try_into().unwrap());
        self.take(len - 8)
    }

    pub fn receive(&mut self) -> Outcome {
        let frame = self.frame()?;
        match frame[0] {
            1 | 4 => Ok(frame[13..].to_vec()),
            7 => self.take(u64::from_be_bytes(*frame.last_chunk().unwrap())),
            _ => Err(String::from_utf8_lossy(&frame).into_owned()),
        }
    }

    pub fn call(&mut self, parts: &[&[u8]]) -> Outcome {
        self.send(&[&[3], &[9; 8], &int(0), &parts.concat()]);
        self.receive()
    }

    pub fn register(&mut self, executor: &str, directory: &Path) -> Outcome {
        let directories = texts(&[directory.to_str().unwrap()]);
        self.call(&[&[2], &text("app"), &text(executor), &directories, &int(1), &text("sort")])
    }

    /// Opens a stream of runs of partitions of shuffle 3, and gives its id.
    pub fn open(&mut self, executor: &str, runs: &[(u64, usize, usize)]) -> u64 {
        let (count, maps) = (int(runs.len()), longs(&Vec::from_iter(runs.iter().map(|run| run.0))));
        let ends =
            Vec::from_iter(runs.iter().flat_map(|&(_, from, to)| [2, from, to].map(int).concat()));
        let handle = self
            .call(&[
                &[9],
                &text("app"),
                &text(executor),
                &int(3),
                &count,
                &maps,
                &count,
                &ends,
                &[1],
            ])
            .unwrap();
        assert_eq!(handle[9..], count);
        u64::from_be_bytes(handle[1..9].try_into().unwrap())
    }

    pub fn chunk(&mut self, stream: u64, index: usize, streamed: bool) -> Outcome {
        match streamed {
            true => self.send(&[&[6], &text(&format!("{stream}_{index}"))]),
            false => self.send(&[&[0], &longs(&[stream]), &int(index)]),
        }
        self.receive()
    }

    pub fn fetch(&mut self, executor: &str, run: (u64, usize, usize)) -> Outcome {
        let stream = self.open(executor, &[run]);
        self.chunk(stream, 0, false)
    }
}

#[track_caller]
pub fn assert_fails(outcome: Outcome, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(cause)), "{outcome:?}");
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
