import io.netty.buffer.ByteBuf;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.ExecutorDiskUtils;
import org.apache.spark.network.shuffle.ExternalBlockStoreClient;
import org.apache.spark.network.shuffle.protocol.ExecutorShuffleInfo;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;

/**
 * Loads any Spark external shuffle service through Spark's own client and checks every byte.
 * The service must see this process's temporary directory. For each block size it prints the
 * microseconds per block, and the server's CPU time in them.
 *
 * <p>Usage: {@code SparkShuffleLoad HOST PORT SERVER_PID}. System properties: {@code sizes}
 * (comma-separated bytes), {@code warmup} and {@code seconds} (durations), {@code inFlight},
 * {@code maps}, and any {@code spark.shuffle.io.*} client setting.
 */
public final class SparkShuffleLoad {
  private static final String EXECUTOR = "0";
  private static final int SUB_DIRS = 64;
  /** A reducer closes a request once it holds a fifth of spark.reducer.maxSizeInFlight. */
  private static final int REQUEST_BYTES = (48 << 20) / 5;
  private static final int SHUFFLE_BYTES = 128 << 20;
  private static final int WINDOWS = 1 << 20;

  /** One shuffle on disk. Each block is a different window onto the same random bytes. */
  private record Shuffle(int id, int size, int maps, int reducers, ByteBuffer noise) {
    static Shuffle of(int id, int size) {
      int maps = Integer.getInteger("maps", Math.min(200, (REQUEST_BYTES + size - 1) / size));
      int reducers = Math.max(2, Math.min(500, SHUFFLE_BYTES / size / maps));
      byte[] bytes = new byte[size + WINDOWS];
      new Random(id).nextBytes(bytes);
      return new Shuffle(id, size, maps, reducers, ByteBuffer.allocateDirect(bytes.length).put(bytes));
    }

    ByteBuffer block(int map, int reduce) {
      return noise.slice((int) (((long) map * reducers + reduce) * 7919 % WINDOWS), size);
    }

    void write(Path localDir) throws IOException {
      ByteBuffer index = ByteBuffer.allocate(8 * (reducers + 1));
      for (long reduce = 0; reduce <= reducers; reduce++) index.putLong(reduce * size);
      for (int map = 0; map < maps; map++) {
        Files.write(file(localDir, map, "index"), index.array());
        try (FileChannel data = FileChannel.open(
            file(localDir, map, "data"), StandardOpenOption.CREATE, StandardOpenOption.WRITE)) {
          ByteBuffer[] blocks = new ByteBuffer[reducers];
          for (int reduce = 0; reduce < reducers; reduce++) blocks[reduce] = block(map, reduce);
          while (blocks[reducers - 1].hasRemaining()) data.write(blocks);
        }
      }
    }

    private Path file(Path localDir, int map, String suffix) throws IOException {
      String name = "shuffle_" + id + "_" + map + "_0." + suffix;
      Path path = Path.of(
          ExecutorDiskUtils.getFilePath(new String[] {localDir.toString()}, SUB_DIRS, name));
      Files.createDirectories(path.getParent());
      return path;
    }

    String[] blockIds(int reduce) {
      String[] ids = new String[maps];
      Arrays.setAll(ids, map -> "shuffle_" + id + "_" + map + "_" + reduce);
      return ids;
    }

    void verify(String blockId, int reduce, ManagedBuffer data) throws IOException {
      int end = blockId.lastIndexOf('_');
      int map = Integer.parseInt(blockId, blockId.lastIndexOf('_', end - 1) + 1, end, 10);
      if (data.size() != size) throw new IOException(blockId + " has " + data.size() + " bytes");
      ByteBuffer expected = block(map, reduce);
      // nioByteBuffer() would copy a block that arrived in pieces, so compare piece by piece.
      ByteBuf received = (ByteBuf) data.convertToNetty();
      try {
        int at = 0;
        for (ByteBuffer piece : received.nioBuffers()) {
          if (piece.mismatch(expected.slice(at, piece.remaining())) >= 0) {
            throw new IOException(blockId + " has the wrong content");
          }
          at += piece.remaining();
        }
      } finally {
        received.release();
      }
    }
  }

