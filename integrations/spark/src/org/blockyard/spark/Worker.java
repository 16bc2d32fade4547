package org.blockyard.spark;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;
import org.apache.spark.SecurityManager;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.TransportContext;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.client.RpcResponseCallback;
import org.apache.spark.network.client.TransportClient;
import org.apache.spark.network.client.TransportClientBootstrap;
import org.apache.spark.network.client.TransportClientFactory;
import org.apache.spark.network.crypto.AuthClientBootstrap;
import org.apache.spark.network.server.NoOpRpcHandler;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.util.ThreadUtils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import scala.Option;
import scala.Tuple2;

/**
 * This machine's blockyard worker, reached through Spark's own transport and authentication.
 * docs/formats.md gives the messages.
 */
final class Worker {
  /** Spark's UI and event log redact the values of keys that contain "token". */
  static final String RUN_TOKEN_KEY = "spark.blockyard.runToken";

  private static final Logger LOG = LoggerFactory.getLogger(Worker.class);
  private static final byte PLUGIN = 0x60;
  private static final byte VERSION = 2;
  private static final byte HEARTBEAT = 0;
  private static final byte UPLOAD = 1;
  private static final byte REMOVE_SHUFFLE = 2;
  private static final byte END = 3;
  private static final int HEARTBEATS_PER_TIMEOUT = 10;
  /** A worker takes one upload of a connection at a time. */
  private static final String CONNECTIONS = "8";

  private final String app;
  private final String runToken;
  private final String level;
  private final int minCopies;
  private final long timeoutMillis;
  /** Zero stands for none. */
  private final long ttlMillis;
  private final long quota;
  private final String readersHost;
  private final String host;
  private final int port;
  private final TransportConf transport;
  private final TransportContext context;
  private final TransportClientFactory clients;
  /** Their removal is repeated with a heartbeat: it may have failed, or a late attempt uploaded. */
  private final Set<Integer> dropped = ConcurrentHashMap.newKeySet();
  private final ScheduledExecutorService heartbeats =
      ThreadUtils.newDaemonSingleThreadScheduledExecutor("blockyard-heartbeat");

  private Worker(SparkConf conf, boolean isDriver) {
    app = conf.getAppId();
    runToken = conf.get(RUN_TOKEN_KEY);
    level = conf.get("spark.blockyard.level", "MEMORY_AND_DISK_2");
    minCopies = conf.getInt("spark.blockyard.minCopies", 0);
    timeoutMillis = conf.getTimeAsSeconds("spark.blockyard.appTimeout", "10min") * 1000;
    ttlMillis = conf.getTimeAsSeconds("spark.blockyard.ttl", "0") * 1000;
    quota = conf.getSizeAsBytes("spark.blockyard.quota", "0");
    if (ttlMillis < 0) {
      throw new IllegalArgumentException("spark.blockyard.ttl cannot be negative");
    }
    if (timeoutMillis <= 0 || minCopies < 0 || minCopies > Byte.MAX_VALUE) {
      throw new IllegalArgumentException(
          "spark.blockyard.appTimeout must be 1s or more, and spark.blockyard.minCopies a count");
    }
    if (conf.getBoolean("spark.shuffle.useOldFetchProtocol", false)) {
      throw new IllegalArgumentException(
          "blockyard cannot tell a map's attempts apart with spark.shuffle.useOldFetchProtocol");
    }
    readersHost = conf.get("spark.blockyard.host", "localhost");
    host = isDriver ? conf.get("spark.blockyard.driver.host", readersHost) : readersHost;
    port = conf.getInt("spark.blockyard.port", conf.getInt("spark.shuffle.service.port", 7337));

    Map<String, String> settings = new HashMap<>();
    for (Tuple2<String, String> setting : conf.getAll()) {
      settings.put(setting._1(), setting._2());
    }
    settings.put("spark.shuffle.io.numConnectionsPerPeer", CONNECTIONS);
    // Spark takes a long upload for an idle connection.
    settings.putIfAbsent("spark.shuffle.io.connectionTimeout", "15min");
    transport = new TransportConf("shuffle", new MapConfigProvider(settings));
    List<TransportClientBootstrap> handshakes = new ArrayList<>();
    SecurityManager security = SparkEnv.get().securityManager();
    if (security.isAuthenticationEnabled()) {
      handshakes.add(new AuthClientBootstrap(transport, app, security));
    }
    context = new TransportContext(transport, new NoOpRpcHandler(), true, true);
    clients = context.createClientFactory(handshakes);
  }

  /** Executors send heartbeats too, so the application lives on if the driver's worker is lost. */
  static Worker connect(SparkConf conf, boolean isDriver) {
    Worker worker = new Worker(conf, isDriver);
    try {
      if (isDriver) {
        worker.send("take this application's shuffles", worker.lease(HEARTBEAT, 0));
      }
    } catch (RuntimeException error) {
      worker.close(false);
      throw error;
    }
    long period = worker.timeoutMillis / HEARTBEATS_PER_TIMEOUT;
    worker.heartbeats.scheduleWithFixedDelay(worker::beat, period, period, TimeUnit.MILLISECONDS);
    return worker;
  }

