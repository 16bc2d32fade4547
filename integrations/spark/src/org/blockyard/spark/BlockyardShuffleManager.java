package org.blockyard.spark;

import java.util.UUID;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkConf;
import org.apache.spark.TaskContext;
import org.apache.spark.shuffle.ShuffleHandle;
import org.apache.spark.shuffle.ShuffleReadMetricsReporter;
import org.apache.spark.shuffle.ShuffleReader;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import org.apache.spark.shuffle.sort.SortShuffleManager;

/**
 * Spark's sort shuffle, with each map's output moved to blockyard when it commits. Reading needs no
 * code here: Spark's own fetcher asks the worker on the reducer's machine.
 */
public final class BlockyardShuffleManager extends SortShuffleManager {
  private final SparkConf conf;
  private final boolean isDriver;
  /** Null until the first shuffle, because the application has no id before it has started. */
  private Worker worker;

  public BlockyardShuffleManager(SparkConf conf, boolean isDriver) {
    super(conf);
    this.conf = conf;
    this.isDriver = isDriver;
    conf.setIfMissing("spark.shuffle.sort.io.plugin.class", ReliableDataIO.class.getName());
    if (isDriver) {
      // Application ids repeat, and a conf can be a copy of an earlier context's, so the token is
      // always new. Executors start later, and receive it with the driver's settings.
      conf.set(Worker.RUN_TOKEN_KEY, UUID.randomUUID().toString().replace("-", ""));
    }
  }

  private synchronized Worker worker() {
    if (worker == null) {
      worker = Worker.connect(conf, isDriver);
    }
    return worker;
  }

  private synchronized Worker driversWorker() {
    return isDriver ? worker : null;
  }

  @Override
  public <K, V, C> ShuffleHandle registerShuffle(int shuffle, ShuffleDependency<K, V, C> dependency) {
    // A set-up that cannot work fails here, on the driver, before any task has run.
    worker();
    return super.registerShuffle(shuffle, dependency);
  }

  @Override
  public <K, V> ShuffleWriter<K, V> getWriter(
      ShuffleHandle handle, long map, TaskContext context, ShuffleWriteMetricsReporter metrics) {
    Worker destination = worker();
    ShuffleWriter<K, V> writer = super.getWriter(handle, map, context, metrics);
    return new UploadingWriter<>(
        writer, handle.shuffleId(), map, shuffleBlockResolver(), destination, metrics);
  }

  @Override
  public <K, C> ShuffleReader<K, C> getReader(
      ShuffleHandle handle,
      int firstMap,
      int endMap,
      int firstPartition,
      int endPartition,
      TaskContext context,
      ShuffleReadMetricsReporter metrics) {
    // For its heartbeats.
    worker();
    return super.getReader(handle, firstMap, endMap, firstPartition, endPartition, context, metrics);
  }

  @Override
  public boolean unregisterShuffle(int shuffle) {
    Worker owner = driversWorker();
    if (owner != null) {
      owner.removeShuffle(shuffle);
    }
    return super.unregisterShuffle(shuffle);
  }

  @Override
  public synchronized void stop() {
    if (worker != null) {
      worker.close(isDriver);
    }
    super.stop();
  }
}