  private record Reducer(ExternalBlockStoreClient client, String host, int port, int inFlight) {
    /** Keeps requests in flight for a while and returns how many there were. */
    int fetch(Shuffle shuffle, double seconds) throws Exception {
      String[][] requests = new String[shuffle.reducers][];
      Arrays.setAll(requests, shuffle::blockIds);
      Semaphore slots = new Semaphore(inFlight);
      AtomicInteger answered = new AtomicInteger();
      AtomicReference<Throwable> failure = new AtomicReference<>();
      long deadline = System.nanoTime() + (long) (seconds * 1e9);
      for (int i = 0; System.nanoTime() < deadline && failure.get() == null; i++) {
        acquire(slots, 1);
        int reduce = i % shuffle.reducers;
        AtomicInteger pending = new AtomicInteger(shuffle.maps);
        client.fetchBlocks(host, port, EXECUTOR, requests[reduce], new BlockFetchingListener() {
          @Override
          public void onBlockFetchSuccess(String blockId, ManagedBuffer data) {
            try {
              shuffle.verify(blockId, reduce, data);
            } catch (IOException | RuntimeException e) {
              failure.compareAndSet(null, e);
            }
            finish();
          }

          @Override
          public void onBlockFetchFailure(String blockId, Throwable cause) {
            failure.compareAndSet(null, cause);
            finish();
          }

          private void finish() {
            if (pending.decrementAndGet() > 0) return;
            answered.incrementAndGet();
            slots.release();
          }
        }, null);
      }
      acquire(slots, inFlight);
      if (failure.get() != null) throw new IOException("fetch failed", failure.get());
      return answered.get();
    }

    private static void acquire(Semaphore slots, int count) throws Exception {
      if (!slots.tryAcquire(count, 60, TimeUnit.SECONDS)) throw new IOException("service stalled");
    }
  }

  public static void main(String[] args) throws Exception {
    ProcessHandle server = ProcessHandle.of(Long.parseLong(args[2])).orElseThrow();
    double warmup = Double.parseDouble(System.getProperty("warmup", "7"));
    double seconds = Double.parseDouble(System.getProperty("seconds", "2"));
    Map<String, String> conf = System.getProperties().stringPropertyNames().stream()
        .collect(Collectors.toMap(key -> key, System::getProperty));
    Path localDir = Files.createTempDirectory("shuffle-load");
    try (ExternalBlockStoreClient client = new ExternalBlockStoreClient(
        new TransportConf("shuffle", new MapConfigProvider(conf)), null, false, 5000)) {
      List<Shuffle> shuffles = new ArrayList<>();
      for (String size : System.getProperty("sizes", "1024,16384,262144,4194304").split(",")) {
        Shuffle shuffle = Shuffle.of(shuffles.size(), Integer.parseInt(size));
        shuffle.write(localDir);
        shuffles.add(shuffle);
      }
      Reducer reducer =
          new Reducer(client, args[0], Integer.parseInt(args[1]), Integer.getInteger("inFlight", 5));
      client.init("load-" + UUID.randomUUID());
      client.registerWithShuffleServer(reducer.host, reducer.port, EXECUTOR, new ExecutorShuffleInfo(
          new String[] {localDir.toString()}, SUB_DIRS,
          "org.apache.spark.shuffle.sort.SortShuffleManager"));
      // Show the JIT every path first, then run the small blocks until it has compiled them.
      for (Shuffle shuffle : shuffles) reducer.fetch(shuffle, 0.25);
      reducer.fetch(shuffles.get(0), warmup);
      for (Shuffle shuffle : shuffles) {
        reducer.fetch(shuffle, 0.5);
        measure(reducer, shuffle, seconds, server);
      }
    } finally {
      try (Stream<Path> files = Files.walk(localDir)) {
        files.sorted(Comparator.reverseOrder()).forEach(path -> path.toFile().delete());
      }
    }
  }

  private static void measure(
      Reducer reducer, Shuffle shuffle, double seconds, ProcessHandle server)
      throws Exception {
    double serverCpu = -cpuSeconds(server);
    long start = System.nanoTime();
    double blocks = (double) reducer.fetch(shuffle, seconds) * shuffle.maps;
    double elapsed = (System.nanoTime() - start) / 1e9;
    serverCpu += cpuSeconds(server);
    System.out.printf(Locale.ROOT, "fetch\t%d\t%f%n", shuffle.size, elapsed / blocks * 1e6);
    System.out.printf(Locale.ROOT, "server CPU\t%d\t%f%n", shuffle.size, serverCpu / blocks * 1e6);
  }

  private static double cpuSeconds(ProcessHandle process) {
    return process.info().totalCpuDuration().map(Duration::toNanos).orElseThrow() / 1e9;
  }
}
