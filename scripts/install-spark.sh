#!/usr/bin/env bash
# Installs a release of Spark from PyPI under target/, and prints the directory of its jars.
set -euo pipefail
version=${1:-4.3.0}
home=$(cd "$(dirname "$0")/.." && pwd)/target/tools/spark-$version
if [[ ! -e $home/installed ]]; then
  python3 -m venv "$home" >&2
  "$home/bin/pip" install --quiet "pyspark==$version" >&2
  touch "$home/installed"
fi
echo "$home"/lib/python3*/site-packages/pyspark/jars
