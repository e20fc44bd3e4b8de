#!/usr/bin/env bash
# Runs the tests and the benchmark on a GPU machine. It downloads nothing: the benchmark uses random weights.
#   bash scripts/check_accelerator.sh OUTPUT_DIRECTORY [tests] [flan-t5-xl] [llama-1b] [llama-8b]
set -uo pipefail
output_directory=$(realpath -m "${1:?give an output directory}")
shift
[ $# -gt 0 ] || set -- tests flan-t5-xl llama-1b llama-8b
cd "$(dirname "$0")/.."
mkdir -p "$output_directory"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

python -c 'import jax, sys; print(sys.version.split()[0], jax.__version__, jax.devices()[0].device_kind)'
status=0
for part in "$@"; do
  if [ "$part" = tests ]; then
    python -m pytest -q -n 12 --dist=load -m "not hub" --tb=short
  else
    JAX_ENABLE_COMPILATION_CACHE=0 python scripts/benchmark.py "random:$part"
  fi 2>&1 | tee "$output_directory/$part.log" || status=1
done
exit $status
