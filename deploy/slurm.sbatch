#!/usr/bin/env bash
# CKPTD_STORE=s3://bucket/runs sbatch --nodes=4 --gpus-per-node=8 --time=12:00:00 slurm.sbatch train.py ARGS
#
# The sidecars are a job step of their own, so they outlive the training step and flush what it leaves.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
# Six minutes before the time limit: 30 s for the last save, and the rest for the drain.
#SBATCH --signal=B:USR1@360
# shellcheck disable=SC2016  # What is in single quotes is expanded on each node.
set -euo pipefail

export CKPTD_STORE=${CKPTD_STORE:?name the store, such as s3://bucket/runs}
export CKPTD_BUFFER_DIR=/dev/shm/ckptd-job-$SLURM_JOB_ID
# To spill, name a folder on each node's own disk in CKPTD_SPILL_DIR. Each job gets one of its own in there.
export CKPTD_SPILL_DIR=${CKPTD_SPILL_DIR:+$CKPTD_SPILL_DIR/ckptd-job-$SLURM_JOB_ID}
export CKPTD_LISTEN=unix:$CKPTD_BUFFER_DIR/grpc.sock
export CKPTD_ADDRESS=$CKPTD_LISTEN
# Other users share a node's loopback.
export CKPTD_TOKEN=${CKPTD_TOKEN:-$(openssl rand -hex 32)}
export CKPTD_HTTP=${CKPTD_HTTP:-127.0.0.1:0}
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

on_each_node() {
    srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "$@"
}

# It tries again, as a busy controller may not answer.
terminate() {
    until squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%j %i' |
        awk -v name="$1" '$1 == name { print $2 }' | xargs --no-run-if-empty scancel --signal=TERM; do
        sleep 1
    done
}

# A trapped signal ends `wait` early.
await() {
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
    wait "$1"
}

drain() {
    terminate ckptd
    await "$sidecars" || { echo "A sidecar failed, or left checkpoints in $CKPTD_BUFFER_DIR. See above." >&2; exit 1; }
}

# One node's task. A sidecar that is killed comes back, and takes its buffer over.
run_sidecar() {
    local stopping='' sidecar='' status
    # Slurm may signal only the task, and not its children.
    trap 'stopping=yes; kill -TERM "$sidecar" 2>/dev/null' TERM
    while true; do
        ckptd serve &
        sidecar=$!
        if [ -n "$stopping" ]; then
            # Before it is ready, the signal would end it with no drain.
            until ckptd status >/dev/null 2>&1 || ! kill -0 "$sidecar" 2>/dev/null; do sleep 1; done
            kill -TERM "$sidecar" 2>/dev/null
        fi
        await "$sidecar" && break
        status=$?
        [ "$status" -gt 128 ] || exit "$status"
    done
    # A job that was still running is noted there for the next sidecar, and none will come.
    rm -f "$CKPTD_BUFFER_DIR"/*.job
    rmdir --ignore-fail-on-non-empty "$CKPTD_BUFFER_DIR" ${CKPTD_SPILL_DIR:+"$CKPTD_SPILL_DIR"}
}

on_each_node --job-name=ckptd --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f await run_sidecar); run_sidecar" &
sidecars=$!
trap drain EXIT
signalled=''
trap 'signalled=yes; terminate train' USR1 TERM

on_each_node --job-name=doctor bash -c '
    until ckptd status >/dev/null 2>&1 || [ "$SECONDS" -gt 60 ]; do sleep 1; done
    exec ckptd doctor'
[ -z "$signalled" ] || exit 143

on_each_node --job-name=train --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-auto}" --master-addr="$master" "$@" &
await $!
