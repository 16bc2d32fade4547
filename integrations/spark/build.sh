#!/usr/bin/env bash
# Writes target/blockyard-spark.jar, which works with Spark 3.5 and 4. It needs a JDK, and finds Spark
# through SPARK_HOME or an installed pyspark.
set -euo pipefail
cd "$(dirname "$0")"
home=${SPARK_HOME:-$(python3 -c 'import pyspark; print(pyspark.__path__[0])' 2>/dev/null || true)}
if [[ ! -d $home/jars ]]; then
  echo "cannot find Spark: set SPARK_HOME, or pip install pyspark" >&2
  exit 2
fi
rm -rf target && mkdir -p target/classes
# Spark's own jars name files and annotations that they do not ship.
javac --release 8 -Xlint:all,-path,-classfile,-options -Werror -proc:none -cp "$home/jars/*" \
  -d target/classes src/org/blockyard/spark/*.java
jar cf target/blockyard-spark.jar -C target/classes .
echo "$PWD/target/blockyard-spark.jar"
