package org.blockyard.spark;

import java.io.IOException;
import org.apache.spark.scheduler.MapStatus;
import org.apache.spark.shuffle.IndexShuffleBlockResolver;
import org.apache.spark.shuffle.ShuffleWriteMetricsReporter;
import org.apache.spark.shuffle.ShuffleWriter;
import scala.Option;
import scala.Product2;
import scala.collection.Iterator;

/** One of Spark's writers, whose task succeeds only once its output has its copies. */
final class UploadingWriter<K, V> extends ShuffleWriter<K, V> {
  private final ShuffleWriter<K, V> writer;
  private final int shuffle;
  private final long map;
  private final IndexShuffleBlockResolver files;
  private final Worker worker;
  private final ShuffleWriteMetricsReporter metrics;

  UploadingWriter(
      ShuffleWriter<K, V> writer,
      int shuffle,
      long map,
      IndexShuffleBlockResolver files,
      Worker worker,
      ShuffleWriteMetricsReporter metrics) {
    this.writer = writer;
    this.shuffle = shuffle;
    this.map = map;
    this.files = files;
    this.worker = worker;
    this.metrics = metrics;
  }

  @Override
  public void write(Iterator<Product2<K, V>> records) throws IOException {
    writer.write(records);
  }

  @Override
  public long[] getPartitionLengths() {
    return writer.getPartitionLengths();
  }

  @Override
  public Option<MapStatus> stop(boolean success) {
    Option<MapStatus> status = writer.stop(success);
    if (status.isDefined()) {
      long start = System.nanoTime();
      try {
        worker.upload(shuffle, map, getPartitionLengths(), files.getDataFile(shuffle, map));
      } finally {
        files.removeDataByMap(shuffle, map);
      }
      status.get().updateLocation(worker.locationFor(status.get().location()));
      metrics.incWriteTime(System.nanoTime() - start);
    }
    return status;
  }
}
