#!/bin/sh
# Runs in the container, twice: first to call FINN's own entrypoint, then from there to install and run the command.
set -eu
if [ "${1:-}" != --after-finn ]; then
    exec finn_entrypoint.sh "$0" --after-finn "$@"
fi
shift
PATH=$PATH:$HOME/.local/bin
sh "$(dirname "$0")/install.sh" --user
if [ "${1:-}" = build_dataflow ]; then
    shift
    set -- qonnx-ext build "$@"
fi
exec "$@"
