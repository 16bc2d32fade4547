#!/usr/bin/env bash
# The suites that need more than `cargo test` does. It installs what they need under target/.
#
#   test-integrations.sh [arrow] [users] [s3] [python] [chaos] [datafusion] [spark] [install]    all of them by default
#
# They need unshare and ip for a network namespace that has only loopback. s3 needs micromamba, python
# needs chromium, chaos needs nftables and libfaketime, spark needs Java 17 and openssl, users needs root,
# and install needs what test-install.sh says.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools
# The python suite installs the wheel there, and two others use it.
python=$PWD/target/python-tests/full/bin/python

isolated() {
  unshare --map-root-user --net bash -c 'ip link set lo up && exec "$@"' _ "$@"
}

suites=("$@")
((${#suites[@]})) || suites=(arrow users s3 python chaos datafusion spark install)
for suite in "${suites[@]}"; do
  case $suite in
    arrow)
      cargo test --all-features --test manager -- arrow batches
      ;;
    users)
      cargo test --test command --test service -- --ignored other_users
      ;;
    s3)
      [[ -x $tools/seaweedfs/bin/weed ]] ||
        micromamba create --quiet --yes --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs=4.18
      cargo test --test s3 --no-run
      PATH=$PATH:$tools/seaweedfs/bin isolated cargo test --offline --test s3
      ;;
    python)
      # The wheel is not optimised, so that it shares most of its build with `cargo test`.
      work=target/python-tests
      rm -rf $work && python3 -m venv $work/full && python3 -m venv --without-pip $work/bare
      $work/full/bin/pip install --quiet -r integrations/python/tests/requirements.txt
      $work/full/bin/maturin build --quiet --profile dev --out $work --manifest-path integrations/python/Cargo.toml
      for environment in full bare; do
        $work/full/bin/pip --python $work/$environment/bin/python install --quiet $work/*.whl
      done
      BARE_PYTHON=$PWD/$work/bare/bin/python isolated $work/full/bin/pytest --quiet \
        -p no:cacheprovider integrations/python/tests
      ;;
    chaos)
      [[ -x $python ]] || "$0" python
      cargo build --quiet
      "$python" chaos/run.py --minutes 0.5 --command target/debug/blockyard
      ;;
    datafusion)
      [[ -x $python ]] || "$0" python
      where=(--locked --manifest-path integrations/datafusion/Cargo.toml --target-dir target/datafusion)
      cargo test "${where[@]}" --no-run
      PYTHON=$python isolated cargo test --offline "${where[@]}"
      ;;
    spark)
      cargo build --quiet
      # One jar serves both releases.
      plugin=$(SPARK_HOME=$(scripts/install-spark.sh 3.5.10)/.. integrations/spark/build.sh)
      for version in 3.5.10 4.3.0; do
        scripts/install-spark.sh $version >/dev/null
        "$tools/spark-$version/bin/pip" install --quiet pytest pytest-timeout
        BLOCKYARD=$PWD/target/debug/blockyard PLUGIN=$plugin isolated "$tools/spark-$version/bin/pytest" \
          --quiet --timeout 300 -p no:cacheprovider integrations/spark/tests
      done
      ;;
    install)
      scripts/test-install.sh git crates wheel deploy
      ;;
    *)
      echo "there is no suite $suite" >&2
      exit 2
      ;;
  esac
done
