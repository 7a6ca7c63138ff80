# What the rigs share.
# shellcheck shell=bash

trap 'echo "$0: failed at line $LINENO" >&2' ERR

# Usage: eventually EXPECTED COMMAND...
eventually() {
    local output deadline=$((SECONDS + ${patience:-120}))
    until output=$("${@:2}" 2>/dev/null) && [[ $output == "$1" ]]; do
        ((SECONDS < deadline)) || { echo "never got '$1' from: ${*:2}" >&2; return 1; }
        sleep 0.3
    done
}

# Ends this shell's background jobs. A server may take a minute to end by itself, so each gets three seconds.
end_jobs() {
    local job
    for job in $(jobs -p | tac); do
        kill "$job" || continue
        timeout 3 tail --pid="$job" -s 0.1 -f /dev/null || kill -KILL "$job"
        wait "$job" || true
    done 2>/dev/null
}
