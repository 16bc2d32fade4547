#!/usr/bin/env bash
# Becomes an S3 server at 127.0.0.1:8333, with its data in the given directory and "test" as both keys.
# It uses fixed ports, so run it in a network namespace of its own. `weed` must be on PATH.
set -euo pipefail
mkdir -p "$1" && cd "$1"
echo '{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
  "credentials": [{"accessKey": "test", "secretKey": "test"}]}]}' >identities.json
exec weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
  -master.volumeSizeLimitMB=1024 -volume.max=32 -s3 -s3.config=identities.json -s3.port.iceberg=0 \
  >>log 2>&1
