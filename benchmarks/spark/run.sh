#!/usr/bin/env bash
# Becomes a JVM with Spark's jars and our harnesses. SPARK_JARS is Spark's jars directory, and the
# arguments are Java's. Temporary files go to the working directory.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
classes=$here/../target/spark
export SPARK_LOCAL_IP=127.0.0.1 CLASSPATH="$classes:${SPARK_JARS:?must name the jars of Spark 4}/*"

for source in "$here"/*.java; do
  [[ $classes/$(basename "$source" .java).class -nt $source ]] || javac -proc:none -d "$classes" "$source"
done
# What Spark's launcher gives every JVM.
options=("-Dlog4j2.configurationFile=$here/log4j2.properties" "-Djava.io.tmpdir=$PWD"
  -Dio.netty.tryReflectionSetAccessible=true -Dio.netty.allocator.type=pooled
  -Djdk.net.hosts.file=/etc/hosts)
for package in java.{lang,lang.invoke,lang.reflect,io,net,nio,util,util.concurrent} \
  java.util.concurrent.atomic jdk.internal.ref sun.nio.{ch,cs} sun.util.calendar; do
  options+=("--add-opens=java.base/$package=ALL-UNNAMED")
done
exec java "${options[@]}" -XX:+UseParallelGC "$@"