  private void beat() {
    sendOrWarn("take a heartbeat", lease(HEARTBEAT, 0));
    dropped.removeIf(this::sendRemoval);
  }

  void upload(int shuffle, long map, long[] sizes, File data) {
    long length = Arrays.stream(sizes).sum();
    // No reducer asks for an empty block.
    if (length == 0) {
      return;
    }
    ByteBuffer meta = lease(UPLOAD, 16 + 8 * sizes.length);
    meta.putInt(shuffle).putLong(map).putInt(sizes.length);
    Arrays.stream(sizes).forEach(meta::putLong);
    meta.flip();
    for (int retries = transport.maxIORetries(); ; retries--) {
      try {
        call(
            "store the output of map " + map + " of shuffle " + shuffle,
            (client, answer) ->
                client.uploadStream(
                    new NioManagedBuffer(meta.duplicate()),
                    new FileSegmentManagedBuffer(transport, data, 0, length),
                    answer));
        return;
      } catch (IllegalStateException error) {
        // Repeating an upload is harmless, and much cheaper than repeating its map.
        if (retries <= 0 || !pauseBeforeRetry()) {
          throw error;
        }
        LOG.warn("{}; trying again", error.getMessage());
      }
    }
  }

  /** False if the task has been killed. */
  private boolean pauseBeforeRetry() {
    try {
      Thread.sleep(transport.ioRetryWaitTimeMs());
      return true;
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
      return false;
    }
  }

  /**
   * The executor's id is made up, because Spark discards all output under an id whose executor is
   * lost. The host's text must not be the executor's own, or Spark looks on its local disk.
   */
  BlockManagerId locationFor(BlockManagerId writer) {
    String executor = "blockyard/" + runToken + "/" + writer.executorId();
    boolean ambiguous = readersHost.equals(writer.host());
    if (ambiguous && !readersHost.equals("localhost") && !readersHost.equals("127.0.0.1")) {
      throw new IllegalArgumentException(
          "spark.blockyard.host must differ from the executor's own host name, " + readersHost);
    }
    String otherName = readersHost.equals("localhost") ? "127.0.0.1" : "localhost";
    return BlockManagerId.apply(executor, ambiguous ? otherName : readersHost, port, Option.empty());
  }

  void removeShuffle(int shuffle) {
    sendRemoval(shuffle);
    dropped.add(shuffle);
  }

  private boolean sendRemoval(int shuffle) {
    return sendOrWarn("remove shuffle " + shuffle, message(REMOVE_SHUFFLE, 4).putInt(shuffle));
  }

  void close(boolean endApplication) {
    heartbeats.shutdownNow();
    if (endApplication) {
      sendOrWarn("remove this application's shuffles", message(END, 0));
    }
    clients.close();
    context.close();
  }

  /** The start of a message, with room for so many more bytes. */
  private ByteBuffer message(byte kind, int more) {
    byte[] id = text(app);
    byte[] run = text(runToken);
    ByteBuffer message = ByteBuffer.allocate(3 + id.length + run.length + more);
    return message.put(PLUGIN).put(VERSION).put(id).put(run).put(kind);
  }

  private ByteBuffer lease(byte kind, int more) {
    byte[] name = text(level);
    ByteBuffer message = message(kind, 25 + name.length + more);
    message.putLong(timeoutMillis).put(name).put((byte) minCopies);
    return message.putLong(ttlMillis).putLong(quota);
  }

  private static byte[] text(String text) {
    byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
    return ByteBuffer.allocate(4 + bytes.length).putInt(bytes.length).put(bytes).array();
  }

  private void send(String purpose, ByteBuffer message) {
    message.flip();
    call(purpose, (client, answer) -> client.sendRpc(message, answer));
  }

  /** What is left behind goes with the application's timeout. */
  private boolean sendOrWarn(String purpose, ByteBuffer message) {
    try {
      send(purpose, message);
      return true;
    } catch (RuntimeException error) {
      LOG.warn(error.getMessage());
      return false;
    }
  }

  private void call(String purpose, BiConsumer<TransportClient, RpcResponseCallback> request) {
    CompletableFuture<ByteBuffer> answer = new CompletableFuture<>();
    String where = host + ":" + port;
    try {
      request.accept(
          clients.createClient(host, port),
          new RpcResponseCallback() {
            @Override
            public void onSuccess(ByteBuffer body) {
              answer.complete(body);
            }

            @Override
            public void onFailure(Throwable error) {
              answer.completeExceptionally(error);
            }
          });
      answer.get();
    } catch (IOException error) {
      throw new IllegalStateException(
          "no blockyard worker answers at " + where + "; start one on each machine with --spark-listen,"
              + " or set spark.blockyard.host and spark.blockyard.port",
          error);
    } catch (ExecutionException error) {
      String why = error.getCause().getMessage();
      throw new IllegalStateException(
          "the blockyard worker at " + where + " cannot " + purpose + ": " + why, error.getCause());
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
      throw new IllegalStateException("interrupted while waiting for blockyard", error);
    }
  }
}
